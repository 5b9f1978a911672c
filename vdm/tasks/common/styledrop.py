"""StyleDrop's adapter (Sohn et al. 2023): a small branch after each attention (Houlsby et al.
2019). `adapters.py` puts it round a task."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from ml_collections import ConfigDict

from vdm.config.keys import Key
from vdm.errors import UserError
from vdm.tasks.task import Tree

KEYS = {
    "model.adapter_rank": Key(
        0, "Above 0, only [an adapter](styles.md) of this rank trains.", at_least=0
    ),
    "model.adapter_shared": Key(
        False, "All blocks share the adapter's matrices, and each adds a vector of its own to them."
    ),
}
# Among a layer's parameters, this is the branch that is added to its output.
_BRANCH = "adapter_branch"
# These are the layers within our attention, and within Flax's.
_ATTENTIONS = ({"q", "k", "v", "out"}, {"query", "key", "value", "out"})


def is_shared(adapter: Tree) -> bool:
    return "up_offset" in adapter


def guided(
    sample: ConfigDict,
    base: Tree,
    adapters: Sequence[Tree],
    shares: Sequence[float],
    predict: Callable[[Tree, bool], Any],
    strength: Any = 1.0,
) -> Any:
    """Returns the base's guided prediction + style·(with the adapters − without).

    The adapters' predictions are mixed. `predict` takes parameters, and whether to guide.
    """
    adapted = jax.tree.map(
        lambda *each: sum(share * x for share, x in zip(shares, each, strict=True)),
        *(predict(merged(base, one), False) for one in adapters),
    )
    if sample.style_guidance == sample.guidance == 1:
        return adapted
    scale = 1 + strength * (sample.style_guidance - 1)
    with_guidance, plain = predict(base, True), predict(base, False)
    return jax.tree.map(lambda g, a, c: g + scale * (a - c), with_guidance, adapted, plain)


def new(key: jax.Array, base: Tree, model: ConfigDict) -> Tree:
    """Returns an adapter that changes no output yet.

    `down` is [blocks, attentions, width, rank], and `up` has the last two the other way round. If
    the blocks share them, `down_offset` and `up_offset` hold what each block adds to every row.
    """
    blocks, rank = _attentions(base), model.adapter_rank
    if not blocks:
        raise UserError(f"An adapter follows each attention, and {model.network} has none here.")
    each = max(map(len, blocks))
    width = max(width for block in blocks for width in block.values())
    shape = (1 if model.adapter_shared else len(blocks), each, width, rank)
    down = jax.random.normal(key, shape) / width**0.5
    own = {"down": down, "up": jnp.zeros_like(down.mT)}
    if model.adapter_shared:
        own["down_offset"] = jnp.zeros((len(blocks), each, 1, rank))
        own["up_offset"] = jnp.zeros((len(blocks), each, 1, width))
    return own


def merged(base: Tree, adapter: Tree) -> Tree:
    """Returns the base's parameters, in which each attention also has its branch.

    So a branch goes wherever its layer's parameters go, through `nn.remat` and `vmap`, and never
    reaches another model's layers. A narrower layer of a U-Net takes the first rows and columns.
    """
    params = traverse_util.flatten_dict(base)
    for i, block in enumerate(_attentions(base)):
        if is_shared(adapter):
            down, up = (adapter[x][0] + adapter[f"{x}_offset"][i] for x in ("down", "up"))
        else:
            down, up = adapter["down"][i], adapter["up"][i]
        for j, (path, width) in enumerate(block.items()):
            params[*path, _BRANCH] = {"down": down[j, :width], "up": up[j, :, :width]}
    return traverse_util.unflatten_dict(params)


def _attentions(params: Tree) -> list[dict[tuple[str, ...], int]]:
    """Returns each block's attentions, as paths with their widths. Cross-attention is last."""

    def is_attention(_: tuple[str, ...], layers: Any) -> bool:
        return any(names <= layers.keys() for names in _ATTENTIONS)

    def order(path: tuple[str, ...]) -> tuple[Any, ...]:
        block = re.sub(r"\d+", lambda number: number[0].zfill(9), "/".join(path[:-1]))
        return block, path[-1] == "cross", path[-1]

    blocks: dict[tuple[str, ...], dict[tuple[str, ...], int]] = {}
    found = traverse_util.flatten_dict(params, is_leaf=is_attention)
    for path in sorted((path for path in found if isinstance(found[path], Mapping)), key=order):
        blocks.setdefault(path[:-1], {})[path] = found[path]["out"]["kernel"].shape[-1]
    return list(blocks.values())


def with_branches(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function, within which each layer that has a branch gives h + GELU(h·down)·up."""

    def add_branch(run: Any, arguments: Any, options: Any, context: Any) -> Any:
        h, layer = run(*arguments, **options), context.module
        is_applied = context.method_name == "__call__" and layer.scope is not None
        if not (is_applied and layer.has_variable("params", _BRANCH)):
            return h
        branch = layer.get_variable("params", _BRANCH)
        return h + nn.gelu(h @ branch["down"].astype(h.dtype)) @ branch["up"].astype(h.dtype)

    def call(*arguments: Any, **options: Any) -> Any:
        with nn.intercept_methods(add_branch):
            return function(*arguments, **options)

    return call
