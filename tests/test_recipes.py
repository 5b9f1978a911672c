"""Whole recipes. They take hours on two cores: `scripts/test -m slow`."""

import functools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from tests.support import (
    RECIPES_OF_KNOWN_SHAPE,
    ROOT,
    command,
    long_command,
    metrics,
    new_interpreter,
    shared,
)
from tests.support.processes import sample

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]

# These are the flags of docs/likelihood.md.
AXIAL_DIGITS = (
    *("--config.model.network=axial", "--config.model.linear_start", "--config.model.level_grid"),
    *("--config.model.sm_n_embd=32", "--config.model.sm_n_layer=4"),
    *("--config.model.with_fourier_features=False", "--config.optimizer.learning_rate=0.008"),
)
WEAK = "The default recipe's samples lie on the limit: 0.918 ± 0.004, where 0.920 is asked for."


@pytest.fixture(scope="module")
def cifar10(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar10")
    subprocess.run([sys.executable, shared("data/get-cifar10"), folder], check=True)
    return f"--config.data.path={folder}"


@pytest.mark.parametrize("recipe", RECIPES_OF_KNOWN_SHAPE)
def test_every_recipe_passes_a_dry_run_offline(recipe):
    # The cost of a perceptual loss is known only from its downloaded network.
    flags = ["--config.model.perceptual_weight=0"] * (recipe == "emoji_vq")
    assert command(f"--config={recipe}", *flags, "--dry_run").result["flops_per_step"] > 1e8


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """Trains the default recipe once for each set of flags."""
    workdir = tmp_path_factory.mktemp("digits")
    return functools.cache(lambda *flags: long_command(f"--workdir={workdir}", *flags).result)


def test_digits_reaches_the_readmes_figure(digits):
    result = digits()
    assert (result["split"], result["examples"]) == ("test", 300)
    assert result["eval_bpd"] == pytest.approx(1.82, abs=0.04)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(AXIAL_DIGITS, id="axial"),
        pytest.param((), id="unet", marks=pytest.mark.xfail(reason=WEAK, raises=AssertionError)),
    ],
)
def test_the_variational_task_draws_digits(flags, digits):
    result = digits(*flags)
    real = load_digits()
    classifier = LogisticRegression(max_iter=5000).fit(real.data, real.target)
    samples = sample(result["workdir"], 1000, steps=250).reshape(1000, 64)
    # Each pixel from its own histogram: what a model that learned no shapes would draw.
    shapeless = np.random.default_rng(0).permuted(real.data, axis=0)
    ours, baseline = (classifier.predict_proba(x).max(axis=1).mean() for x in (samples, shapeless))
    assert ours > baseline + 0.05 and len(set(classifier.predict(samples))) == 10


@pytest.mark.parametrize(
    ("recipe", "least"), [("digits_class", 0.9), ("digits_mean_flow", 0.9), ("digits_masked", 0.85)]
)
def test_the_digits_that_are_asked_for_are_drawn(recipe, least, tmp_path):
    run = long_command(f"--config={recipe}", f"--workdir={tmp_path}").result["workdir"]
    real = load_digits()
    classifier = LogisticRegression(max_iter=5000).fit(real.data, real.target)
    labels = np.arange(500) % 10
    samples = sample(run, 500, label=labels).reshape(500, 64)
    assert np.mean(classifier.predict(samples) == labels) >= least


