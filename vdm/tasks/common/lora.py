"""LoRA (Hu et al. 2021): a frozen matrix W becomes W + down·up, and only those two factors train.

A kernel of [*window, in, out] counts as a matrix of [window·in, out]. The factors are merged into
the weights before the network is called, so any network takes them, and a merged export computes
the very same. The paper's α is always the rank: with Adam, another α is just another learning rate.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from vdm.errors import UserError
from vdm.tasks.task import Tree, matching

Factors = dict[tuple[str, ...], dict[str, jax.Array]]  # `down` and `up`, by their weight's path


def new(key: jax.Array, base: Tree, rank: int, patterns: Sequence[str]) -> Tree:
    """Returns factors that change nothing yet, in a tree like the base's."""
    shapes = {
        path: (math.prod(x.shape[:-1]), x.shape[-1])
        for path, x in flatten_dict(base).items()
        if x.size > 1 and x.shape[-1] not in (1, x.size)  # A vector has no lower rank.
    }
    if not shapes:
        raise UserError("model.lora_rank is set, but this model has no matrix to adapt.")
    chosen = matching(shapes, patterns or ["*"], "model.lora_layers", "matrix or kernel")
    # One draw compiles far sooner than one for each of a hundred layers.
    *ends, total = itertools.accumulate(shapes[path][0] for path in chosen)
    normals, factors = jax.random.normal(key, (total, rank)), {}
    for path, rows in zip(chosen, jnp.split(normals, ends), strict=True):
        factors[path] = {"down": rows / len(rows) ** 0.5, "up": jnp.zeros((rank, shapes[path][1]))}
    return unflatten_dict(factors)


def is_one(adapter: Tree) -> bool:
    """StyleDrop's adapter has its arrays at the top."""
    return "down" not in adapter or isinstance(adapter["down"], dict)


def factors_of(adapter: Tree) -> Factors:
    def is_a_pair(_: tuple[str, ...], tree: Tree) -> bool:
        return not any(isinstance(x, dict) for x in tree.values())

    return flatten_dict(adapter, is_leaf=is_a_pair)


def merged(base: Tree, adapters: Sequence[Tree], scales: Sequence[float] = (1,)) -> Tree:
    """Returns the base's parameters with each adapter's update added, times its scale."""
    params = flatten_dict(base)
    for adapter, scale in zip(adapters, scales, strict=True):
        for path, pair in factors_of(adapter).items():
            update = jnp.matmul(pair["down"], scale * pair["up"], precision="highest")
            params[path] = params[path] + update.reshape(params[path].shape)
    return unflatten_dict(params)
