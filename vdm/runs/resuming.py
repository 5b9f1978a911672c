"""Reads where a run had got to. Only the holder of its lease may, since this tidies up."""

from typing import NamedTuple

from vdm import storage
from vdm.errors import UserError
from vdm.logs import log
from vdm.runs import checkpoints
from vdm.runs.checkpoints import Arrays, DamagedError, Report
from vdm.storage import Place
from vdm.training.writers import Curves


class Saved(NamedTuple):
    step: int
    arrays: Arrays
    logged_step: int  # of the last row of training metrics
    report: Report | None


def newest_checkpoint(run_dir: Place) -> Saved | None:
    """The newest that is sound. Later ones are moved aside, and unfinished ones removed."""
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
            saved = _read(folder, step)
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


def keep_later_results(run_dir: Place, curves: Curves) -> None:
    """Copies what lies beyond the checkpoint into `superseded/`, since it will be written over.

    After a kill that is a few rows. After checkpoints were deleted, it may be a whole run's.
    """
    metrics = run_dir / "metrics.jsonl"
    if not (rows := metrics.is_file() and curves.cut(metrics.read_bytes()).dropped):
        return
    aside = storage.new_dir(run_dir / "superseded" / f"after-step-{curves.step}")
    storage.write(aside / metrics.name, rows)
    grids = (name.removesuffix(".png") for name in storage.names_in(run_dir / "samples"))
    later = [f"samples/{n}.png" for n in grids if n.isdecimal() and int(n) > curves.step]
    for name in ("evaluation.json", "adapter.safetensors", *later):
        if (run_dir / name).is_file():
            storage.copy(run_dir / name, aside / name)
    log.info(
        f"The results after step {curves.step} will be made again. Those so far are in {aside}"
    )


def _read(folder: Place, step: int) -> Saved:
    logged_step = checkpoints.read_description(folder / str(step))["logged_step"]
    arrays = checkpoints.read_arrays(folder / str(step))
    return Saved(step, arrays, logged_step, checkpoints.read_reports(folder, [step]).get(step))
