"""`training.budget`, and the recipe `pictures` that is sized by it."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import vdm
from tests.support import as_flags, assert_same_bits, command, images, metrics, regression
from tests.support.data import photo
from vdm.config import rules
from vdm.loading import resolve
from vdm.tasks.denoising import sizing
from vdm.training import probes


def stored(result):
    return json.loads(Path(result["workdir"], "config.json").read_text())


def test_a_budget_is_a_time_or_flops():
    found = [rules.budget(text) for text in ("90s", "30m", "1.5H", "2 d", "1e14")]
    assert found == [(0, 90), (0, 1800), (0, 5400), (0, 172_800), (1e14, 0)]
    for text in ("30", "m", "-1h", "1h30m", "1e999", "True"):
        with pytest.raises(vdm.UserError, match="a time with its unit"):
            resolve("digits", {"training.budget": text})


def test_flops_set_any_tasks_steps_unless_they_are_given(main, tmp_path):
    config = regression({"training.budget": "2e6", "training.batch_size_train": 64})
    del config["training"]["num_steps_train"]
    flags = (*as_flags(config), f"--workdir={tmp_path}")
    planned, result = main(*flags, "--dry_run").result, main(*flags).result
    assert 2e6 - planned["flops_per_step"] < result["train_flops"] == planned["train_flops"] <= 2e6
    given = main(*flags, "--config.training.num_steps_train=3")
    assert given.result["step"] == 3 and "training.budget isn't kept to" in given.stderr

    longer = (f"--checkpoint={result['workdir']}", "--trust_code", "--config.training.budget=4e6")
    more = main(*longer, f"--workdir={tmp_path}").result
    assert (more["start_step"], more["step"]) == (result["step"], 4e6 // planned["flops_per_step"])


def test_a_time_is_measured_once_so_that_resuming_is_exact(main, tmp_path, monkeypatch):
    keys = {"training.budget": "10s", "optimizer.lr_schedule": "linear"}
    config = regression(keys | {"training.steps_per_save": 4})
    del config["training"]["num_steps_train"]
    flags = (*as_flags(config), f"--workdir={tmp_path}/runs")
    monkeypatch.setattr(probes, "timed_steps", lambda dispatcher: (3, 3.0))
    first = main(*flags).result
    assert first["step"] == 8
    unbroken = shutil.copytree(first["workdir"], tmp_path / "unbroken")

    monkeypatch.setattr(probes, "timed_steps", lambda dispatcher: (3, 30.0))
    for again in (flags, (f"--checkpoint={first['workdir']}", "--trust_code", flags[-1])):
        shutil.rmtree(Path(first["workdir"], "checkpoints", "8"))
        assert main(*again).result["start_step"] == 4
        assert_same_bits(first["workdir"], unbroken)
    assert "doesn't pay for one step" in main(*flags, "--fresh").stderr


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for number in range(60):
        for path in (root / "classes" / "ab"[number % 2], root / "plain"):
            path.mkdir(parents=True, exist_ok=True)
            Image.fromarray(photo(number)).save(path / f"{number}.png")
    return root


def test_pictures_needs_only_a_folder_and_a_budget(folders, main, tmp_path):
    keys = {"training.budget": "4e8", "data.image_size": 8, "sample.count": 0}
    keys |= {"model.width": 8, "optimizer.name": "adamw", "optimizer.args": "{}"}
    keys |= {"optimizer.learning_rate": 0.3, "training.batch_size_eval": 8}
    flags = ["--config=pictures", f"--workdir={tmp_path}"]
    flags += [f"--config.{key}={value}" for key, value in keys.items()]
    first = command(*flags, f"--config.data.path={folders}/classes")
    result, config = first.result, stored(first.result)
    assert first.stderr.count(" Data: ") == 1
    assert config["model"]["conditions"] == ["class"] and config["model"]["classes"] == 2
    assert config["model"]["width"] == 8 and "model.width" not in config["training"]["chosen"]
    assert result["split"] == "validation" and 3e8 < result["train_flops"] <= 4e8

    losses = {
        row["step"]: row["eval_loss"] for row in metrics(result["workdir"]) if "eval_loss" in row
    }
    best = min(losses, key=losses.get)
    assert result["best_step"] == best == vdm.load(result["workdir"]).step != result["step"]
    again = main(*flags, f"--config.data.path={folders}/classes").result
    assert again["start_step"] == result["step"] and again["workdir"] == result["workdir"]

    # The earlier run in that workdir has classes, which this folder lacks.
    plain = main(*flags, f"--config.data.path={folders}/plain").result
    assert plain["start_step"] == 0 and stored(plain)["model"]["conditions"] == []


def test_more_flops_buy_a_larger_model_and_more_steps_of_larger_batches():
    def sized(flops, size=32):
        keys = {"training.budget": str(flops), "data.image_size": str(size)}
        source = vdm.Experiment(resolve("pictures", keys)).task.source
        return sizing.choices(flops, source, None, 3, {})

    small, large = sized(1e13), sized(1e18)
    for name in ("model.width", "model.depth", "training.batch_size_train"):
        assert small[name] < large[name]
    assert small["training.batch_size_train"] % 3 == large["training.batch_size_train"] % 3 == 0
    assert not large["model.autoencoder"] and "sd-vae" in sized(1e18, 256)["model.autoencoder"]


def test_a_key_that_no_budget_decides_is_refused():
    config = images.denoising({"training.budget": "1e9", "training.choose": ("model.widht",)})
    with pytest.raises(vdm.UserError, match=r"model\.widht.*Did you mean.*model\.width"):
        vdm.Experiment(config).dry_run()
