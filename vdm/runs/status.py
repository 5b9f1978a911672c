"""A run's state, which training keeps in `status.json`. Reading it takes no lease."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from vdm.errors import DivergedError, MachineError, Stopped, StoppedEarly
from vdm.io import logs, storage
from vdm.io.storage import AnyPath
from vdm.runs import checkpoints, lease
from vdm.runs.record import Record

_FILE = "status.json"
_ENDINGS = {StoppedEarly: "stopped early", Stopped: "stopped", DivergedError: "diverged"}
_ENDINGS_IN_FORMAT_1 = {
    "Training diverged": "diverged",
    "The sweep stopped this trial early": "stopped early",
    "Stopped by a signal": "stopped",
}


class Status(NamedTuple):
    state: str  # training, finished, stopped, stopped early, diverged or failed
    reason: str = ""


_KILLED = Status("stopped", "It was killed, or its machine was lost.")


@contextlib.contextmanager
def recorded(run_dir: AnyPath, held: lease.Lease) -> Iterator[None]:
    """Notes that the run is training, and then how the block ended."""

    def write_ending(status: Status) -> None:
        try:
            held.verify()
            storage.write_json(run_dir / _FILE, status._asdict())
        except (OSError, MachineError) as error:  # The failure that ended the run matters more.
            logs.log.warning(f"Couldn't write {_FILE}: {storage.reason(error)}.")

    storage.write_json(run_dir / _FILE, Status("training")._asdict())
    try:
        yield
    except BaseException as error:
        states = (state for kind, state in _ENDINGS.items() if isinstance(error, kind))
        logs.log_to_file_alone(f"Ended: {error}")
        write_ending(Status(next(states, "failed" if str(error) else "stopped"), str(error)))
        raise
    write_ending(Status("finished"))


def status_of(run: Record) -> Status:
    if lease.seems_held(run.run_dir):
        return Status("training")
    last = run.config["training"]["num_steps_train"]
    reports = checkpoints.read_reports(run.run_dir / "checkpoints", [last])
    if reports.get(last, {}).get("is_final"):
        return Status("finished")
    try:
        status = Status(**storage.read_json(run.run_dir / _FILE))
    except FileNotFoundError:
        return _in_format_1(run.run_dir / "train.log")
    except (ValueError, TypeError):
        return Status("stopped", f"Its {_FILE} is damaged.")
    if status.state == "finished":
        return Status("stopped", "Its last checkpoint is gone.")
    return _KILLED if status.state == "training" else status


def _in_format_1(log: AnyPath) -> Status:
    """Returns the status of a run of format 1, which only the last entry of its log gives."""
    text = log.read_bytes().decode(errors="replace") if log.is_file() else ""
    _, *entries = re.split(r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", text)
    if not (entries and entries[-1].startswith("Ended: ")):
        return _KILLED
    reason = entries[-1].removeprefix("Ended: ").strip()
    states = (state for words, state in _ENDINGS_IN_FORMAT_1.items() if reason.startswith(words))
    return Status(next(states, "failed" if reason else "stopped"), reason)
