"""The recipes for shapes, in full."""

import json
import subprocess

import numpy as np
import pytest
from scipy import special, stats

import vdm
from tests.support import long_command, metrics, shared

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]

VALIDATE = """
const files = process.argv.slice(1).map(name => new Uint8Array(require("fs").readFileSync(name)));
Promise.all(files.map(bytes => require("gltf-validator").validateBytes(bytes)))
    .then(reports => console.log(JSON.stringify(reports.map(report => report.issues))));
"""


def one_voxel_at_a_time(run, draws=10_000, known=10_000):
    """The loss of the exact denoiser for the training voxels' features, at its best over how much
    a voxel's place counts. That is chosen on the test voxels, which only favours it."""
    model, random = vdm.load(run), np.random.default_rng(0)
    mean, scale = (model._variables.stats[name] for name in ("mean", "scale"))

    def voxels(split, count):
        places, feats = (split.column(name)[:] for name in ("coords", "feats"))
        is_real = np.arange(feats.shape[1]) < split.column("sizes")[:][:, None]
        chosen = random.choice(is_real.sum(), count, replace=False)
        return places[is_real][chosen].astype(float), (feats[is_real][chosen] - mean) / scale

    def squares(a, b):
        return np.sum(a**2, 1)[:, None] - 2 * a @ b.T + np.sum(b**2, 1)

    splits = vdm.Experiment(model.config).dataset.splits
    (places, feats), (own, x) = voxels(splits["train"], known), voxels(splits["test"], draws)
    t = special.expit(stats.norm.ppf((np.arange(draws) + 0.5) / draws, 1))[:, None]
    z, errors = (1 - t) * x + t * random.normal(size=x.shape), []
    for rows in np.array_split(np.arange(draws), 20):
        fit = -squares(z[rows] / (1 - t[rows]), feats) * ((1 - t[rows]) / t[rows]) ** 2 / 2
        apart = squares(own[rows], places) / 2
        guesses = [special.softmax(fit - apart / r**2, axis=1) @ feats for r in (1.5, 3, np.inf)]
        errors.append([np.mean(((guess - x[rows]) / t[rows]) ** 2) for guess in guesses])
    return np.mean(errors, axis=0).min()


def khronos_issues(files, folder):
    subprocess.run(["npm", "install", "--prefix", folder, "gltf-validator"], check=True)
    return json.loads(subprocess.check_output(["node", "-e", VALIDATE, *files], cwd=folder))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    flags = (f"--config.data.path={shared('data/kenney-shapes')}",)
    flags += (f"--workdir={tmp_path_factory.mktemp('runs')}",)
    # Not offline, since they fetch their encoders.
    return lambda recipe: long_command(f"--config={recipe}", *flags, PYTHONPATH="").result


@pytest.mark.parametrize("recipe", ["shapes_text", "shapes_image"])
def test_the_second_stage_follows_its_conditions_and_sees_its_neighbours(recipe, trained):
    result = trained(recipe)
    assert result["eval_condition_gain"] > 3 * result["eval_condition_gain_stderr"]
    assert result["eval_loss"] < 0.6 * one_voxel_at_a_time(result["workdir"])
    assert max(row.get("train_padding", 0) for row in metrics(result["workdir"])) < 0.15


def test_a_prompt_gives_files_that_pass_the_khronos_validator(trained, tmp_path):
    assert trained("shapes_structure")["eval_condition_gain"] > 0
    flags = (f"--checkpoint={trained('shapes_text')['workdir']}", "--config.sample.prompt=tree")
    assert long_command("--mode=sample", *flags, f"--output={tmp_path}", PYTHONPATH="").code == 0
    found = khronos_issues(tmp_path.glob("*.glb"), tmp_path / "validator")
    assert [(issues["numErrors"], issues["numWarnings"]) for issues in found] == [(0, 0)] * 16
