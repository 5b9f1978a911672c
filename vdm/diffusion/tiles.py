"""A network on a canvas larger than its training windows: MultiDiffusion (Bar-Tal et al. 2023)."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def in_tiles(
    function: Callable[..., jax.Array],
    arrays: tuple[jax.Array, ...],
    window: tuple[int, ...],
    step: tuple[int, ...],
) -> jax.Array:
    """Applies `function` to windows that overlap by half, and blends its outputs.

    `arrays` are [n, …, channels], and the output has the shape of the first. Windows start at
    multiples of `step`, and each counts least at its edges, where it knows least.
    """
    like = arrays[0]
    canvas = like.shape[1:-1]
    window = tuple(map(min, window, canvas))
    if window == canvas:
        return function(*arrays)
    along = map(_starts, canvas, window, step)
    starts = np.array([(0, *start, 0) for start in itertools.product(*along)], np.int32)
    tapers = (np.sin(np.pi * (np.arange(length) + 0.5) / length) ** 2 for length in window)
    weight = functools.reduce(np.multiply.outer, tapers)[None, ..., None].astype(like.dtype)

    def part(x: jax.Array, start: Any) -> jax.Array:
        return jax.lax.dynamic_slice(x, tuple(start), (len(x), *window, x.shape[-1]))

    def add(totals: Any, start: Any) -> tuple[Any, None]:
        def added(total: jax.Array, more: Any) -> jax.Array:
            return jax.lax.dynamic_update_slice(total, part(total, start) + more, tuple(start))

        output = function(*(part(x, start) for x in arrays))
        return (added(totals[0], weight * output), added(totals[1], weight)), None

    zeros = (jnp.zeros_like(like), jnp.zeros((1, *canvas, 1), like.dtype))
    (total, weights), _ = jax.lax.scan(add, zeros, starts)
    return total / weights


def _starts(canvas: int, window: int, step: int) -> list[int]:
    return [*range(0, canvas - window, max(step, window // 2 // step * step)), canvas - window]
