"""What released versions stored. Never rewrite one: add another for a new version."""

import json
import shutil
from pathlib import Path

import pytest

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
