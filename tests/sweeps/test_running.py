"""`--mode=sweep`."""

import re
import signal
import statistics
from pathlib import Path

import psutil
import pytest

from tests.support import as_flags, command, finish, metrics, regression, start, wait_for
from tests.support.browser import opened

SWEEP = {"data.validation_size": 8, "training.num_steps_train": 40, "optimizer.name": "sgd"}
SWEEP |= {"training.steps_per_eval": 10, "training.steps_per_logging": 1}


def flags(workdir, keys):
    return ("--mode=sweep", *as_flags(regression(SWEEP | keys)), f"--workdir={workdir}")


def assert_each_trained_once(workdir, count, steps):
    runs = list(workdir.glob("*/*/run.json"))
    assert len(runs) == count
    for run in (file.parent for file in runs):
        log = (run / "train.log").read_text()
        assert log.count("new run:") == 1
        # No step was taken twice, in any attempt.
        logged = [int(x) for x in re.findall(r"(?m)^\S+ \S+ +(\d+) .*\d$", log)]
        assert logged == sorted(logged) and logged[-1] == steps
        trained = [row["step"] for row in metrics(run) if "epoch" in row]
        assert trained == sorted(set(trained)) and trained[-1] == steps


def kill_midway(process, words):
    wait_for(process, words)
    wait_for(process, "grad_norm")
    trials = psutil.Process(process.pid).children()
    process.kill()
    assert finish(process).code == -9  # which waits for its trials to close their stderr
    assert trials and not [x for x in psutil.wait_procs(trials, 5)[1] if x.status() != "zombie"]


def test_a_killed_sweep_carries_on_and_a_failed_trial_stops_no_other(main, tmp_path):
    keys = {"sweep.grid.optimizer.learning_rate": (0.001, 1e30), "training.num_steps_train": 300}
    kill_midway(start(*flags(tmp_path, keys)), "Trial 0")
    side_by_side = f"--config.sweep.parallel={min(2, len(psutil.Process().cpu_affinity()))}"
    result = main(*flags(tmp_path, keys), side_by_side).result
    good, bad = result["trials"]
    assert (good["state"], good["step"], bad["state"]) == ("finished", 300, "diverged")
    assert "Training diverged" in bad["error"] and len(list(tmp_path.glob("*/*/run.json"))) == 2
    assert "resuming" in Path(good["workdir"], "train.log").read_text()
    assert result["best"]["setting"] == {"optimizer.learning_rate": 0.001}

    again = main(*flags(tmp_path, keys))
    assert "0 are still to train" in again.stderr and again.result == result
    # A trial is an ordinary run, which its own command finds.
    own = regression(SWEEP | {"training.num_steps_train": 300, "optimizer.learning_rate": 0.001})
    assert main(*as_flags(own), f"--workdir={tmp_path}").result["workdir"] == good["workdir"]


def by_index(main, monkeypatch, count, *arguments):
    """As a Slurm array would."""
    with monkeypatch.context() as patch:
        return [
            patch.setenv("SLURM_ARRAY_TASK_ID", str(i)) or main(*arguments) for i in range(count)
        ]


def test_weak_trials_stop_early_and_settings_are_ranked_over_seeds(main, tmp_path, monkeypatch):
    keys = {"sweep.grid.optimizer.learning_rate": (0.01, 0.02, 0.0), "sweep.seeds": (1, 2)}
    arguments = flags(tmp_path, keys | {"sweep.stop_share": 0.2, "sweep.stop_after": 20})
    ends = [done.result for done in by_index(main, monkeypatch, 6, *arguments)]
    # The third has too few rivals to be judged.
    assert [end["step"] for end in ends[:5]] == [40] * 5
    assert (ends[5]["state"], ends[5]["step"]) == ("stopped early", 20)
    result = main(*arguments).result
    assert [row["setting"]["optimizer.learning_rate"] for row in result["ranking"]] == [0.02, 0.01]
    losses = [ends[i]["eval_loss"] for i in (1, 4)]
    assert result["best"]["mean"] == pytest.approx(statistics.mean(losses))
    assert result["best"]["spread"] == pytest.approx(statistics.stdev(losses))
    report = main("--mode=report", f"--workdir={tmp_path}").result
    assert "stopped early" in Path(report["csv"]).read_text()

    without = main(*flags(tmp_path, keys), "--config.sweep.trial=5").result
    assert (without["start_step"], without["step"], without["workdir"]) == (
        20,
        40,
        ends[5]["workdir"],
    )


def test_nothing_is_chosen_on_the_test_split(main, tmp_path, monkeypatch):
    keys = {"sweep.seeds": (1,), "data.validation_size": 0}
    refused = main(*flags(tmp_path, keys | {"sweep.stop_share": 0.5}))
    assert refused.code == 2 and "data.validation_size" in refused.stderr
    by_index(main, monkeypatch, 1, *flags(tmp_path, keys))
    result = main(*flags(tmp_path, keys)).result
    assert result["finished"] == 1 and result["best"] is None


def test_a_trial_that_cannot_start_is_recorded_and_reported(main, tmp_path, monkeypatch):
    keys = {"sweep.grid.training.precision": ("float32", "bfloat16")}
    assert [x.code for x in by_index(main, monkeypatch, 2, *flags(tmp_path, keys))] == [0, 2]
    (problem,) = main("--mode=report", f"--workdir={tmp_path}").result["problems"]
    assert "training.precision=bfloat16 of empty failed" in problem and "never uses" in problem


@pytest.mark.slow
def test_a_signal_reaches_the_trial_and_asks_for_a_relaunch(tmp_path):
    process = start(*flags(tmp_path, {"sweep.seeds": (1, 2), "training.num_steps_train": 10**6}))
    wait_for(process, "grad_norm")
    process.send_signal(signal.SIGTERM)
    assert finish(process).code == 75 and len(list(tmp_path.glob("*/*/checkpoints"))) == 1


@pytest.mark.slow
def test_twelve_trials_on_digits_survive_a_kill_and_make_a_report(tmp_path, optimised):
    arguments = ("--mode=sweep", "--config=digits_sweep", f"--workdir={tmp_path}")
    kill_midway(start(*arguments), "Trial 5")
    result = command(*arguments).result
    assert result["finished"] == 12 and len(result["ranking"]) == 6
    assert_each_trained_once(tmp_path, 12, 300)
    with opened(command("--mode=report", f"--workdir={tmp_path}").result["output"]) as page:
        page.get_by_role("button", name="mean", exact=True).click()
        assert f"{result['best']['mean']:.4g}" in page.locator("tbody tr").first.inner_text()
        assert page.locator("tbody tr").count() == 6 and page.locator("svg").count() == 8
        assert page.locator("details img").count() == 12 * 3
