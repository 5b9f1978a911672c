"""A gated block that commutes with turning the image by 180°, and with negating it.

Neither change alters the statistics of a picture's detail much, so a good denoiser nearly commutes
with both. Here each channel is even or odd under each of them. A linear layer that commutes with
them mixes only channels of one parity (Schur's lemma), and so takes a quarter of the FLOPs and of
the weights. A product of two channels has the sum of their parities.

Activations are [n, 2, 2, channels, pixels]. Axis 1 is the parity under the turn, and axis 2 that
under negation, with 0 for even.
"""

import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from vdm.nets import kernels
from vdm.nets.blended import Setting, first_kernel_alone, shifted

PARITIES = 4
_ZEROS = nn.initializers.zeros
_NEIGHBOUR_WEIGHT = 0.7  # It keeps the size of a sum of two.


class EquivariantBlock(nn.Module):
    """Three taps along one axis, a product of two halves, and three taps along the other.

    The context takes the place of a bias, and is free to break the symmetry.
    """

    columns: int
    reads_along_rows: bool
    dropout: float

    @nn.compact
    def __call__(
        self, x: jax.Array, context: jax.Array, setting: Setting, keys: jax.Array | None
    ) -> jax.Array:
        width = x.shape[3]
        h = _spread(
            optimization_barrier(normalised(x)),
            columns=self.columns,
            along_rows=self.reads_along_rows,
        )
        h = _Layer(2 * width, name="read")(jnp.concatenate([h, context], axis=3), setting)
        h = _gated(h)
        if keys is not None and self.dropout:
            h = kernels.drop(h, keys, self.dropout)
        h = _Layer(3 * width, is_last=True, name="write")(h, setting)
        return optimization_barrier(
            x + _collect(h, columns=self.columns, along_rows=not self.reads_along_rows)
        )


class _Layer(nn.Module):
    """A `BlendedLayer` for each parity. A block's last one starts at zero, and has no gains."""

    features: int
    is_last: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, setting: Setting) -> jax.Array:
        (code, blend), (count, *_, inputs, pixels) = setting, x.shape
        shape = (blend.shape[1], self.features, inputs)
        init = _ZEROS if self.is_last else first_kernel_alone
        # Each is a parameter of its own, so that SOAP finds a basis for each.
        choices = [self.param(f"kernels_{i}", init, shape) for i in range(PARITIES)]
        kernel = jnp.tensordot(blend, jnp.stack(choices, axis=1), axes=1)
        if not self.is_last:
            gains = code @ self.param("gains", _ZEROS, (code.shape[1], PARITIES * inputs))
            kernel *= 1 + gains.reshape(count, PARITIES, 1, inputs)
        kernel = kernel.reshape(-1, self.features, inputs).astype(x.dtype)
        return _mixed(kernel, x.reshape(-1, inputs, pixels)).reshape(count, 2, 2, -1, pixels)


def _mixed_backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A CPU copies a product's right side, so that is the smaller one."""
    kernel, x = saved
    if x.shape[1] > cotangent.shape[1]:
        of_kernel = optimization_barrier(jnp.einsum("nip,nop->nio", x, cotangent)).mT
    else:
        of_kernel = jnp.einsum("nop,nip->noi", cotangent, x)
    return of_kernel, optimization_barrier(kernel.mT) @ cotangent


def _with_neighbours(x: jax.Array, columns: int, along_rows: bool) -> jax.Array:
    """Returns each pixel, its neighbours' sum, and their difference, which a turn negates."""
    before, after, other_before, other_after = (
        _NEIGHBOUR_WEIGHT * shifted(y, by, columns, along_rows)
        for y in (x, jnp.flip(x, 1))
        for by in (-1, 1)
    )
    return jnp.concatenate([x, before + after, other_before - other_after], axis=3)


def _from_neighbours(x: jax.Array, columns: int, along_rows: bool) -> jax.Array:
    """Applies the transpose of `_with_neighbours`."""
    own, both, difference = jnp.split(x, 3, axis=3)
    before, after = (
        shifted(both + by * jnp.flip(difference, 1), by, columns, along_rows) for by in (1, -1)
    )
    return own + _NEIGHBOUR_WEIGHT * (before + after)


def _gate(x: jax.Array) -> jax.Array:
    return _product(*jnp.split(x, 2, axis=3))


def _gated_backward(x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    value, gate = jnp.split(x, 2, axis=3)
    return (jnp.concatenate([_product(cotangent, gate), _product(cotangent, value)], axis=3),)


def _product(first: jax.Array, second: jax.Array) -> jax.Array:
    """Each parity gets the four products whose factors' parities add up to it."""
    terms = [
        first[:, i : i + 1, j : j + 1] * jnp.flip(second, [1] * i + [2] * j)
        for i, j in itertools.product((0, 1), repeat=2)
    ]
    return sum(terms[1:], terms[0]) / 2


def _normalised_forward(x: jax.Array) -> tuple[jax.Array, Any]:
    """Scales each pixel's channels to a mean square of 1."""
    scale = optimization_barrier(jax.lax.rsqrt(_mean_product(x, x) + 1e-4))
    return (x * scale).astype(x.dtype), (x, scale)


def _normalised_backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array]:
    x, scale, cotangent = optimization_barrier((*saved, cotangent))
    along = optimization_barrier(scale**3 * _mean_product(x, cotangent))
    return ((cotangent * scale - x * along).astype(x.dtype),)


def _mean_product(first: jax.Array, second: jax.Array) -> jax.Array:
    return (kernels.widened(first) * second).mean(axis=(1, 2, 3), keepdims=True)


# Left to autodiff, each would take more passes over memory.
_spread = kernels.with_transpose(_with_neighbours, _from_neighbours)
_collect = kernels.with_transpose(_from_neighbours, _with_neighbours)
_mixed = kernels.with_backward(jnp.matmul, lambda *both: (jnp.matmul(*both), both), _mixed_backward)
_gated = kernels.with_backward(_gate, lambda x: (_gate(x), x), _gated_backward)
normalised = kernels.with_backward(
    lambda x: _normalised_forward(x)[0], _normalised_forward, _normalised_backward
)
