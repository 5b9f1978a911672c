"""Puts an adapter round any task from outside: LoRA, or StyleDrop's.

A model with an adapter has only that in `params`, and its base's weights in `frozen`. So the base
gets no gradients, no optimiser state and no averages. The task itself knows nothing of this: `wrap`
hands it the base's parameters with the adapter merged in.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from vdm.errors import UserError
from vdm.tasks.common import lora, styledrop
from vdm.tasks.task import Batch, Context, Label, Loss, Task, Tree, Variables

RANKS = ("model.adapter_rank", "model.lora_rank")
# These keys of the model describe the adapter, and leave its base as it is.
SHAPE_KEYS = (*RANKS, "model.adapter_shared", "model.lora_layers")
# The trained adapter is `params[OWN]`. `frozen` has its BASE, and those LOADED for sampling.
OWN, BASE, LOADED = "adapter", "base", "adapters"
# A task's methods that are given the variables first, and may call a network.
_SAMPLING = ("sample", "sample_with_steps", "invert", "scores")
_WRAPPED = (
    *(*_SAMPLING, "loss", "evaluated_loss"),
    *("predict_noise", "denoiser", "density", "curves", "figures"),
)


def is_in(config: Mapping[str, Any] | None) -> bool:
    return is_lora(config) or bool((config or {}).get("model", {}).get("adapter_rank"))


def is_lora(config: Mapping[str, Any] | None) -> bool:
    return bool((config or {}).get("model", {}).get("lora_rank"))


def base_of(variables: Variables) -> Tree:
    """Returns what `params` is without an adapter."""
    return variables.frozen.get(BASE, variables.params)


def require_none_named(config: ConfigDict) -> None:
    if config.sample.adapter:
        raise UserError(
            "sample.adapter is for sampling alone. To evaluate or export an adapter, name its run "
            "as the checkpoint. To train it on, use training.init_adapter."
        )


def wrap(task: Task) -> Task:
    """Returns the task with its config's adapters. Without any, that is the task itself."""
    config, model, sample = task.config, task.config.model, task.config.sample
    _check(config)
    trains_one = is_in(config.to_dict())
    if not (trains_one or sample.adapter) or hasattr(task, "without_adapters"):
        return task

    def init(key: jax.Array) -> Variables:
        base = task.init(key)
        if model.lora_rank:
            own = lora.new(key, base.params, model.lora_rank, model.lora_layers)
        else:
            own = styledrop.new(key, base.params, model)
        return Variables({OWN: own}, {**base.frozen, BASE: base.params}, base.stats)

    def prepare(variables: Variables, train: Any) -> Variables:
        fitted = task.prepare(variables.replace(params=base_of(variables)), train)
        return fitted.replace(params=variables.params)

    methods: dict[str, Callable[..., Any]] = {
        name: _adapted(getattr(task, name), task if name in _SAMPLING else None)
        for name in _WRAPPED
        if hasattr(task, name)
    }
    if trains_one:
        # An adapter's weights are copied into the EMA, and not averaged. Its file holds no
        # statistics, and so those of the base, such as a codebook, stay as they are.
        methods |= {"init": init, "prepare": prepare, "label": lambda path: Label(averaged=False)}
        methods["update_stats"] = lambda stats, sums: stats
    if type(task).gradient is not Task.gradient:
        methods["gradient"] = functools.partial(_chained_gradient, task.gradient)
    if after := getattr(task, "after", None):
        methods["after"] = lambda first: wrap(after(first))
    # A task's calls of its own methods stay within it, and so nothing is adapted twice.
    wrapped = copy.copy(task)
    vars(wrapped).update(methods, without_adapters=task)
    if plain := getattr(task, "guided_prediction", None):
        vars(task)["guided_prediction"] = functools.partial(_guided, sample, plain)
    return wrapped


