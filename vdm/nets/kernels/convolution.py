"""A 3×3 convolution with zero padding. On a CPU it is F(4×4, 3×3) of Lavin and Gray (2016).

A 6×6 tile d and a kernel g give 4×4 outputs as Aᵀ[(G·g·Gᵀ) ⊙ (Bᵀ·d·B)]A, with 36 multiplications
in place of 144. Along each axis, A and G evaluate a polynomial at six points, and B interpolates.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vdm.nets.kernels.choice import backend
from vdm.nets.kernels.derivatives import with_backward

_BLOCK, _TILE = 4, 6
# With ∞. These round less than the usual ±2 (Barabasz et al. 2020).
_POINTS = (0, 1, -1, 2, -0.5)
# With fewer channels or pixels than this, the transforms cost more than they save.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 32, 256


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_A = _evaluation(_BLOCK)
_BT = np.linalg.inv(_evaluation(_TILE)).T.round(12)
_GG = np.kron(_evaluation(3), _evaluation(3)).astype(np.float32)


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves x of [n, …, in] with a kernel of [3, …, in, out], over one to three axes."""
    if x.ndim != 4:
        return _of_a_series_or_a_volume(x, kernel)
    _, height, width, _ = x.shape
    if _suits_winograd(x, min(kernel.shape[2:])):
        whole_blocks = jnp.pad(x, ((0, 0), (0, -height % _BLOCK), (0, -width % _BLOCK), (0, 0)))
        return _winograd(whole_blocks, kernel)[:, :height, :width]
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _of_a_series_or_a_volume(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """On a CPU, XLA's own is slow. So the first axis's neighbours become channels, which leaves a
    product, or a convolution of images."""
    if backend() != "cpu":
        axes = "DHW"[: x.ndim - 2]
        layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
        return jax.lax.conv_general_dilated(x, kernel, (1,) * len(axes), "SAME", None, None, layout)
    length, padded = x.shape[1], jnp.pad(x, [(0, 0), (1, 1), *[(0, 0)] * (x.ndim - 2)])
    around = jnp.concatenate([padded[:, i : i + length] for i in range(3)], axis=-1)
    merged = jnp.concatenate(jnp.unstack(kernel), axis=-2)
    if x.ndim == 3:
        return around @ merged
    return convolve(around.reshape(-1, *around.shape[2:]), merged).reshape(*x.shape[:-1], -1)


def is_fast_in_loops(x: jax.Array) -> bool:
    """Whether a convolution of x keeps its speed inside a loop.

    On a CPU, the backward pass of XLA's own convolution is 30 times slower inside a loop.
    """
    return backend() in ("gpu", "tpu") or (x.ndim == 4 and _suits_winograd(x, x.shape[-1]))


def _suits_winograd(x: jax.Array, channels: int) -> bool:
    is_large = channels >= _FEWEST_CHANNELS and x.shape[1] * x.shape[2] >= _FEWEST_PIXELS
    return backend() == "cpu" and x.dtype == jnp.float32 and is_large


def _in_tiles(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _from_tiles(_tiles(x), kernel, x.shape)


def _forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Any]:
    return _in_tiles(x, kernel), (x, kernel)


def _backward(inputs: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """x's gradient convolves the cotangent with the turned kernel. The kernel's is the adjoint of
    that same convolution, applied to x, and so both use the cotangent's tiles."""
    x, kernel = inputs
    tiles = _tiles(cotangent)
    turned = jnp.tensordot(_GG.T, jnp.einsum("pto,pti->poi", tiles, _blocks(x)), axes=1)
    return _from_tiles(tiles, _turned(kernel), x.shape), _turned(turned.reshape(kernel.mT.shape))


_winograd = with_backward(_in_tiles, _forward, _backward)


def _turned(kernel: jax.Array) -> jax.Array:
    return kernel[::-1, ::-1].mT


@jax.jit
def _tiles(x: jax.Array) -> jax.Array:
    """Returns Bᵀ·d·B of every tile: [36, tiles, channels]."""
    _, height, width, channels = x.shape
    x = jax.lax.optimization_barrier(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))))
    x = _mixed(_BT, [_every_block(x, j, width, axis=2) for j in range(_TILE)], axis=0)
    x = _mixed(_BT, [_every_block(x, i, height, axis=2) for i in range(_TILE)], axis=0)
    return x.reshape(_TILE**2, -1, channels)


@jax.jit
def _blocks(x: jax.Array) -> jax.Array:
    """Returns A·b·Aᵀ of every 4×4 block: [36, tiles, channels]."""
    _, height, width, channels = x.shape
    x = _mixed(_A, [_every_block(x, j, width, axis=2) for j in range(_BLOCK)], axis=0)
    x = _mixed(_A, [_every_block(x, i, height, axis=2) for i in range(_BLOCK)], axis=0)
    return x.reshape(_TILE**2, -1, channels)


@jax.jit(static_argnums=2)
def _from_tiles(tiles: jax.Array, kernel: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    count, height, width, _ = shape
    products = tiles @ (_GG @ kernel.reshape(9, -1)).reshape(_TILE**2, *kernel.shape[2:])
    y = products.reshape(_TILE, _TILE, count, height // _BLOCK, width // _BLOCK, -1)
    y = _mixed(_A.T, list(y), axis=3)
    y = _mixed(_A.T, list(y), axis=4)
    return y.reshape(count, height, width, -1)


def _every_block(x: jax.Array, first: int, length: int, axis: int) -> jax.Array:
    return jax.lax.slice_in_dim(x, first, first + length - _BLOCK + 1, _BLOCK, axis)


def _mixed(matrix: np.ndarray, parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """Returns `matrix` times the parts.

    Without the barrier XLA would compute it anew for each reader.
    """
    rows = [
        sum(float(entry) * part for entry, part in zip(row, parts, strict=True) if entry)
        for row in matrix
    ]
    return jax.lax.optimization_barrier(jnp.stack(rows, axis))
