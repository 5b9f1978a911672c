"""Brings the time and the conditions to a network's width."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from vdm.nets.attention import Tokens
from vdm.nets.layers import ZEROS, dense, time_embedding

# Any of `labels` [n], `text` [n, places, width] with `text_mask` [n, places], `reference`
# [n, places, width], `second_time` [n], a student's `jump` [n], `augmentation` [n, 9], and `grid`,
# with further channels for every place of z.
Condition = Mapping[str, jax.Array]
_JUMP_SCALE = 10


def with_grid(z: jax.Array, condition: Condition) -> jax.Array:
    return jnp.concatenate([z, condition["grid"]], axis=-1) if "grid" in condition else z


class Embedded(NamedTuple):
    vector: jax.Array  # [n, width]: the time, the class, and the mean of each sequence
    tokens: Tokens | None


class Conditioning(nn.Module):
    """The label `classes` stands for no class. The last two fields are for others' weights."""

    width: int
    time_features: int
    classes: int
    dtype: Any
    cosines_first: bool = False
    time_endpoint: bool = True

    @nn.compact
    def __call__(self, time: jax.Array, condition: Condition) -> Embedded:
        features = time_embedding(time, self.time_features, self.time_endpoint).astype(self.dtype)
        if self.cosines_first:
            features = jnp.roll(features, self.time_features // 2, axis=1)
        vector = dense("time_2", self.width, nn.swish(dense("time_1", self.width, features)))
        if "second_time" in condition:  # The gap says more than the time itself (Geng et al. 2025).
            gap = time_embedding(time - condition["second_time"], self.time_features)
            gap = dense("gap_1", self.width, gap.astype(self.dtype))
            vector += dense("gap_2", self.width, nn.swish(gap))
        if "jump" in condition:  # It adds nothing at first, so a student begins as its teacher.
            jump = time_embedding(_JUMP_SCALE * condition["jump"], self.time_features)
            jump = dense("jump_1", self.width, jump.astype(self.dtype))
            vector += dense("jump_2", self.width, nn.swish(jump), ZEROS)
        if "augmentation" in condition:
            vector += dense(
                "augmentation", self.width, condition["augmentation"].astype(self.dtype)
            )
        if "labels" in condition:
            table = nn.Embed(self.classes + 1, self.width, self.dtype, name="classes")
            vector += table(condition["labels"])

        sequences = []
        for name in ("text", "reference"):
            if name not in condition:
                continue
            values = nn.LayerNorm(dtype=self.dtype, name=f"{name}_norm")(condition[name])
            values = dense(name, self.width, values)
            is_real = condition.get(f"{name}_mask", jnp.ones(values.shape[:2], bool))
            vector += dense(f"{name}_mean", self.width, values.mean(1, where=is_real[..., None]))
            sequences.append(Tokens(values, is_real))
        if not sequences:
            return Embedded(vector, None)
        return Embedded(vector, jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *sequences))