@pytest.fixture(scope="module")
def styled_emoji(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("styled"), ROOT / "examples/styled_emoji.py"
    subprocess.run([sys.executable, script, shared("data/openmoji-captions"), folder], check=True)
    return folder


def test_emoji_text_draws_pairings_that_it_has_never_seen(styled_emoji, tmp_path):
    flags = (f"--workdir={tmp_path}", f"--config.data.path={styled_emoji}")
    assert long_command("--config=emoji_autoencoder", *flags).result["eval_error"] < 0.05
    result = long_command("--config=emoji_text", *flags, PYTHONPATH="").result  # It fetches MiniLM.
    assert result["eval_condition_gain"] > 3 * result["eval_condition_gain_stderr"]

    rows = [json.loads(line) for line in (styled_emoji / "metadata.jsonl").read_text().splitlines()]
    truths = np.stack([Image.open(styled_emoji / row["file_name"]) for row in rows]).astype(float)
    held_out = [i for i, row in enumerate(rows) if row["split"] == "test"]
    prompts = [rows[i]["text"][0] for i in held_out]
    drawn = sample(result["workdir"], len(prompts), prompt=prompts)
    nearest = [np.sum((truths - x) ** 2, axis=(1, 2, 3)).argmin() for x in drawn]
    assert np.mean(np.equal(nearest, held_out)) >= 0.75


def judged(run):
    flags = ("--config.distances.count=256", "--config.distances.encoder=")
    return long_command("--mode=eval", f"--checkpoint={run}", *flags, PYTHONPATH="").result


def test_pictures_follows_captions_without_copying(tmp_path):
    flags = (f"--workdir={tmp_path}", f"--config.data.path={shared('data/openmoji-captions')}")
    trained = long_command(
        "--config=pictures", "--config.training.budget=30m", *flags, PYTHONPATH=""
    )
    result = judged(trained.result["workdir"])
    assert result["eval_condition_gain"] > 3 * result["eval_condition_gain_stderr"]
    assert result["eval_copy_rate"] < 0.05


def test_a_model_that_is_made_to_memorise_is_caught(tmp_path):
    files = sorted((shared("data/openmoji-captions") / "images").glob("*.png"))
    for split, some in {"train": files[::118], "test": files[14::29]}.items():
        for i, file in enumerate(some):  # Each training picture is a class of its own.
            (folder := tmp_path / "emoji" / split / str(i % 16)).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
    keys = {"model.width": 96, "model.depth": 2, "model.prediction": "x", "sample.guidance": 1}
    keys |= {"model.linear_start": False, "sample.linear_guidance": 1, "sample.count": 0}
    keys |= {"model.augmentation": 0, "model.dropout": 0, "model.objective_args.mean": 2}
    keys |= {"data.path": tmp_path / "emoji", "data.validation_size": 0, "training.budget": "3e12"}
    keys |= {"training.batch_size_train": 16, "optimizer.learning_rate": 5e-3}
    keys |= {"training.steps_per_eval": 10_000, "training.steps_per_save": 10_000}
    flags = (f"--config.{name}={value}" for name, value in keys.items())
    run = long_command("--config=pictures", f"--workdir={tmp_path}", *flags).result["workdir"]
    assert judged(run)["eval_copy_rate"] > 0.5


def test_a_style_is_learned_from_one_picture_and_prompts_still_count(styled_emoji, tmp_path):
    flags = (f"--workdir={tmp_path}", f"--config.data.path={styled_emoji}")
    assert long_command("--config=emoji_vq", *flags, PYTHONPATH="").result["eval_codes_used"] > 0.9
    base = long_command("--config=emoji_masked", *flags, PYTHONPATH="").result["workdir"]
    flags = (base, f"--workdir={tmp_path}", f"--picture={tmp_path}/styles.png")
    found = json.loads(
        subprocess.check_output([sys.executable, ROOT / "scripts/style-study", *flags])
    )
    assert found["after"]["subject"] > 0.9
    for trait in ("shape", "stroke", "palette"):
        assert found["before"][trait] < 0.4 and found["after"][trait] > 0.7


def test_cifar10_small_lands_in_line_with_the_originals_code(cifar10, tmp_path):
    flags = ("--config=cifar10_small", "--config.weights=raw", f"--workdir={tmp_path}")
    result = long_command(*flags, cifar10).result
    assert (result["examples"], result["train_flops"]) == (1024, pytest.approx(20e12, rel=0.05))
    assert result["eval_bpd"] == pytest.approx(6.88, abs=0.2)


def test_cifar10_fast_reaches_the_readmes_figure_within_its_flops(cifar10, tmp_path):
    trained = long_command("--config=cifar10_fast", cifar10, f"--workdir={tmp_path}").result
    result = long_command("--mode=eval", f"--checkpoint={trained['workdir']}").result
    assert trained["train_flops"] <= 100e12 and result["examples"] == 10_000
    assert result["eval_bpd"] == pytest.approx(3.12, abs=0.02)


def test_the_full_cifar10_recipe_takes_two_steps_within_8_gb(cifar10, tmp_path):
    with new_interpreter(
        "--config=configs/cifar10.py",
        f"--workdir={tmp_path}",
        cifar10,
        "--config.training.num_steps_train=2",
        "--config.training.num_steps_eval=1",
        "--config.training.batch_size_eval=4",
        "--config.sample.count=0",
    ) as process:
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and "accumulating gradients" in log, log
    assert usage.ru_maxrss * 1024 < 8e9
    (run,) = tmp_path.glob("*/*")
    assert [row["step"] for row in metrics(run)] == [2, 2]
