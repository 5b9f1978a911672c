"""An exponential moving average of the weights."""

import dataclasses

import jax
import jax.numpy as jnp

from vdm.tasks.task import Tree


@dataclasses.dataclass(frozen=True)
class Ema:
    """average ← average + (1 − d)·(weights − average).

    With `warmup`, d = min(rate, (1 + step)/(10 + step)). Without it, a rate of 0.9999 leaves 90% of
    the initial weights in the average after 1,000 steps.
    """

    rate: float
    warmup: bool

    def update(self, average: Tree, params: Tree, step: jax.Array, averaged: Tree) -> Tree:
        """`step` counts the updates before this one. Where `averaged` is False, it copies."""
        # 1 − d is formed in Python: in float32, 1 − 0.9999 has only three good digits.
        share = jnp.maximum(1 - self.rate, 9 / (10.0 + step) if self.warmup else 0)
        return jax.tree.map(
            lambda old, new, blend: old + share * (new - old) if blend else new,
            average,
            params,
            averaged,
        )