def _check(config: ConfigDict) -> None:
    model, sample, trains_one = config.model, config.sample, is_in(config.to_dict())
    if model.lora_rank and model.get("adapter_rank"):
        raise UserError("Set model.lora_rank or model.adapter_rank, but not both.")
    for name, rank in (("adapter_shared", "adapter_rank"), ("lora_layers", "lora_rank")):
        if model.get(name) and not model[rank]:
            raise UserError(f"model.{name} is set, but model.{rank} is 0.")
    if config.training.init_adapter and not trains_one:
        raise UserError(f"training.init_adapter is set, so give its rank in {' or '.join(RANKS)}.")
    if len(sample.adapter_weights) not in (0, len(sample.adapter)):
        raise UserError("sample.adapter_weights needs one number for each of sample.adapter.")
    if sample.style_guidance != 1 and not (trains_one or sample.adapter):
        raise UserError("sample.style_guidance needs an adapter. Name one in sample.adapter.")


def _adapted(method: Callable[..., Any], sampling: Task | None = None) -> Callable[..., Any]:
    """Returns the method for variables that have an adapter. `sampling` is its task, if the method
    follows the `sample` keys."""

    @functools.wraps(method)
    def call(variables: Variables, *arguments: Any, **options: Any) -> Any:
        given = [_with_ema(x, variables) if isinstance(x, Context) else x for x in arguments]
        seen = _for_sampling(sampling, variables) if sampling else _with_own(variables)
        result = styledrop.with_branches(method)(seen, *given, **options)
        # A denoiser and a density call the network later.
        if hasattr(result, "predict_noise"):
            later = styledrop.with_branches(result.predict_noise)
            return dataclasses.replace(result, predict_noise=later)
        return styledrop.with_branches(result) if callable(result) else result

    return call


def _chained_gradient(
    gradient: Callable[..., tuple[Tree, Loss]],
    variables: Variables,
    batch: Batch,
    context: Context,
    scale: jax.Array,
) -> tuple[Tree, Loss]:
    """Carries a task's own gradient back from the merged parameters to the adapter's."""
    grads, loss = _adapted(gradient)(variables, batch, context, scale)
    _, back = jax.vjp(lambda own: _with_own(variables.replace(params=own)).params, variables.params)
    return back(grads)[0], loss


def _with_own(variables: Variables) -> Variables:
    """Returns the variables as the task knows them, with the trained adapter merged in."""
    if BASE not in variables.frozen or OWN not in variables.params:
        return variables
    base, own = base_of(variables), variables.params[OWN]
    merged = lora.merged(base, [own]) if lora.is_one(own) else styledrop.merged(base, own)
    return variables.replace(params=merged)


def _with_ema(context: Context, variables: Variables) -> Context:
    if context.ema is None:
        return context
    return context.replace(ema=_with_own(variables.replace(params=context.ema)).params)


def _for_sampling(task: Task, variables: Variables) -> Variables:
    """LoRAs are mixed in the weights. StyleDrop's adapters are left to `_guided`."""
    sample, base = task.config.sample, base_of(variables)
    adapters = variables.frozen.get(LOADED) or [variables.params[OWN]]
    if all(map(lora.is_one, adapters)):
        scales = [sample.style_guidance * share for share in _shares(sample, adapters)]
        return variables.replace(params=lora.merged(base, adapters, scales))
    if any(map(lora.is_one, adapters)):
        raise UserError("sample.adapter has both a LoRA and StyleDrop's adapter, which don't mix.")
    if hasattr(task, "generate") and (len(adapters) > 1 or sample.style_guidance != 1):
        raise UserError(
            f"task={task.config.task} samples in its own way, with one of StyleDrop's adapters and "
            "without sample.style_guidance."
        )
    frozen = {**variables.frozen, BASE: base, LOADED: adapters}
    return variables.replace(params=styledrop.merged(base, adapters[0]), frozen=frozen)


def _guided(
    sample: ConfigDict,
    plain: Callable[..., Any],
    variables: Variables,
    predict: Callable[[Variables, bool], Any],
    strength: Any = 1.0,
) -> Any:
    """Takes the place of a task's `guided_prediction`, which is `plain`."""
    adapters = variables.frozen.get(LOADED, [])
    if all(map(lora.is_one, adapters)):
        return plain(variables, predict, strength)
    return styledrop.guided(
        *(sample, base_of(variables), adapters, _shares(sample, adapters)),
        lambda params, is_guided: predict(variables.replace(params=params), is_guided),
        strength,
    )


def _shares(sample: ConfigDict, adapters: list[Tree]) -> list[float]:
    weights = sample.adapter_weights or [1.0] * len(adapters)
    return [weight / sum(weights) for weight in weights]
