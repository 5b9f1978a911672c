"""Dynamic loss scaling for mixed precision in float16 (Micikevicius et al. 2018).

log₂ of the scale starts at 20, gains 0.001 with each good step and loses 1 with each overflow. In
other precisions the state is empty, and the scale is 1.
"""

from typing import Any

import jax
import jax.numpy as jnp

_START, _GAIN, _LOSS = 20.0, 0.001, 1.0


def init(precision: str) -> Any:
    return {"log2": jnp.float32(_START)} if precision == "float16" else {}


def factor(state: Any, batch_size: int) -> jax.Array:
    """Returns what the batch's summed loss is multiplied by: the scale is that of the mean."""
    return jnp.exp2(state["log2"]) / batch_size if state else jnp.ones(())


def update(state: Any, is_accepted: jax.Array, has_overflowed: jax.Array) -> Any:
    return jax.tree.map(lambda log2: log2 + _GAIN * is_accepted - _LOSS * has_overflowed, state)
