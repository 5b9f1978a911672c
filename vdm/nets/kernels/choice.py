"""Which form of a layer is traced: the plain one, or the backend's own."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import jax.numpy as jnp

_forced: contextvars.ContextVar[str | None] = contextvars.ContextVar("backend", default=None)


def backend() -> str:
    """Returns `cpu`, `gpu`, `tpu`, or `plain`."""
    return _forced.get() or jax.default_backend()


def widened(x: jax.Array) -> jax.Array:
    """Returns x in float32, or in float64 if it is that already, as when compressing."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@contextlib.contextmanager
def traced_for(name: str) -> Iterator[None]:
    """Chooses the kernels of the backend `name` within the block.

    `jit` doesn't know of this choice, so trace a function that it hasn't seen.
    """
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)
