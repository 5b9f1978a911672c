"""What released versions stored. Never rewrite one: add another for a new version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import metrics

FORMATS = Path(__file__).with_name("formats")
RUNS, EXPORTS = sorted(FORMATS.glob("run-*")), sorted(FORMATS.glob("export-*"))


@pytest.mark.parametrize("stored", RUNS, ids=lambda run: run.name)
def test_its_own_command_finds_a_stored_run_and_trains_on(stored, main, tmp_path):
    run = shutil.copytree(stored, tmp_path / "digits" / "run")
    last = metrics(run)[-1]
    _, *flags = json.loads((run / "run.json").read_text())["command"]
    flags.append(f"--workdir={tmp_path}")
    finished = main(*flags)
    assert "has finished" in finished.stderr and finished.result["eval_bpd"] == last["eval_bpd"]

    longer = main(*flags, f"--config.training.num_steps_train={last['step'] + 1}")
    assert (longer.result["workdir"], longer.result["start_step"]) == (str(run), last["step"])
    assert longer.result["eval_bpd"] == pytest.approx(last["eval_bpd"], rel=0.05)
    assert "warning" not in longer.stderr


@pytest.mark.parametrize("stored", RUNS + EXPORTS, ids=lambda path: path.name)
def test_stored_weights_give_their_figure_again(stored, main, tmp_path):
    expected = metrics(FORMATS / stored.name.replace("export", "run"))[-1]["eval_bpd"]
    flags = ("--mode=eval", "--config.data.eval_split=validation", f"--output={tmp_path}")
    evaluated = main(*flags, f"--checkpoint={stored}")
    assert evaluated.result["eval_bpd"] == pytest.approx(expected, rel=1e-4)
    assert "warning" not in evaluated.stderr


def test_a_stored_adapter_still_fits_its_base_and_gives_its_figure(main, tmp_path):
    folder = FORMATS / "adapter-1"
    keys = {"model.adapter_rank": 2, "training.init_adapter": folder / "adapter.safetensors"}
    flags = [f"--config.{key}={x}" for key, x in (keys | {"training.num_steps_train": 0}).items()]
    result = main(f"--checkpoint={folder}/base", f"--workdir={tmp_path}", *flags).result
    assert result["eval_loss"] == pytest.approx(2.053342, rel=1e-4)  # the base has 2.068


def test_a_stored_folder_of_samples_is_added_to(main, tmp_path):
    folder = shutil.copytree(FORMATS / "samples-1", tmp_path / "samples")
    flags = (f"--checkpoint={FORMATS}/adapter-1/base", f"--output={folder}")
    assert main("--mode=sample", *flags, "--config.sample.count=3").result["already_there"] == 2


def test_a_stored_compressed_file_gives_its_pictures(main, tmp_path):
    """Its network is untrained and returns z itself, and so computes alike on every machine."""
    folder = FORMATS / "compressed-1"
    flags = (f"--checkpoint={folder}/model", f"--input={folder}/pictures.vdm")
    assert main("--mode=decompress", *flags, f"--output={tmp_path}").result["images"] == 2
    for name, shape in (("a.png", (8, 8)), ("b.png", (20, 40))):
        levels = np.arange(np.prod(shape)).reshape(shape) // 24 % 17
        assert np.array_equal(Image.open(tmp_path / name), np.rint(levels * 255 / 16))


def test_a_stored_trial_is_still_read(main, tmp_path):
    shutil.copytree(FORMATS / "trials-1", tmp_path / "trials")
    assert "sm_n_embd=5 of digits failed" in main("--mode=report", f"--workdir={tmp_path}").stderr
