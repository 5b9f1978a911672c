"""Adapters (Houlsby et al. 2019) for styles (Sohn et al. 2023), in any of our transformers.

A model with an adapter has only that in `params`, and its base's weights in `frozen`. So the base
gets no gradients, no optimiser state and no averages.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from vdm.config.keys import Key, Setting
from vdm.errors import UserError
from vdm.tasks.task import Label, Tree, Variables

KEYS = {
    "model.adapter_rank": Key(
        0, "Above 0, only [an adapter](styles.md) of this rank trains.", at_least=0
    ),
    "model.adapter_shared": Key(
        False, "All blocks share the adapter's matrices, and each adds a vector of its own to them."
    ),
    "training.init_adapter": Key("", "A saved adapter to continue.", is_path=True),
    "sample.adapter": Setting((), "Adapters to sample with: their files, or runs.", items=str),
    "sample.adapter_weights": Setting((), "Their shares of a mixture. By default equal.", above=0),
    "sample.style_guidance": Setting(
        1.0, "Adds that times (with the adapter − without) to the base's guidance.", at_least=0
    ),
}
OWN, BASE, LOADED = "adapter", "base", "adapters"


def check(config: ConfigDict, is_supported: bool) -> None:
    rank, sample = config.model.adapter_rank, config.sample
    if (rank or sample.adapter) and not is_supported:
        raise UserError("Adapters are for model.network=dit or uvit, and for the masked task.")
    if config.model.adapter_shared and not rank:
        raise UserError("model.adapter_shared is set, but model.adapter_rank is 0.")
    if config.training.init_adapter and not rank:
        raise UserError("training.init_adapter is set, so set model.adapter_rank to its rank.")
    if len(sample.adapter_weights) not in (0, len(sample.adapter)):
        raise UserError("sample.adapter_weights needs one number for each of sample.adapter.")
    if sample.style_guidance != 1 and not (rank or sample.adapter):
        raise UserError("sample.style_guidance needs an adapter. Name one in sample.adapter.")


def is_in(config: Mapping[str, Any] | None) -> bool:
    return bool((config or {}).get("model", {}).get("adapter_rank"))


def require_none_named(config: ConfigDict) -> None:
    if config.sample.get("adapter"):
        raise UserError(
            "sample.adapter is for sampling alone. To evaluate or export an adapter, name its run "
            "as the checkpoint. To train it on, use training.init_adapter."
        )


def added(variables: Variables, key: jax.Array, model: ConfigDict, per_block: int) -> Variables:
    """Returns a new model's variables with the config's adapter, which changes no output yet."""
    if not (rank := model.adapter_rank):
        return variables
    blocks = 1 if model.adapter_shared else model.depth
    down = jax.random.normal(key, (blocks, per_block, model.width, rank)) / model.width**0.5
    own = {"down": down, "up": jnp.zeros_like(down.mT)}
    if model.adapter_shared:
        own["down_offset"] = jnp.zeros((model.depth, per_block, 1, rank))
        own["up_offset"] = jnp.zeros((model.depth, per_block, 1, model.width))
    return variables.replace(params={OWN: own}, frozen={**variables.frozen, BASE: variables.params})


def is_shared(adapter: Tree) -> bool:
    return "up_offset" in adapter


def label(path: tuple[str, ...], usual: Label) -> Label:
    """An adapter's weights are copied into the EMA, and not averaged."""
    return Label(averaged=False) if path[0] == OWN else usual


def base_of(variables: Variables) -> Tree:
    """Returns what `params` is without an adapter."""
    return variables.frozen.get(BASE, variables.params) if own(variables) else variables.params


def own(variables: Variables) -> Tree | None:
    return variables.params.get(OWN)


def styled(
    sample: ConfigDict,
    variables: Variables,
    predict: Callable[[Tree | None], Any],
    guided: Callable[[], Any],
    strength: Any = 1.0,
) -> Any:
    """Returns guided + style·(with the adapters − without), where the adapters' predictions are
    mixed.

    Args:
      predict: The conditional prediction, with an adapter or with None.
      guided: The base's, with the condition's guidance.
      strength: How far the style's scale has risen from 1.
    """
    adapters = variables.frozen.get(LOADED) or list(filter(None, [own(variables)]))
    if not adapters:
        return guided()
    weights = sample.adapter_weights or [1.0] * len(adapters)
    adapted = jax.tree.map(
        lambda *each: sum(w * x for w, x in zip(weights, each, strict=True)) / sum(weights),
        *map(predict, adapters),
    )
    if sample.style_guidance == sample.guidance == 1:
        return adapted
    scale = 1 + strength * (sample.style_guidance - 1)
    return jax.tree.map(lambda g, a, c: g + scale * (a - c), guided(), adapted, predict(None))
