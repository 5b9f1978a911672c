"""Which keys `training.budget` decides, and how many steps it pays for."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from vdm.config.keys import INT32_MAX
from vdm.config.layering import flatten
from vdm.config.rules import Budget
from vdm.errors import UserError, suggestion
from vdm.io.logs import log
from vdm.runs import filled_keys
from vdm.runs.finding import Destination
from vdm.runs.models import Checkpoint
from vdm.runtime import accelerators, devices, hosts, machine
from vdm.tasks import keys_of
from vdm.tasks.denoising import sizing
from vdm.tasks.denoising.task import DenoisingTask
from vdm.tasks.task import Task

STEPS = "training.num_steps_train"
_SIZES = (*sizing.FOR_DATA, *sizing.FOR_MODEL)
# Each is a share of the run.
_INTERVALS = {
    "training.num_steps_lr_warmup": 0.02,
    "training.steps_per_logging": 0.01,
    "training.steps_per_eval": 0.05,
    "training.steps_per_save": 0.05,
    "training.steps_per_sample": 0.25,
}
# The rest of a time is for starting, evaluating and sampling.
_SHARE_FOR_STEPS = 0.85
# These guesses only size the model. The number of steps comes from timing them.
_CORE_FLOPS, _UNKNOWN_CHIP_FLOPS, _SHARE_OF_PEAK = 2.5e10, 5e13, 0.1


def open_keys(config: ConfigDict, task: Task, explicit: Collection[str]) -> set[str]:
    """Returns the keys that are yet to be chosen."""
    schema = keys_of(type(task))
    values = flatten(config.to_dict(), schema)
    known = (*_INTERVALS, *(_SIZES if isinstance(task, DenoisingTask) else ()))
    for name in set(values["training.choose"]) - set(known):
        raise UserError(
            f"training.choose has {name}, which no budget decides for this task."
            f"{suggestion(name, known)}"
        )
    if not values["training.budget"]:
        return set()
    if values["training.chosen"]:  # A stored config has made its choices.
        names = {STEPS} if "training.budget" in explicit else set()
    else:
        names = {STEPS, *(n for n in values["training.choose"] if values[n] == schema[n].default)}
    return names - set(explicit)


def sizes(
    config: ConfigDict,
    task: Task,
    names: set[str],
    flops: float,
    destination: Destination | None,
    checkpoint: Checkpoint | None,
) -> dict[str, Any]:
    """Returns what a checkpoint or the first weights settle of those keys, and the other sizes that
    suit `flops`. Without a `destination`, it reads no data."""
    schema, stored = keys_of(type(task)), checkpoint and checkpoint.config
    chosen: dict[str, Any] = {}
    if stored and stored["training"].get("budget") == config.training.budget:
        chosen = filled_keys.chosen_in(stored, names, schema)
    elif destination:
        base = (config, destination, names & set(sizing.ARCHITECTURE))
        chosen = hosts.from_process_0(lambda: filled_keys.of_starting_point(*base))
    if wanted := names.intersection(_SIZES) - chosen.keys():
        values = flatten(config.to_dict(), schema) | chosen
        settled = {name: x for name, x in values.items() if name not in wanted}
        splits = task.source.load() if destination else None
        chosen |= sizing.choices(flops, task.source, splits, devices.count(), settled)
    return chosen


def expected_flops(budget: Budget) -> float:
    if devices.is_cpu():
        rate = _CORE_FLOPS * len(machine.cores()) * hosts.count()
    else:
        peak = accelerators.peak_flops(jax.local_devices()[0].device_kind)
        rate = _SHARE_OF_PEAK * (peak or _UNKNOWN_CHIP_FLOPS) * devices.count()
    return hosts.broadcast(budget.flops or _SHARE_FOR_STEPS * budget.seconds * rate)


def steps_in_time(budget: Budget, seconds_per_step: float) -> int:
    return hosts.broadcast(int(_SHARE_FOR_STEPS * budget.seconds / seconds_per_step))


def for_steps(steps: int) -> dict[str, int]:
    if steps < 1:
        raise UserError("training.budget doesn't pay for one step. Raise it, or shrink the model.")
    steps = min(steps, INT32_MAX)
    rounded = {name: int(float(f"{share * steps:.2g}")) for name, share in _INTERVALS.items()}
    return {STEPS: steps} | {name: max(interval, 1) for name, interval in rounded.items()}


def explain(text: str, choices: Mapping[str, Any]) -> None:
    shown = ", ".join(f"{name}={value}" for name, value in choices.items() if value != "")
    log.info(f"For training.budget={text}: {shown}")
