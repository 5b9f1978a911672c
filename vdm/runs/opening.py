"""Opens a run for training, on the leader: takes its lease, and resumes it or creates it."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from vdm import logs
from vdm.errors import UserError
from vdm.logs import log
from vdm.runs import checkpoints, lease, mirror, record, resuming
from vdm.runs.finding import Destination
from vdm.runs.identity import Identity
from vdm.runs.keeper import Keeper, LeadersKeeper
from vdm.runs.saver import Saver
from vdm.storage import Place
from vdm.training import writers
from vdm.training.programs import Carry
from vdm.training.state import TrainState


class Start(NamedTuple):
    """Where training takes up.

    Attributes:
      logged_step: That of the last row of training metrics.
      is_attended: All that is due at this very step has been done.
      final_evaluation: If the run has finished already.
    """

    run_dir: str
    logged_step: int
    is_attended: bool
    final_evaluation: dict[str, Any] | None = None


class FirstState(NamedTuple):
    """How a run without checkpoints begins.

    Attributes:
      record: The training record, with the run's own examples.
      sources: For `run.json`: the checkpoint that it `started_from`, and those of its `parts`.
    """

    state: TrainState
    record: np.ndarray
    sources: dict[str, Any]


class Beginning(Protocol):
    def first_state(self) -> FirstState: ...

    def record_at(self, step_dir: Place) -> np.ndarray:
        """Returns the training record of a run that resumes from this checkpoint."""


def open_run(
    stack: contextlib.ExitStack,
    destination: Destination,
    identity: Identity,
    blank: Carry,
    beginning: Beginning,
    log_into: Callable[[Path], None],
    for_reports: dict[str, Any],
) -> tuple[Start, Carry, Keeper, np.ndarray | None]:
    """The run stays open as long as `stack`. A finished one gives no training record.

    Args:
      blank: The state's shapes, and metrics that are zero.
      for_reports: What a new run's `run.json` gets beside its identity.
    """
    training = identity.config["training"]
    last_step, first = training["num_steps_train"], None
    choice = destination.choose(identity)
    if choice.resumed is None:
        # The last thing that can be the user's mistake, and it may take long enough for a twin of
        # this job to have made the run.
        first = beginning.first_state()
        choice = destination.choose(identity)

    run = choice.resumed
    run_dir = run.run_dir if run else destination.make()
    held = stack.enter_context(lease.held(run_dir, training["lease_seconds"]))
    if run and run.started_from:
        log.info(f"The run began at {run.started_from}. --fresh would look anew.")
    if run and (saved := resuming.newest_checkpoint(run_dir)):
        start, carry = _resumed(str(run_dir), saved, blank, last_step)
        if start.final_evaluation is not None:
            if run.damaged:
                record.rewrite(run, run.config)
            destination.note_made()
            log.info(f"{run_dir} has finished, at step {last_step}. --fresh trains it anew.")
            return start, carry, Keeper(), None
        trained_on = beginning.record_at(run_dir / "checkpoints" / str(saved.step))
        sources: dict[str, Any] = {}
    else:
        state, trained_on, sources = first or beginning.first_state()
        carry = blank._replace(state=state)
        start = Start(str(run_dir), int(state.step), is_attended=int(state.step) < last_step)

    step = int(carry.state.step)
    if run:
        run = record.rewrite(
            dataclasses.replace(run, facts={**run.facts, **sources}), identity.config
        )
        log.info(f"resuming {run_dir} from step {step}")
    else:
        launch = {"is_fresh": destination.fresh, "launch_id": destination.launch_id}
        run = record.create(run_dir, identity, sources | launch | for_reports)
        log.info(f"new run: {choice.why_new}. It goes into {run_dir}")
    destination.note_made()

    files = stack.enter_context(mirror.mirrored(run_dir, held))
    log_into(files.local / "train.log")
    stack.enter_context(logs.noting_the_end())
    curves = writers.Curves(step, start.logged_step, start.is_attended)
    resuming.keep_later_results(run_dir, curves)
    writer = stack.enter_context(
        writers.run_writer(files.local, run_dir, run.id, identity.config, curves)
    )
    retention = (training["checkpoints_to_keep"], training["keep_every"])
    saver = Saver(run_dir / "checkpoints", *retention, trained_on, held, files.sync)
    stack.callback(saver.close)
    facts = {
        "run_id": run.id,
        "config": identity.config,
        "code": identity.code,
        "data_fingerprint": identity.data_fingerprint,
        "run": run.facts,
    }
    keeper = LeadersKeeper(held, files, writer, saver, facts)
    if identity.origin and not saver.steps and start.is_attended:
        # The run that this one starts from may move on, or be deleted.
        keeper.save(step, lambda: carry, step)
        keeper.report(step, {"is_final": False})
    return start, carry, keeper, trained_on


def _resumed(
    run_dir: str, saved: resuming.Saved, blank: Carry, last_step: int
) -> tuple[Start, Carry]:
    checkpoints.require_not_past(run_dir, saved.step, last_step)
    wanted = checkpoints.arrays_of(blank.state)
    state = checkpoints.fitting(saved.arrays, wanted)
    for path, spec in wanted.items():
        if path not in state:
            raise UserError(
                f"{run_dir} has no {'/'.join(path)} of shape {spec.shape}, though its config is "
                "the same. Some code that builds the model has changed. --fresh starts a new run."
            )
    sums = {
        path: np.asarray(saved.arrays.get(("metrics", *path), zero), zero.dtype)
        for path, zero in checkpoints.arrays_of(blank.metrics).items()
    }
    carry = Carry(checkpoints.filled(blank.state, state), checkpoints.filled(blank.metrics, sums))

    report = saved.report
    if saved.step < last_step:
        return Start(run_dir, saved.logged_step, is_attended=report is not None), carry
    if report and report["is_final"]:
        return Start(run_dir, saved.step, True, report["subject"] | report["scalars"]), carry
    return Start(run_dir, saved.logged_step, is_attended=False), carry
