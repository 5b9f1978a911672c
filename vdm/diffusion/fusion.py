"""Keeps XLA from fusing a value into its readers, whose loops a CPU would then not vectorise."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

import jax

_Tree = TypeVar("_Tree")
_has_barriers = contextvars.ContextVar("has_barriers", default=True)


def barrier(tree: _Tree) -> _Tree:
    return jax.lax.optimization_barrier(tree) if _has_barriers.get() else tree


@contextlib.contextmanager
def barriers(are_on: bool) -> Iterator[None]:
    """Turns the optimisation barriers on or off within the block.

    They change the rounding, so a compressed file of format 1 decodes only without them.
    """
    token = _has_barriers.set(are_on)
    try:
        yield
    finally:
        _has_barriers.reset(token)
