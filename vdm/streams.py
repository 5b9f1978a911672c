"""Separate random streams, so that equal seeds for different uses share no numbers."""

import enum
from typing import Any

import jax


class Stream(enum.IntEnum):
    WEIGHTS = 0
    TRAINING = 1
    EVALUATION = 2
    SAMPLING = 3


def stream_key(seed: Any, stream: Stream) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), int(stream))
