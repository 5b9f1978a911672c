import concurrent.futures
import json
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

import vdm
from tests.support import (
    as_flags,
    assert_same_bits,
    curves,
    finish,
    regression,
    start,
    steps_in,
    train,
    wait_for,
)
from vdm.runs import lease

ENDLESS = {
    "training.num_steps_train": 10**9,
    "training.steps_per_logging": 500,
    "training.steps_per_save": 1000,
    "training.lease_seconds": 2,
}


@pytest.fixture
def elsewhere(monkeypatch):
    """Makes this process look like one on another machine."""
    ours = lease._this_process()
    return lambda: monkeypatch.setattr(lease, "_this_process", lambda: ours | {"machine": "other"})


def test_a_second_job_is_refused_and_the_first_loses_nothing(main, elsewhere, tmp_path):
    flags = (*as_flags(regression(ENDLESS)), f"--workdir={tmp_path}/runs")
    first = start(*flags)
    wait_for(first, "train_loss")
    here = main(*flags)
    elsewhere()
    there = main(*flags)
    first.terminate()
    result = json.loads(finish(first).stdout)
    for second in (here, there):
        assert second.code == 2 and f"Another job is training {result['workdir']}" in second.stderr
        assert f"process {first.pid}" in second.stderr
    assert "Waiting" in there.stderr and "Waiting" not in here.stderr

    to_the_end = regression(ENDLESS | {"training.num_steps_train": result["step"] + 1})
    for run in (result["workdir"], tmp_path / "calm"):
        train(to_the_end, run)
    assert_same_bits(result["workdir"], tmp_path / "calm")
    assert curves(result["workdir"]) == curves(tmp_path / "calm")


def test_a_job_that_was_taken_for_dead_stops_without_writing(elsewhere, tmp_path, caplog):
    frozen = start(*as_flags(regression(ENDLESS)), f"--workdir={tmp_path}")
    wait_for(frozen, "    2500 ")
    frozen.send_signal(signal.SIGSTOP)
    try:
        (run,) = tmp_path.glob("*/*")
        elsewhere()
        last_step = max(steps_in(run)) + 100
        train(regression(ENDLESS | {"training.num_steps_train": last_step}), run)
        rows, steps = curves(run), steps_in(run)
    finally:
        frozen.send_signal(signal.SIGCONT)
        woken = finish(frozen)
    assert "Waiting up to 2 s" in caplog.text
    assert woken.code == 1 and "no longer holds" in woken.stderr
    assert (curves(run), steps_in(run)) == (rows, steps)


def test_a_dead_process_on_this_machine_is_not_waited_for(tmp_path, caplog):
    with lease.held(tmp_path, 600):
        (file,) = (tmp_path / "lease").iterdir()
        holder = json.loads(file.read_text())
    file.write_text(json.dumps(holder | {"pid": 2**22 + 1}))  # above Linux's largest
    with lease.held(tmp_path, 600):
        assert not file.exists() and "Waiting" not in caplog.text


def test_a_copy_of_a_live_run_can_be_trained(tmp_path):
    with lease.held(tmp_path / "run", 1):
        copy = Path(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
        with lease.held(copy, 1) as held:
            held.verify()
            assert len(list((copy / "lease").iterdir())) == 1


def test_of_jobs_that_start_together_exactly_one_holds_the_run(tmp_path):
    together, refused = threading.Barrier(6), []

    def job(_):
        together.wait()
        try:
            with lease.held(tmp_path, 5) as held:
                deadline = time.monotonic() + 30
                while len(refused) < 5 and time.monotonic() < deadline:
                    time.sleep(0.01)
                held.verify()
                return 1
        except vdm.UserError:
            refused.append(1)
            return 0

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(job, range(6))) == 1
