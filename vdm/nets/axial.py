"""A network of equivariant blocks, with a code for each row and each column of the image.

A picture that was resized keeps a trace of its source: the JPEG blocks of a thumbnail become
stripes in the colour, whose period differs from picture to picture. No pixel's neighbourhood shows
that period, but statistics along whole rows and columns do, and they cost almost nothing. From them
this network makes a short filter for each line, and a context that every block reads.
"""

import itertools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from vdm.diffusion import noise
from vdm.nets import kernels
from vdm.nets.gated import BlendedLayer, GatedNet, Setting, first_kernel_alone, shifted

_ZEROS = nn.initializers.zeros
PARITIES = 4
_NEIGHBOUR_WEIGHT = 0.7  # It keeps the size of a sum of two.
_LAGS, _TAPS, _BLOCKS_PER_POOLING = 3, 5, 4

Lines = list[jax.Array]  # [n, rows, features] and [n, columns, features]


class AxialNet(GatedNet):
    """Its first `channels` inputs are the whitened image, and its first `channels` outputs are a
    change to that image. It takes only the size of image that it was made for.

    Attributes:
      line_size: The width of each row's and each column's code.
      line_hidden: The hidden units of the layers that relate those codes.
      line_codes: Without them, a line's code says only where it lies. That is enough where every
        picture has the same period.
      expansion: A block's product is this many times as wide as the network.
      guesses: How many times it gives outputs, at even depths. What `revise` makes of an early
        guess is an input of the blocks after it.
    """

    channels: int = 3
    line_size: int = 12
    line_hidden: int = 96
    line_codes: bool = True
    expansion: int = 1
    guesses: int = 1

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,
        gamma: jax.Array,
        conditioning: jax.Array,
        dropout_keys: jax.Array | None = None,
        revise: Callable[[jax.Array], jax.Array] | None = None,
    ) -> jax.Array:
        """`inputs` are [n, height, width, channels], and the conditioning is [n, …]."""
        count, rows, columns, _ = inputs.shape
        planes, setting = jnp.moveaxis(inputs, -1, 1), self._setting(gamma, conditioning)
        whitened = planes[:, : self.channels]
        lines, filters, filtered = self._places(count, rows, columns), [], whitened
        if self.line_codes:
            lines = self._related("lines", _correlations(whitened), lines, setting, layers=2)
            filters = [self._filter("down", lines[0]), self._filter("across", lines[1])]
            filtered = _filtered(whitened, *filters)
            planes = jnp.concatenate([planes, filtered], axis=1)

        h = optimization_barrier(self._embedded("first", planes, setting))
        context = self._context("context", lines, setting)
        block = nn.remat(EquivariantBlock) if self.remat else EquivariantBlock
        for i in range(self.depth):
            if (
                revise
                and i
                and i * self.guesses // self.depth > (i - 1) * self.guesses // self.depth
            ):
                guess = self._read(f"guess_{i}", h, self.outputs - self.channels, setting)
                revised = revise(guess.reshape(count, -1, rows, columns).astype(inputs.dtype))
                h = optimization_barrier(h + self._embedded(f"revised_{i}", revised, setting, True))
            if self.line_codes and (i + 1) % _BLOCKS_PER_POOLING == 0:
                image = normalised(h).reshape(count, -1, rows, columns).astype(inputs.dtype)
                means = [2 * optimization_barrier(image).mean(axis).mT for axis in (3, 2)]
                lines = self._related(f"lines_{i}", means, lines, setting)
                context = self._context(f"context_{i}", lines, setting)
            keys = None if dropout_keys is None else noise.fold_in(dropout_keys, i)
            layer = block(columns, i % 2 == 0, self.expansion, self.dropout, name=f"block_{i}")
            h = layer(h, context, setting, keys)

        h = self._read("last", h, self.channels + self.outputs, setting)
        h = h.reshape(count, -1, rows, columns).astype(inputs.dtype)
        log_gain, shift, rest = optimization_barrier(
            jnp.split(h, [self.channels, 2 * self.channels], axis=1)
        )
        # A Gaussian's score is Wᵀ·W·y, where W whitens. The gain adapts it to the local contrast.
        score = filtered * jnp.exp(log_gain / 2) + shift
        score = _filtered(score, *(matrix.mT for matrix in filters)) if filters else score
        return jnp.moveaxis(jnp.concatenate([score - whitened, rest], axis=1), 1, -1)

    def _embedded(
        self, name: str, planes: jax.Array, setting: Setting, starts_at_zero: bool = False
    ) -> jax.Array:
        """The inputs and outputs turn with the image, and most are odd under negation."""
        each, x = self.width // PARITIES, planes.reshape(*planes.shape[:2], -1).astype(self.dtype)
        even = BlendedLayer(each, starts_at_zero=True, name=f"{name}_even")(x, setting)
        odd = BlendedLayer(each, starts_at_zero=starts_at_zero, name=f"{name}_odd")(x, setting)
        h = jnp.stack([even, odd], axis=1)
        return jnp.stack([h, jnp.zeros_like(h)], axis=1)

    def _read(self, name: str, h: jax.Array, features: int, setting: Setting) -> jax.Array:
        turning = normalised(h)[:, 0].reshape(len(h), self.width // 2, -1)
        return BlendedLayer(features, starts_at_zero=True, name=name)(turning, setting)

    def _places(self, count: int, *lengths: int) -> Lines:
        """Returns the codes that lines have by their place alone."""
        codes = (
            self.param(f"places_{axis}", _ZEROS, (length, self.line_size))
            for axis, length in enumerate(lengths)
        )
        return [jnp.broadcast_to(code, (count, *code.shape)) for code in codes]

    def _related(
        self, name: str, seen: Lines, before: Lines, setting: Setting, layers: int = 1
    ) -> Lines:
        """Returns the lines' codes, after what has been `seen` along them."""
        embed = nn.Dense(self.line_size, name=f"{name}_embed")
        lines = [code + embed(statistics) for code, statistics in zip(before, seen, strict=True)]
        for layer in range(layers):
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


# The block commutes with turning the image by 180°, and with negating it.
#
# Neither change alters the statistics of a picture's detail much, so a good denoiser nearly
# commutes with both. Here each channel is even or odd under each of them. A linear layer that
# commutes with them mixes only channels of one parity (Schur's lemma), and so takes a quarter of
# the FLOPs and of the weights. A product of two channels has the sum of their parities.
#
# Activations are [n, 2, 2, channels, pixels]. Axis 1 is the parity under the turn, and axis 2 that
# under negation, with 0 for even.


class EquivariantBlock(nn.Module):
    """Three taps along one axis, a product of two halves, and three taps along the other.

    The context takes the place of a bias, and is free to break the symmetry.
    """

    columns: int
    reads_along_rows: bool
    expansion: int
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
        h = jnp.concatenate([h, context], axis=3)
        h = _gated(_Layer(2 * self.expansion * width, name="read")(h, setting))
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
