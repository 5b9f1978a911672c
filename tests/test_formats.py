"""Runs that released versions stored. Never rewrite one: add another for a new version."""

import shutil
from pathlib import Path

import pytest

from tests.support import metrics

RUNS = sorted(Path(__file__).with_name("formats").iterdir())


@pytest.mark.parametrize("stored", RUNS, ids=lambda run: run.name)
def test_a_stored_run_gives_its_figure_again_and_trains_on(stored, main, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    last = metrics(run)[-1]
    evaluated = main("--mode=eval", f"--checkpoint={run}")
    assert evaluated.result["eval_bpd"] == pytest.approx(last["eval_bpd"], rel=1e-4)
    assert "warning" not in evaluated.stderr

    more = f"--config.training.num_steps_train={last['step'] + 1}"
    result = main(f"--checkpoint={run}", more, f"--workdir={tmp_path}").result
    assert result["start_step"] == last["step"]
    assert result["eval_bpd"] == pytest.approx(last["eval_bpd"], rel=0.05)
