"""scripts/accelerator-report: its order and its deadline with stand-ins, and all of it on a CPU."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import PARTS, ROOT, finish, machines, wait_for
from vdm.cli import flags
from vdm.errors import UserError
from vdm.plan.configs import read_config
from vdm.runtime import accelerators
from vdm.tasks import STUDENTS, TASK_NAMES

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "scripts")
    from _commands import config_of
    from accelerator_report import measurements, privacy, processes, report, tables

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins read /proc")

WITHOUT_TEACHER = [name for name in TASK_NAMES if name not in STUDENTS.values()]


def by_name(file):
    return {one["name"]: one for one in json.loads(file.read_text())["measurements"]}


@pytest.fixture
def with_stand_ins(tmp_path, monkeypatch):
    """Reports on a machine of two GPUs. No process may outlive the report."""
    monkeypatch.setattr(accelerators, "ROOT", machines.with_gpus(tmp_path / "machine", 2))
    worker = (sys.executable, "-I", "-S", str(PARTS.with_name("report_worker.py")))
    monkeypatch.setattr(processes, "_WORKER", worker)
    monkeypatch.setattr(measurements, "make_data", lambda folder: None)
    variables = {"NOTES": tmp_path, "USER": "alice", "HF_TOKEN": "hf_abcdefg"}
    for name, value in (variables | machines.environment(accelerators.ROOT)).items():
        monkeypatch.setenv(name, str(value))

    def run(fates, seconds):
        names = {name.replace("/", "-"): fate for name, fate in fates.items()}
        monkeypatch.setenv("FATES", json.dumps(names))
        asyncio.run(report.Report(tmp_path / "r.json", tmp_path, list(fates), 3).make(seconds))
        assert not psutil.pid_exists(int((tmp_path / "hanging").read_text()))
        return tmp_path / "r.json"

    return run


@on_linux
def test_a_timing_pauses_the_others_and_the_deadline_ends_them(with_stand_ins, tmp_path):
    fates = {
        "check/variational/float32": "hangs",
        "time/cifar10/float32": "waits until the other is paused",
        "check/masked/float32": "disagrees",
        "check/forecast/float32": "crashes",
        "check/structure/float32": "passes",
    }
    file = with_stand_ins(fates, seconds=3)
    content, found = json.loads(file.read_text()), by_name(file)
    assert (content["ended_by"], content["size"]) == ("deadline", "full")
    assert (content["device"]["visible"], content["device"]["driver"]) == ("0", "580.126.09")
    assert [found[name]["status"] for name in fates] == ["left out", "ok", "failed", "failed", "ok"]
    assert found["check/forecast/float32"]["reason"].startswith("*** has *** in ***")
    assert "it broke" in found["check/forecast/float32"]["reason"]
    assert found["check/structure/float32"]["step"] == {"steps": 3}
    assert "secret-host" not in file.read_text() and str(tmp_path) not in file.read_text()

    rows, speed = tables.tables([file]).splitlines(), "100.0 ms, 25% MFU, 2 micro-batches"
    assert rows[2].endswith("| float32 | 1 of 10 | `masked`, `forecast` | 7 | 1e-05 | 5e-01 |")
    assert (
        rows[-1] == f"| NVIDIA H100 | full | `cifar10` | {speed} | left out | {speed} | left out |"
    )


@on_linux
def test_what_lacked_memory_beside_others_is_tried_again_alone(with_stand_ins):
    name = "time/cifar10/bfloat16/nondeterministic"
    file = with_stand_ins({"check/variational/float32": "hangs", name: "needs the card"}, 50)
    assert by_name(file)[name]["status"] == "ok"
    assert "RESOURCE_EXHAUSTED" in by_name(file)[name]["beside_others"]


def test_an_errors_text_keeps_its_sense_and_names_nobody(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-7.lab.example.org")
    monkeypatch.setenv("USER", "alice")
    monkeypatch.setenv("WANDB_API_KEY", "0123abcd")
    text = (
        'File "/home/Alice Smith/vdm/loop.py", line 3: alice@gpu-7.lab.example.org (10.1.2.3, '
        "fe80::1:2:3) at 12:30:01 had 0123abcd in --dump=/data/smith/x, https://a:b@example.org/c, "
        "in float32 at 3 GB/s"
    )
    hidden = privacy.anonymous(text)
    for word in ("lice", "mith", "gpu-7", "example", "10.1", "fe80", "0123abcd", "a:b"):
        assert word not in hidden, hidden
    assert '/loop.py", line 3' in hidden and "12:30:01" in hidden and "float32 at 3 GB/s" in hidden


def test_every_task_is_checked_and_every_key_exists():
    tasks = {name: config_of(recipe, {}).task for name, (recipe, *_) in measurements.TASKS.items()}
    assert tasks == {name: name for name in WITHOUT_TEACHER}

    for one in (*measurements.in_order("gpu"), *measurements.in_order("cpu")):
        if one.precision == "bfloat16" and one.deterministic:
            options, overrides = flags.parse(one.flags(Path("data")))
            assert read_config(options.config, overrides).training.precision == "bfloat16"


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "measurements": [{}]}'])
def test_a_file_that_is_no_report_is_named(text, tmp_path):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(UserError, match=r"Can't make a table of .*other\.json"):
        tables.tables([tmp_path / "other.json"])


def test_the_manuals_tables_are_those_of_the_stored_reports():
    made = tables.tables(sorted(ROOT.glob("docs/hardware/*.json")))
    assert f"\n\n{made}\n\n" in (ROOT / "docs/results.md").read_text()


def script(*arguments, **environment):
    """As in every tested command, a connection would end it."""
    offline = {"PYTHONPATH": str(ROOT / "tests/support/offline")}
    return subprocess.Popen(
        [sys.executable, ROOT / "scripts/accelerator-report", *map(str, arguments)],
        env=os.environ | offline | {name: str(x) for name, x in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.slow
def test_a_whole_report_on_the_cpu_has_every_figure(tmp_path):
    file = tmp_path / "report.json"
    finished = finish(script(f"--output={file}", "--minutes=90", "--jobs=1"), timeout=6000)
    assert finished.code == 0 and "at the small size" in finished.stderr, finished.stderr
    found = by_name(file)
    assert len(found) == 34 and {one["status"] for one in found.values()} == {"ok"}
    assert 0 < found["check/masked/float32"]["gradient"]["gradient_error"] < 1e-4
    for task in WITHOUT_TEACHER:
        assert found[f"check/{task}/bfloat16"]["gradient"]["gradient_error"] > 1e-4
    timed = found["time/cifar10/float32"]
    assert timed["step"]["examples_per_second"] * timed["step"]["seconds"] == pytest.approx(8)
    for private in (socket.gethostname(), str(ROOT), str(Path.home()), "/tmp"):
        assert not re.search(rf"(?<!\w){re.escape(private)}\b", file.read_text())
    assert finish(script("--table", file)).stdout == finished.stdout


@pytest.mark.slow
def test_a_signal_leaves_a_true_report_that_is_never_overwritten(tmp_path):
    file, scratch = tmp_path / "report.json", tmp_path / "scratch"
    scratch.mkdir()
    process = script(f"--output={file}", "--only=check/forecast", "--jobs=1", TMPDIR=scratch)
    wait_for(process, "check/forecast/float32")
    workers = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGTERM)
    assert finish(process).code == 1 and not any(x.is_running() for x in workers)
    found, before = by_name(file), file.read_bytes()
    assert found["check/forecast/float32"]["status"] == "ok" and not list(scratch.iterdir())
    assert found["check/forecast/bfloat16"]["status"] == "left out"

    refused = finish(script(f"--output={file}"))
    assert refused.code == 2 and "exists" in refused.stderr and file.read_bytes() == before
    assert "starts no measurement's name" in finish(script("--only=cifar")).stderr
