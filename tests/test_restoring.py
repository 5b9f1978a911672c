import json
import shutil
from pathlib import Path

import pytest

import vdm


@pytest.fixture
def run(digits_run, tmp_path):
    """A copy in a place with an awkward name."""
    return Path(shutil.copytree(digits_run.result["workdir"], tmp_path / "me@home" / "a run"))


@pytest.mark.parametrize(
    ("suffix", "step"), [("", 7), ("@4", 4), ("/checkpoints", 7), ("/checkpoints/4", 4), ("/", 7)]
)
def test_the_ways_to_name_a_checkpoint(run, suffix, step):
    assert vdm.load(f"{run}{suffix}").step == step


def test_a_missing_step_lists_those_that_exist(run):
    with pytest.raises(vdm.UserError, match="Its steps are 4, 7"):
        vdm.load(f"{run}@5")


def test_a_workdir_points_to_its_newest_run(run):
    with pytest.raises(vdm.UserError, match=r"newest: .*a run"):
        vdm.load(run.parent)


def test_a_half_written_step_is_passed_over(run):
    (run / "checkpoints" / "9" / "state").mkdir(parents=True)
    assert vdm.load(run).step == 7


def test_a_damaged_checkpoint_is_named(run):
    for file in (run / "checkpoints" / "7" / "state").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(vdm.UserError, match=r"checkpoints/7 is damaged"):
        vdm.load(run)


def test_a_later_format_is_refused(run):
    path = run / "checkpoints" / "7" / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(vdm.UserError, match="format 99"):
        vdm.load(run)
