"""A network of equivariant blocks, with a code for each row and each column of the image.

A picture that was resized keeps a trace of its source: the JPEG blocks of a thumbnail become
stripes in the colour, whose period differs from picture to picture. No pixel's neighbourhood shows
that period, but statistics along whole rows and columns do, and they cost almost nothing. From them
this network makes a short filter for each line, and a context that every block reads.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from vdm.diffusion import noise
from vdm.nets.blended import BlendedLayer, Setting
from vdm.nets.equivariant import PARITIES, EquivariantBlock, normalised
from vdm.nets.gated import GatedNet

_ZEROS = nn.initializers.zeros
_LAGS, _TAPS, _BLOCKS_PER_POOLING = 3, 5, 4

Lines = list[jax.Array]  # [n, rows, features] and [n, columns, features]


class AxialNet(GatedNet):
    """Its first `channels` inputs are the whitened image, and its first `channels` outputs are a
    change to that image. It takes only the size of image that it was made for.

    Attributes:
      line_size: The width of each row's and each column's code.
      line_hidden: The hidden units of the layers that relate those codes.
    """

    channels: int = 3
    line_size: int = 12
    line_hidden: int = 96

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,
        gamma: jax.Array,
        conditioning: jax.Array,
        dropout_keys: jax.Array | None = None,
    ) -> jax.Array:
        """`inputs` are [n, height, width, channels], and the conditioning is [n, …]."""
        count, rows, columns, _ = inputs.shape
        planes, setting = jnp.moveaxis(inputs, -1, 1), self._setting(gamma, conditioning)
        whitened = planes[:, : self.channels]
        lines = self._related("lines", _correlations(whitened), None, setting)
        down, across = self._filter("down", lines[0]), self._filter("across", lines[1])
        filtered = _filtered(whitened, down, across)

        h = jnp.concatenate([planes, filtered], axis=1).reshape(count, -1, rows * columns)
        # The inputs and outputs turn with the image, and most are odd under negation.
        each, h = self.width // PARITIES, h.astype(self.dtype)
        even = BlendedLayer(each, starts_at_zero=True, name="first_even")(h, setting)
        h = jnp.stack([even, BlendedLayer(each, name="first_odd")(h, setting)], axis=1)
        h = optimization_barrier(jnp.stack([h, jnp.zeros_like(h)], axis=1))
        context = self._context("context", lines, setting)
        block = nn.remat(EquivariantBlock) if self.remat else EquivariantBlock
        for i in range(self.depth):
            if (i + 1) % _BLOCKS_PER_POOLING == 0:
                image = normalised(h).reshape(count, -1, rows, columns).astype(inputs.dtype)
                means = [2 * optimization_barrier(image).mean(axis).mT for axis in (3, 2)]
                lines = self._related(f"lines_{i}", means, lines, setting)
                context = self._context(f"context_{i}", lines, setting)
            keys = None if dropout_keys is None else noise.fold_in(dropout_keys, i)
            layer = block(columns, i % 2 == 0, self.dropout, name=f"block_{i}")
            h = layer(h, context, setting, keys)

        last = BlendedLayer(self.channels + self.outputs, starts_at_zero=True, name="last")
        h = last(normalised(h)[:, 0].reshape(count, 2 * each, -1), setting)
        h = h.reshape(count, -1, rows, columns).astype(inputs.dtype)
        log_gain, shift, rest = optimization_barrier(
            jnp.split(h, [self.channels, 2 * self.channels], axis=1)
        )
        # A Gaussian's score is Wᵀ·W·y, where W whitens. The gain adapts it to the local contrast.
        score = _filtered(filtered * jnp.exp(log_gain / 2) + shift, down.mT, across.mT)
        return jnp.moveaxis(jnp.concatenate([score - whitened, rest], axis=1), 1, -1)

    def _related(self, name: str, seen: Lines, before: Lines | None, setting: Setting) -> Lines:
        """Returns the lines' codes, after what has been `seen` along them."""
        embed = nn.Dense(self.line_size, name=f"{name}_embed")
        lines = []
        for axis, statistics in enumerate(seen):
            if before:
                start = before[axis]
            else:
                start = self.param(f"places_{axis}", _ZEROS, (statistics.shape[1], self.line_size))
            lines.append(start + embed(statistics))
        for layer in range(1 if before else 2):
            # Rows and columns that are equally many share their weights, and learn twice as fast.
            if lines[0].shape == lines[1].shape:
                mixer = _Mixer(self.line_hidden, name=f"{name}_mixer_{layer}")
                lines = list(mixer(jnp.stack(lines), setting.code))
            else:
                lines = [
                    _Mixer(self.line_hidden, name=f"{name}_mixer_{layer}_{axis}")(x, setting.code)
                    for axis, x in enumerate(lines)
                ]
        return lines

    def _context(self, name: str, lines: Lines, setting: Setting) -> jax.Array:
        """Returns the sum of each pixel's row, column and image, which starts mostly as even."""
        each = max(self.width // PARITIES // 2, 1)
        size, is_even = PARITIES * each, np.arange(PARITIES * each) < each

        def init(key: jax.Array, shape: Any, dtype: Any) -> jax.Array:
            return jax.random.normal(key, shape, dtype) * np.where(is_even, 0.15, 0.02).astype(
                dtype
            )

        row, column = (
            nn.Dense(size, False, kernel_init=init, name=f"{name}_{axis}")(line).mT
            for axis, line in enumerate(lines)
        )
        row = row.at[:, :each].add(nn.Dense(each, name=name)(setting.code)[..., None])
        row, column = optimization_barrier((row.astype(self.dtype), column.astype(self.dtype)))
        context = optimization_barrier(row[..., None] + column[:, :, None])
        return context.reshape(len(row), 2, 2, each, -1)

    def _filter(self, name: str, line: jax.Array) -> jax.Array:
        """Returns a banded matrix for each channel, [n, channels, lines, lines]."""
        count, length, _ = line.shape
        taps = 0.3 * nn.Dense(_TAPS * self.channels, kernel_init=_ZEROS, name=name)(line)
        taps = optimization_barrier(taps.reshape(count, length, _TAPS, -1).transpose(2, 0, 3, 1))
        diagonals = (np.eye(length, k=k - _TAPS // 2, dtype=line.dtype) for k in range(_TAPS))
        terms = [tap[..., None] * diagonal for tap, diagonal in zip(taps, diagonals, strict=True)]
        return optimization_barrier(sum(terms[1:], terms[0]))


class _Mixer(nn.Module):
    """A residual MLP over all the lines of one axis, which finds patterns such as a period."""

    hidden: int

    @nn.compact
    def __call__(self, lines: jax.Array, code: jax.Array) -> jax.Array:
        # With an axis for the lines and one for their features, SOAP's rotations stay small.
        shape, normal = (*lines.shape[-2:], self.hidden), nn.initializers.normal
        read = self.param("read", normal((shape[0] * shape[1]) ** -0.5), shape)
        write = self.param("write", normal(0.3 * self.hidden**-0.5), shape)
        bias = code @ self.param("shifts", _ZEROS, (code.shape[1], self.hidden))
        hidden = nn.swish(jnp.tensordot(lines, read) + bias)
        return lines + jnp.tensordot(hidden, write, (-1, -1))


def _correlations(planes: jax.Array) -> Lines:
    """Returns each line's mean products with itself and with the next lines.

    The planes are first divided by their local contrast, or a few edges would decide the means.
    """
    down, across = (
        (2 * np.eye(n) + np.eye(n, k=1) + np.eye(n, k=-1)).astype(planes.dtype) / 4
        for n in planes.shape[2:]
    )
    levelled = planes * jax.lax.rsqrt(down @ planes**2 @ across + 0.05)
    found = []
    for x in (levelled, levelled.mT):
        products = x @ x.mT / x.shape[-1] - 0.7 * np.eye(x.shape[-2], dtype=x.dtype)
        lags = (np.eye(x.shape[-2], k=-lag, dtype=x.dtype) for lag in range(_LAGS))
        found.append(4 * jnp.concatenate([(products * lag).sum(-1) for lag in lags], axis=1).mT)
    return found


def _filtered(planes: jax.Array, down: jax.Array, across: jax.Array) -> jax.Array:
    """Returns (1 + down)·planes·(1 + across)ᵀ."""
    planes += down @ planes
    return planes + planes @ across.mT
