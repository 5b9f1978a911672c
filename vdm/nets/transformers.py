"""Diffusion transformers over patches: DiT and U-ViT."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from vdm.nets import kernels
from vdm.nets.attention import Attention, Tokens, rotary_angles
from vdm.nets.conditioning import Condition, Conditioning, Embedded, with_grid
from vdm.nets.layers import (
    ZEROS,
    Conv,
    dense,
    dropout,
    from_patches,
    keys_for,
    modulated,
    place_embedding,
    to_patches,
)

_TIME_FEATURES = 128
UNIT = nn.initializers.normal(1.0)


class Block(nn.Module):
    """Attention and an MLP. A `vector` scales and shifts their inputs, and scales their outputs.

    Each branch starts at zero, so a new block is the identity.

    Attributes:
      attends: It has attention among its own tokens.
      taps: The MLP's input is first convolved over so many places, each channel by itself.
      is_gated: The MLP is SwiGLU (Shazeer 2020).
      span: Its tokens fall into runs of this length, which don't see each other. 0 is one run.
      is_causal: No token sees a later one.
    """

    head_width: int
    favor_features: int
    dropout: float
    qk_norm: bool = False
    attends: bool = True
    taps: int = 0
    expansion: int = 4
    is_gated: bool = False
    span: int = 0
    is_causal: bool = False

    @nn.compact
    def __call__(
        self,
        own: Tokens,
        vector: jax.Array | None,
        others: Tokens | None,
        keys: jax.Array | None,
        lead: jax.Array | None = None,
    ) -> jax.Array:
        """`lead` is [runs, taps // 2, width]: what the convolution finds before each run."""
        x, width = own.values, own.values.shape[-1]
        runs = (-1, self.span or x.shape[1], width)
        if self.attends:
            h, gate = modulated("own", x, vector)
            x += gate * self._among(own._replace(values=h.reshape(runs))).reshape(x.shape)
        if others is not None:
            h, _ = modulated("cross", x, None)
            x += Attention(self.head_width, 0, self.qk_norm, name="cross")(h, others, own.angles)
        h, gate = modulated("mlp", x, vector)
        if self.taps > 1:
            h = self._convolved(h.reshape(runs), lead).reshape(x.shape)
        wide = dense("mlp_in", self.expansion * width, h)
        if self.is_gated:
            wide *= nn.swish(dense("mlp_gate", self.expansion * width, h))
        h = dropout(wide if self.is_gated else kernels.gelu(wide), keys, self.dropout)
        return x + gate * dense("mlp_out", width, h, ZEROS)

    @nn.nowrap
    def _among(self, own: Tokens) -> jax.Array:
        length = own.values.shape[1]
        if own.angles is not None:  # Only their differences count, and so all runs have the same.
            own = own._replace(angles=own.angles[:length])
        if self.is_causal:
            own = own._replace(is_real=jnp.tri(length, dtype=bool)[None])
        attention = Attention(self.head_width, self.favor_features, self.qk_norm, name="own")
        return attention(own.values, own, own.angles)

    @nn.nowrap
    def _convolved(self, x: jax.Array, lead: jax.Array | None) -> jax.Array:
        before, length = self.taps - 1 if self.is_causal else self.taps // 2, x.shape[1]
        # As a vector, it isn't rotated by SOAP, since its channels have nothing in common.
        taps = self.param("taps", nn.initializers.normal(0.3), (self.taps * x.shape[-1],))
        taps = jnp.asarray(taps, x.dtype).reshape(self.taps, -1).at[before].add(1)
        edges = (before if lead is None else 0, self.taps - 1 - before)
        padded = jnp.pad(x if lead is None else jnp.hstack([lead, x]), ((0, 0), edges, (0, 0)))
        first, *rest = (tap * padded[:, i : i + length] for i, tap in enumerate(taps))
        return sum(rest, first)


class _Transformer(nn.Module):
    width: int
    depth: int
    patch_size: int
    head_width: int = 0
    favor_features: int = 0
    classes: int = 0
    dropout: float = 0.0
    remat: bool = False
    dtype: Any = jnp.float32
    rotary: bool = False
    qk_norm: bool = False

    @property
    def size_multiple(self) -> int:
        return self.patch_size

    @nn.nowrap
    def _embedded(
        self, z: jax.Array, time: jax.Array, condition: Condition
    ) -> tuple[Tokens, Embedded]:
        patches = to_patches(with_grid(z, condition).astype(self.dtype), self.patch_size)
        return self._placed(dense("patches", self.width, patches), time, condition)

    @nn.nowrap
    def _placed(
        self, grid: jax.Array, time: jax.Array, condition: Condition
    ) -> tuple[Tokens, Embedded]:
        x = grid.reshape(len(grid), -1, grid.shape[-1])
        x += place_embedding(grid.shape[1:-1], self.width).astype(self.dtype)
        embed = Conditioning(
            self.width, _TIME_FEATURES, self.classes, self.dtype, name="conditioning"
        )
        places = jnp.indices(grid.shape[1:-1]).reshape(grid.ndim - 2, -1).T
        angles = rotary_angles(places, self.width, self.head_width) if self.rotary else None
        return Tokens(x, angles=angles), embed(time, condition)

    @nn.nowrap
    def _block(self, i: int) -> Block:
        kind, name = nn.remat(Block) if self.remat else Block, f"block_{i}"
        return kind(self.head_width, self.favor_features, self.dropout, self.qk_norm, name=name)

    @nn.nowrap
    def _with_long_skips(
        self, own: Tokens, embedded: Embedded, keys: jax.Array | None
    ) -> jax.Array:
        (places, _, angles), (vector, tokens) = own, embedded
        x, is_real = jnp.concatenate([places, vector[:, None]], axis=1), None
        if tokens is not None and tokens.is_real is not None:
            is_real = jnp.concatenate([jnp.ones(x.shape[:2], bool), tokens.is_real], axis=1)
            x = jnp.concatenate([x, tokens.values], axis=1)
        if angles is not None:  # The conditions have no place.
            angles = jnp.pad(angles, ((0, x.shape[1] - len(angles)), (0, 0)))

        skips: list[jax.Array] = []
        for i in range(self.depth):
            if i >= self.depth - self.depth // 2:
                x = dense(f"skip_{i}", self.width, jnp.concatenate([x, skips.pop()], axis=-1))
            x = self._block(i)(Tokens(x, is_real, angles), None, None, keys_for(keys, i))
            if i < self.depth // 2:
                skips.append(x)
        return modulated("last", x[:, : places.shape[1]], None)[0]

    @nn.nowrap
    def _image(self, x: jax.Array, like: jax.Array, **init: Any) -> jax.Array:
        count, *size, channels = like.shape
        patches = dense("unpatch", channels * self.patch_size ** len(size), x, **init)
        counts = (length // self.patch_size for length in size)
        return from_patches(patches.reshape(count, *counts, -1), self.patch_size)


class DiT(_Transformer):
    """The transformer of Peebles and Xie (2023): output = network(z, time, condition, keys).

    It is called as `DdpmUNet` is, with z of [n, …, channels]. It has cross-attention to a
    condition's tokens (Chen et al. 2024).
    """

    @nn.compact
    def __call__(
        self, z: jax.Array, time: jax.Array, condition: Condition, keys: jax.Array | None
    ) -> jax.Array:
        (x, _, angles), (vector, tokens) = self._embedded(z, time, condition)
        for i in range(self.depth):
            x = self._block(i)(Tokens(x, angles=angles), vector, tokens, keys_for(keys, i))
        h, gate = modulated("last", x, vector)
        return self._image(gate * h, z, kernel_init=ZEROS).astype(z.dtype)


class UViT(_Transformer):
    """The transformer of Bao et al. (2023): output = network(z, time, condition, keys).

    It is called as `DdpmUNet` is, with z of [n, …, channels]. The time and the conditions are
    tokens, and long skips join its halves.
    """

    @nn.compact
    def __call__(
        self, z: jax.Array, time: jax.Array, condition: Condition, keys: jax.Array | None
    ) -> jax.Array:
        h = self._with_long_skips(*self._embedded(z, time, condition), keys)
        return Conv(z.shape[-1], ZEROS, name="conv_out")(self._image(h, z)).astype(z.dtype)


class TokenUViT(_Transformer):
    """A U-ViT for masked tokens (Chang et al. 2022): logits = network(tokens, condition, keys).

    Tokens are [n, rows, columns], and the token `choices` is the mask. The logits are
    [n, rows·columns, choices].
    """

    choices: int = 0

    @nn.compact
    def __call__(
        self, tokens: jax.Array, condition: Condition, keys: jax.Array | None
    ) -> jax.Array:
        table = nn.Embed(
            self.choices + 1, self.width, self.dtype, embedding_init=UNIT, name="tokens"
        )
        # It takes the place of a time.
        masked_share = jnp.mean(tokens == self.choices, axis=(1, 2))
        inputs = self._placed(table(tokens), masked_share, condition)
        h = self._with_long_skips(*inputs, keys)
        return dense("logits", self.choices, h, ZEROS).astype(jnp.float32)
