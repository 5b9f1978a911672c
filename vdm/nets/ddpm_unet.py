"""The U-Net of Ho et al. (2020), over several resolutions. It takes diffusers' weights."""

import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from vdm.nets import resnet
from vdm.nets.conditioning import Condition, Conditioning, with_grid
from vdm.nets.layers import ZEROS, Conv, keys_for
from vdm.nets.resnet import Norm, PixelAttention, ResBlock


class DdpmUNet(nn.Module):
    """The U-Net of Ho et al. (2020): output = network(z, time, condition, keys).

    z is [n, …, channels] on one to three axes, whose lengths are multiples of `size_multiple`. The
    time is [n], `condition` a dict that may be empty, and `keys` None or one dropout key for each
    example. The fields from `groups` on are those in which others' U-Nets differ.

    Attributes:
      depth: Blocks at each level on the way down. The way up has one more.
      multipliers: Each level's width, over `width`. Each level halves the size of the one before.
      attention_levels: Those with attention after each block, counted from 0.
    """

    width: int
    depth: int
    multipliers: tuple[int, ...]
    attention_levels: tuple[int, ...]
    head_width: int = 0
    favor_features: int = 0
    classes: int = 0
    dropout: float = 0.0
    remat: bool = False
    dtype: Any = jnp.float32
    groups: int = 0
    norm_epsilon: float = 1e-6
    cosines_first: bool = False
    time_endpoint: bool = True
    pads_both_sides: bool = False
    middle_attention: bool = True

    @property
    def size_multiple(self) -> int:
        return 2 ** (len(self.multipliers) - 1)

    @nn.compact
    def __call__(
        self, z: jax.Array, time: jax.Array, condition: Condition, keys: jax.Array | None
    ) -> jax.Array:
        quirks = (self.cosines_first, self.time_endpoint)
        vector, tokens = Conditioning(
            4 * self.width, self.width, self.classes, self.dtype, *quirks, name="conditioning"
        )(time, condition)
        norm, numbers = Norm(self.groups, self.norm_epsilon), itertools.count()
        block = nn.remat(ResBlock) if self.remat else ResBlock
        attention = nn.remat(PixelAttention) if self.remat else PixelAttention

        def stage(name: str, h: jax.Array, width: int, attends: bool) -> jax.Array:
            own_keys = keys_for(keys, next(numbers))
            h = block(width, norm, self.dropout, name=name)(h, vector, own_keys)
            if not attends:
                return h
            heads = (self.head_width, self.favor_features)
            return attention(norm, *heads, name=f"{name}_attention")(h, tokens)

        levels = [
            (level, self.width * multiplier, level in self.attention_levels)
            for level, multiplier in enumerate(self.multipliers)
        ]
        skips = [h := Conv(self.width, name="conv_in")(with_grid(z, condition).astype(self.dtype))]
        for level, width, attends in levels:
            for i in range(self.depth):
                skips.append(h := stage(f"down_{level}_{i}", h, width, attends))
            if level < len(levels) - 1:
                skips.append(h := resnet.halve(f"halve_{level}", h, (int(self.pads_both_sides), 1)))
        h = stage("middle_0", h, h.shape[-1], self.middle_attention)
        h = stage("middle_1", h, h.shape[-1], False)
        for level, width, attends in reversed(levels):
            for i in range(self.depth + 1):
                h = stage(f"up_{level}_{i}", jnp.concatenate([h, skips.pop()], -1), width, attends)
            if level:
                h = resnet.double(f"double_{level}", h)
        return Conv(z.shape[-1], ZEROS, name="conv_out")(norm("norm_out", h)).astype(z.dtype)
