"""What has become of a run, as seen from outside. Nothing here takes its lease."""

import re
from typing import NamedTuple

from vdm.errors import StoppedEarly
from vdm.runs import checkpoints, lease
from vdm.runs.record import Record

# How the messages begin that end a run's log.
_ENDINGS = {
    "Training diverged": "diverged",
    StoppedEarly.WORDS: "stopped early",
    "Stopped by a signal": "stopped",
}


class State(NamedTuple):
    name: str  # training, finished, stopped, stopped early, diverged or failed
    reason: str = ""


def state_of(run: Record) -> State:
    if lease.seems_held(run.run_dir):
        return State("training")
    last = run.config["training"]["num_steps_train"]
    reports = checkpoints.read_reports(run.run_dir / "checkpoints", [last])
    if reports.get(last, {}).get("is_final"):
        return State("finished")
    log = run.run_dir / "train.log"
    text = log.read_bytes().decode(errors="replace") if log.is_file() else ""
    _, *entries = re.split(r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", text)
    if not (entries and entries[-1].startswith("Ended: ")):
        return State("stopped", "It was killed, or its machine was lost.")
    reason = entries[-1].removeprefix("Ended: ").strip()
    names = (name for words, name in _ENDINGS.items() if reason.startswith(words))
    return State(next(names, "failed" if reason else "stopped"), reason)
