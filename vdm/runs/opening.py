"""Opens a run for training, on the leader: takes its lease, and resumes it or creates it."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vdm import logs
from vdm.errors import UserError
from vdm.logs import log
from vdm.runs import checkpoints, lease, mirror, record, resuming
from vdm.runs.finding import Destination
from vdm.runs.identity import Identity
from vdm.runs.keeper import Keeper, LeadersKeeper
from vdm.runs.saver import Saver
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


def open_run(
    stack: contextlib.ExitStack,
    destination: Destination,
    identity: Identity,
    blank: Carry,
    first_state: Callable[[], tuple[TrainState, str | None]],
    log_into: Callable[[Path], None],
    for_reports: dict[str, Any],
) -> tuple[Start, Carry, Keeper]:
    """The run stays open as long as `stack`.

    Args:
      blank: The state's shapes, and metrics that are zero.
      first_state: Gives the state of a run without checkpoints, and where that came from.
      for_reports: What a new run's `run.json` gets beside its identity.
    """
    training = identity.config["training"]
    last_step, first = training["num_steps_train"], None
    choice = destination.choose(identity)
    if choice.resumed is None:
        # The last thing that can be the user's mistake, and it may take long enough for a twin of
        # this job to have made the run.
        first = first_state()
        choice = destination.choose(identity)

    run_dir = choice.resumed.run_dir if choice.resumed else destination.make()
    held = stack.enter_context(lease.held(run_dir, training["lease_seconds"]))
    if choice.resumed and choice.resumed.started_from:
        log.info(f"The run began at {choice.resumed.started_from}. --fresh would look anew.")
    if choice.resumed and (saved := resuming.newest_checkpoint(run_dir)):
        start, carry = _resumed(str(run_dir), saved, blank, last_step)
        if start.final_evaluation is not None:
            log.info(f"{run_dir} has finished, at step {last_step}. --fresh trains it anew.")
            return start, carry, Keeper()
    else:
        state, started_from = first or first_state()
        carry = blank._replace(state=state)
        start = Start(str(run_dir), int(state.step), is_attended=int(state.step) < last_step)

    step = int(carry.state.step)
    if choice.resumed:
        run_id = choice.resumed.id
        record.write_config(run_dir, identity.config)
        log.info(f"resuming {run_dir} from step {step}")
    else:
        run_id = record.create(run_dir, identity, started_from, destination.fresh, for_reports)
        log.info(f"new run: {choice.why_new}. It goes into {run_dir}")

    files = stack.enter_context(mirror.mirrored(run_dir, held))
    log_into(files.local / "train.log")
    stack.enter_context(logs.noting_the_end())
    curves = writers.Curves(step, start.logged_step, start.is_attended)
    writer = stack.enter_context(
        writers.run_writer(files.local, run_dir, run_id, identity.config, curves)
    )
    retention = (training["checkpoints_to_keep"], training["keep_every"])
    saver = Saver(run_dir / "checkpoints", *retention, held, files.sync)
    stack.callback(saver.close)
    facts = {
        "run_id": run_id,
        "config": identity.config,
        "code": identity.code,
        "data_fingerprint": identity.data_fingerprint,
    }
    keeper = LeadersKeeper(held, files, writer, saver, facts)
    if identity.origin and not saver.steps and start.is_attended:
        # The run that this one starts from may move on, or be deleted.
        keeper.save(step, lambda: carry, step)
        keeper.report(step, {"is_final": False})
    return start, carry, keeper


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
