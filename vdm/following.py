"""Evaluates every checkpoint of a run, and the new ones of a live run as they come."""

import hashlib
import time
from typing import Any

from vdm import storage
from vdm.assessment import Assessment
from vdm.errors import UserError
from vdm.evaluation.journal import scored_by
from vdm.logs import log
from vdm.restoring import Checkpoint, find_on_leader
from vdm.runs import checkpoints, record
from vdm.runs.state import state_of
from vdm.storage import Place
from vdm.training import hosts, signals

_SECONDS_BETWEEN_LOOKS = 2


def wait_for_a_checkpoint(name: str) -> None:
    """While a job trains that run."""
    run_dir = storage.place(name)
    if record.read(run_dir) and not _steps(run_dir):
        log.info("Waiting for the run's first checkpoint")
    while (run := record.read(run_dir)) and not _steps(run_dir):
        if state_of(run).name != "training":
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def evaluate_each(assessment: Assessment, named: Checkpoint, evals: Place) -> dict[str, Any]:
    """The last step's result, with each step's figures in `checkpoints`."""
    config, run_dir = assessment.config, named.run_dir
    if run_dir is None or not named.is_whole_run:
        raise UserError(f"eval.checkpoints={config.eval.checkpoints} needs a run, with no @STEP.")
    subject = _subject(assessment, named)
    series = evals / f"checkpoints-{assessment.split}-{config.weights}-{subject}"
    done = {result["step"]: result for result in hosts.from_leader(lambda: _kept(series))}
    passed_over: dict[int, str] = {}
    alive_at, announced = time.monotonic(), ""

    def look() -> list[Any]:
        nonlocal alive_at
        # The state comes first: a run that has finished has saved its last step.
        state = state_of(run).name if (run := record.read(run_dir)) else "deleted"
        alive_at = time.monotonic() if state == "training" else alive_at
        is_patient = time.monotonic() - alive_at < 60 * config.eval.wait_minutes
        may_go_on = state == "training" or (state in ("stopped", "failed") and is_patient)
        return [state, config.eval.checkpoints == "follow" and may_go_on, _steps(run_dir)]

    while True:
        signals.check()
        state, may_go_on, steps = hosts.from_leader(look)
        for step in (new := sorted({*steps} - {*done, *passed_over})):
            try:
                done[step] = assessment(find_on_leader(f"{run_dir}@{step}"), evals, series)
            except (OSError, ValueError) as error:
                passed_over[step] = _why_unread(run_dir, step, error)
                log.warning(f"Step {step} is passed over. {passed_over[step]}")
        if not may_go_on:
            break
        if state != announced:
            patience = f", for up to eval.wait_minutes={config.eval.wait_minutes:g}"
            patience = "" if state == "training" else patience
            log.info(f"The run's state is {state}. Waiting for checkpoints{patience}")
            announced = state
        time.sleep(0 if new else _SECONDS_BETWEEN_LOOKS)

    if not done:
        raise UserError(f"None of {run_dir}'s checkpoints could be read.")
    figures = [
        {name: x for name, x in done[step].items() if name.startswith(("step", "eval_"))}
        for step in sorted(done)
    ]
    skipped = [{"step": step, "reason": reason} for step, reason in passed_over.items()]
    return done[max(done)] | {"checkpoints": figures, "skipped": skipped, "run_state": state}


def _steps(run_dir: Place) -> list[int]:
    return checkpoints.saved_steps(run_dir / "checkpoints")


def _kept(series: Place) -> list[dict[str, Any]]:
    return [storage.read_json(series / n) for n in storage.names_in(series) if n.endswith(".json")]


def _subject(assessment: Assessment, named: Checkpoint) -> str:
    identity = assessment.identity()
    asked = identity.config["eval"] | {"checkpoints": None, "wait_minutes": None}
    subject = (
        named.id,
        scored_by(identity.config),
        asked,
        identity.code,
        identity.data_fingerprint,
    )
    return hashlib.sha256(ascii(subject).encode()).hexdigest()[:6]


def _why_unread(run_dir: Place, step: int, error: Exception) -> str:
    """Raises `error`, unless the checkpoint is gone or damaged."""

    def explain() -> str:
        if step not in _steps(run_dir):
            return "The run deleted it before it was read."
        return f"{error.finding}." if isinstance(error, checkpoints.DamagedError) else ""

    if not (reason := hosts.from_leader(explain)):
        raise error
    return reason
