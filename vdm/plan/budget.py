"""Which keys `training.budget` decides, and how many steps it pays for."""

from collections.abc import Collection, Mapping
from typing import Any

import jax

from vdm.config.keys import INT32_MAX, Values, flatten
from vdm.config.rules import Budget
from vdm.errors import UserError, suggestion
from vdm.io.logs import log
from vdm.plan.configs import Request
from vdm.runtime import accelerators, devices, hosts, machine
from vdm.tasks import size_keys

STEPS, CHOSEN_FOR = "training.num_steps_train", "training.chosen_for"
_BUDGET, _KEEP_EVERY = "training.budget", "training.keep_every"
# Each is a share of the run.
_INTERVALS = {
    "training.num_steps_lr_warmup": 0.02,
    "training.steps_per_logging": 0.01,
    "training.steps_per_eval": 0.05,
    "training.steps_per_save": 0.05,
    "training.steps_per_sample": 0.25,
}
# These change no weight, so they follow the number of steps even in a run that is resumed.
PACE = {_KEEP_EVERY, *_INTERVALS} - {"training.num_steps_lr_warmup"}
# A model that trains on keeps its other choices. Its batch is what its steps were counted in.
_FOR_LENGTH = {STEPS, *_INTERVALS, *PACE, "model.dropout", "model.sm_pdrop"}
# The rest of a time is for starting, evaluating and sampling.
_SHARE_FOR_STEPS = 0.85
# These guesses only size the model. The number of steps comes from timing them.
_CORE_FLOPS, _UNKNOWN_CHIP_FLOPS, _SHARE_OF_PEAK = 2.5e10, 5e13, 0.1


def open_keys(request: Request, continued: Mapping[str, Any] | None) -> set[str]:
    """Returns the keys that are to be chosen, or chosen again since the budget has changed.

    `continued` is the config of the checkpoint that training goes on from, if there is one.
    """
    values, schema, explicit = request.values, request.schema, request.explicit
    known = {*_INTERVALS, *size_keys(request.task)}
    if unknown := sorted(set(values["training.choose"]) - known):
        raise UserError(
            f"training.choose has {unknown[0]}, which no budget decides for this task."
            f"{suggestion(unknown[0], known)}"
        )
    if not values[_BUDGET]:
        return set()
    chosen = set(values["training.chosen"]) & {STEPS, _KEEP_EVERY, *known}
    at_default = {name for name, x in values.items() if x == schema[name].default}
    if not chosen:
        names = {STEPS} | at_default & {*values["training.choose"]}
        if values["optimizer.power_emas"]:
            names |= at_default & {_KEEP_EVERY}
        if continued is not None:
            names = {name for name in names if not name.startswith("model.")}
    elif continued:
        stored = flatten(continued, schema, skip_unknown=True)
        unchanged = {name for name in values if values[name] == stored.get(name)}
        # A recipe beside the checkpoint leaves open what it always does.
        names = (chosen & (at_default | {STEPS})) - unchanged
        names -= {name for name in names if name.startswith("model.")}
        if _BUDGET not in unchanged:
            names |= {STEPS} | chosen & unchanged & _FOR_LENGTH
    else:  # It is a run's `config.json`. It may not say what it chose for.
        before = values[CHOSEN_FOR]
        is_changed = before != values[_BUDGET] if before else _BUDGET in explicit
        names = chosen | {STEPS} if is_changed else set()
    if _BUDGET in explicit:
        names.add(STEPS)
    if STEPS in explicit:
        names |= chosen & PACE
    return names - set(explicit)


def kept(request: Request, continued: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    """Returns those of the keys that a continued run has chosen, and that stay as they are."""
    stored = flatten(continued, request.schema, skip_unknown=True)
    is_same_budget = stored.get(_BUDGET) == request.values[_BUDGET]
    names = names - (PACE if is_same_budget else _FOR_LENGTH)
    return {name: stored[name] for name in stored.get("training.chosen", ()) if name in names}


def paced(request: Request, values: Values, names: set[str]) -> dict[str, Any]:
    """Returns those of a resumed run's intervals that are open, fitted to its length."""
    if not names:
        return {}
    return for_steps(request, values[STEPS], names & PACE) | {CHOSEN_FOR: values[_BUDGET]}


def expected_flops(budget: Budget) -> float:
    if devices.is_cpu():
        rate = _CORE_FLOPS * len(machine.cores()) * hosts.count()
    else:
        peak = accelerators.peak_flops(jax.local_devices()[0].device_kind)
        rate = _SHARE_OF_PEAK * (peak or _UNKNOWN_CHIP_FLOPS) * devices.count()
    return hosts.broadcast(budget.flops or _SHARE_FOR_STEPS * budget.seconds * rate)


def steps_in_time(budget: Budget, seconds_per_step: float) -> int:
    return hosts.broadcast(int(_SHARE_FOR_STEPS * budget.seconds / seconds_per_step))


def for_steps(request: Request, steps: int, names: Collection[str]) -> dict[str, int]:
    """Returns those of the keys that follow from the number of steps."""
    if steps < 1 and STEPS in names:
        raise UserError("training.budget doesn't pay for one step. Raise it, or shrink the model.")
    steps = min(steps, INT32_MAX)
    shares = _INTERVALS | getattr(getattr(request.task, "sizing", None), "INTERVALS", {})
    rounded = {name: int(float(f"{share * steps:.2g}")) for name, share in shares.items()}
    found = {STEPS: steps} | {name: max(interval, 1) for name, interval in rounded.items()}
    found[_KEEP_EVERY] = 0  # With that, it is fitted to the steps and the saves.
    return {name: value for name, value in found.items() if name in names}


def noted(request: Request, names: set[str]) -> dict[str, Any]:
    """Returns the keys that say what was chosen. One that the user has set since is theirs."""
    values = request.values
    earlier = set(values["training.chosen"]) - (request.explicit - {STEPS})
    return {"training.chosen": sorted(earlier | names), CHOSEN_FOR: values[_BUDGET]}


def explain(text: str, choices: Mapping[str, Any]) -> None:
    told = {name: x for name, x in choices.items() if x != "" and name != _KEEP_EVERY}
    shown = ", ".join(f"{name}={value}" for name, value in told.items())
    log.info(f"For training.budget={text}: {shown}")
