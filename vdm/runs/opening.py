"""Opens a run for training, in process 0: takes its lease, and resumes it or creates it."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from vdm.errors import UserError
from vdm.io import storage, writers
from vdm.io.logs import log
from vdm.io.storage import AnyPath
from vdm.io.writers import LogPosition
from vdm.runs import checkpoints, lease, mirror, record, status
from vdm.runs.checkpoint_manager import CheckpointManager
from vdm.runs.checkpoints import Arrays, DamagedError
from vdm.runs.finding import Destination
from vdm.runs.identity import Identity
from vdm.runs.writer import FileRunWriter, RunWriter


class Start(NamedTuple):
    """Where training takes up.

    Attributes:
      logged_step: The step of the last row of training metrics.
      is_complete: All that is due at this very step, such as an evaluation, has been done.
      final_evaluation: The result, if the run has finished already.
    """

    run_dir: str
    step: int
    logged_step: int
    is_complete: bool
    final_evaluation: dict[str, Any] | None = None


class FirstState(NamedTuple):
    """How a run without checkpoints begins.

    Attributes:
      record: The training record, with the run's own examples.
      sources: For `run.json`: the checkpoint that it `started_from`, and those of its `parts`.
    """

    arrays: Arrays
    record: np.ndarray
    sources: dict[str, Any]


class StateSource(Protocol):
    def first_state(self) -> FirstState: ...

    def record_at(self, step_dir: AnyPath) -> np.ndarray:
        """Returns the training record of a run that resumes from this checkpoint."""


def open_run(
    stack: contextlib.ExitStack,
    destination: Destination,
    identity: Identity,
    blank: Arrays,
    source: StateSource,
    log_into: Callable[[Path], None],
    for_reports: dict[str, Any],
) -> tuple[Start, Arrays, RunWriter, np.ndarray | None]:
    """The run stays open as long as `stack`. A finished one gives no training record.

    Args:
      blank: The shapes of the state's arrays, and metrics that are zero.
      for_reports: What a new run's `run.json` gets beside its identity.
    """
    training = identity.config["training"]
    last_step, first = training["num_steps_train"], None
    choice = destination.choose(identity)
    if choice.resumed is None:
        # This is the last thing that can be the user's mistake, and it may take long enough for a
        # twin of this job to have made the run.
        first = source.first_state()
        choice = destination.choose(identity)

    run = choice.resumed
    run_dir = run.run_dir if run else destination.make()
    held = stack.enter_context(lease.held(run_dir, training["lease_seconds"]))
    if run and run.started_from:
        log.info(f"The run began at {run.started_from}. --fresh would look anew.")
    if run and (stored := _newest_sound_checkpoint(run_dir)):
        step_dir = run_dir / "checkpoints" / str(stored[0])
        start, arrays = _resumed(run_dir, *stored, blank, last_step)
        if start.final_evaluation is not None:
            if run.damaged:
                record.rewrite(run, run.config)
            destination.note_made()
            log.info(f"{run_dir} has finished, at step {last_step}. --fresh trains it anew.")
            return start, arrays, RunWriter(), None
        trained_on = source.record_at(step_dir)
        sources: dict[str, Any] = {}
    else:
        state, trained_on, sources = first or source.first_state()
        arrays, step = blank | state, int(state["step",])
        start = Start(str(run_dir), step, step, is_complete=step < last_step)

    if run:
        run = dataclasses.replace(run, facts={**run.facts, **sources})
        run = record.rewrite(run, identity.config)
        log.info(f"resuming {run_dir} from step {start.step}")
    else:
        launch = {"is_fresh": destination.fresh, "launch_id": destination.launch_id}
        run = record.create(run_dir, identity, sources | launch | for_reports)
        log.info(f"new run: {choice.why_new}. It goes into {run_dir}")
        if choice.warning:
            log.warning(choice.warning)
    destination.note_made()

    writer = _writer(stack, run, held, identity, start, trained_on, log_into)
    if identity.origin and not writer.saved_steps() and start.is_complete:
        # The run that this one starts from may move on, or be deleted.
        writer.save(start.step, lambda: arrays, start.step, is_sound=True)
        writer.report(start.step, {"is_final": False})
    return start, arrays, writer, trained_on


def _writer(
    stack: contextlib.ExitStack,
    run: record.Record,
    held: lease.Lease,
    identity: Identity,
    start: Start,
    trained_on: np.ndarray,
    log_into: Callable[[Path], None],
) -> RunWriter:
    run_dir, training = run.run_dir, identity.config["training"]
    files = stack.enter_context(mirror.mirrored(run_dir, held))
    log_into(files.local / "train.log")
    stack.enter_context(status.recorded(run_dir, held))
    position = LogPosition(start.step, start.logged_step, start.is_complete)
    _keep_later_results(run_dir, position)
    metrics = stack.enter_context(
        writers.metric_writer(files.local, run_dir, run.id, identity.config, position)
    )
    retention = (training["checkpoints_to_keep"], training["keep_every"])
    manager = CheckpointManager(run_dir / "checkpoints", *retention, trained_on, held, files.sync)
    stack.callback(manager.close)
    facts = {
        "run_id": run.id,
        "config": identity.config,
        "code": identity.code,
        "data_fingerprint": identity.data_fingerprint,
        "run": run.facts,
    }
    return FileRunWriter(held, files, metrics, manager, facts)


def _resumed(
    run_dir: AnyPath, step: int, stored: Arrays, blank: Arrays, last_step: int
) -> tuple[Start, Arrays]:
    folder = run_dir / "checkpoints"
    checkpoints.require_not_past(str(run_dir), step, last_step)
    arrays = checkpoints.fitting(stored, blank)
    for path, spec in blank.items():
        if path not in arrays and path[0] != "metrics":
            raise UserError(
                f"{run_dir} has no {'/'.join(path)} of shape {spec.shape}, though its config is "
                "the same. Some code that builds the model has changed. --fresh starts a new run."
            )
    logged_step = checkpoints.read_description(folder / str(step))["logged_step"]
    report = checkpoints.read_reports(folder, [step]).get(step)
    step = int(stored["step",])
    if step == last_step and report and report["is_final"]:
        start = Start(str(run_dir), step, step, True, report["subject"] | report["scalars"])
    else:
        start = Start(str(run_dir), step, logged_step, step < last_step and report is not None)
    return start, blank | arrays


def _newest_sound_checkpoint(run_dir: AnyPath) -> tuple[int, Arrays] | None:
    """Moves later ones aside and removes unfinished ones, so the caller must hold the lease."""
    folder = run_dir / "checkpoints"
    whole = checkpoints.saved_steps(folder)
    unfinished = set(checkpoints.begun_steps(folder)) - set(whole)
    # A kill leaves only one later folder, and that without a report. A partial copy leaves others.
    later = [step for step in unfinished if step > max(whole, default=-1)]
    damaged = {
        step: DamagedError(folder / str(step), "checkpoint.json is missing").finding
        for step in later
        if len(later) > 1 or checkpoints.read_reports(folder, [step])
    }
    saved = None
    for step in reversed(whole):
        try:
            saved = step, checkpoints.read_arrays(folder / str(step))
            break
        except DamagedError as error:
            damaged[step] = error.finding
    if damaged and saved is None:
        raise UserError(
            f"{damaged[max(damaged)]}, and the run has no sound one. If it was copied, copy it "
            "again. --fresh starts a new run."
        )

    for step in unfinished - damaged.keys():
        log.info(f"Removing the unfinished checkpoint of step {step}")
        checkpoints.remove(folder / str(step))
    for step, finding in damaged.items():
        aside = storage.new_dir(run_dir / "damaged" / str(step))
        storage.move_dir(folder / str(step), aside)
        log.warning(f"{finding}. It was moved to {aside}, and an earlier one is used.")
    return saved


def _keep_later_results(run_dir: AnyPath, position: LogPosition) -> None:
    """Copies what lies beyond the checkpoint into `superseded/`, since it will be written over.

    After a kill that is a few rows. After checkpoints were deleted, it may be a whole run's.
    """
    metrics = run_dir / "metrics.jsonl"
    if not (rows := metrics.is_file() and position.cut(metrics.read_bytes()).dropped):
        return
    aside = storage.new_dir(run_dir / "superseded" / f"after-step-{position.step}")
    storage.write(aside / metrics.name, rows)
    grids = (name.removesuffix(".png") for name in storage.names_in(run_dir / "samples"))
    later = [f"samples/{n}.png" for n in grids if n.isdecimal() and int(n) > position.step]
    for name in ("evaluation.json", "adapter.safetensors", *later):
        if (run_dir / name).is_file():
            storage.copy(run_dir / name, aside / name)
    log.info(
        f"The results after step {position.step} will be made again. Those so far are in {aside}"
    )
