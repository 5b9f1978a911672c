"""The transformer for text, which denoises blocks of tokens given the text before them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from vdm.nets.attention import Tokens, rotary_angles
from vdm.nets.layers import ZEROS, dense, keys_for, modulated
from vdm.nets.transformers import UNIT, Block

_LEAST_CHANCE = 1e-7


class TextTransformer(nn.Module):
    """A denoiser of blocks (Arriola et al. 2025): logits = network(blocks, starts, chunk, guess,
    keys).

    `blocks` is [n, blocks, length], and the token `choices` is the mask. Block i begins at
    `starts[i]` of the clean `chunk`, and sees only what lies before that. `chunk` is None where one
    block is all of it. `guess` is None, or a first distribution for each place, which the network
    corrects. It has the shape of the logits, [n, blocks, length, choices].

    Attributes:
      context_depth: So many of the `depth` layers read the chunk, from left to right. The others
        denoise. So each token passes each layer once, whatever the blocks' length.
      attention_every: In either part, the last layer and every so many before it have attention.
        With 0 none has.
      taps: The width of a convolution of each channel, before each MLP.
    """

    width: int
    depth: int
    choices: int
    context_depth: int = 0
    head_width: int = 0
    attention_every: int = 1
    taps: int = 0
    expansion: int = 4
    dropout: float = 0.0
    remat: bool = False
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self,
        blocks: jax.Array,
        starts: jax.Array,
        chunk: jax.Array | None,
        guess: jax.Array | None,
        keys: jax.Array | None,
    ) -> jax.Array:
        count, _, length = blocks.shape
        table = nn.Embed(
            self.choices + 1, self.width, self.dtype, embedding_init=UNIT, name="tokens"
        )
        x, places = table(blocks), (starts[:, None] + jnp.arange(length)).ravel()
        if guess is not None:
            x += dense("guess", self.width, guess.astype(self.dtype), UNIT)
        context, lead, first = None, None, 0
        if chunk is not None:
            # Moved on by one, so that place i holds what is known before token i.
            shifted = jnp.pad(chunk[:, :-1], ((0, 0), (1, 0)), constant_values=self.choices)
            every, first = jnp.arange(chunk.shape[1]), self.context_depth
            read = self._layers(range(first), table(shifted), every, None, keys, is_causal=True)
            x += read[:, starts, None]
            x += self.param("places", UNIT, (length, self.width)).astype(self.dtype)
            is_before = every <= jnp.repeat(starts, length)[:, None]
            normalised, _ = modulated("context", read, None)
            context = Tokens(normalised, is_before[None], self._angles(every))
            last_read = starts[:, None] + jnp.arange(1 - self.taps // 2, 1)
            lead = normalised[:, last_read] * (last_read >= 0)[..., None]
            lead = lead.reshape(count * len(starts), self.taps // 2, self.width)

        x = x.reshape(count, -1, self.width)
        x = self._layers(range(first, self.depth), x, places, context, keys, lead, span=length)
        h, _ = modulated("last", x.reshape(*blocks.shape, -1), None)
        logits = dense("logits", self.choices, h, ZEROS).astype(jnp.float32)
        if guess is None:
            return logits
        trust = 1 + dense("trust", 1, h, ZEROS).astype(jnp.float32)
        return logits + trust * jnp.log(guess + _LEAST_CHANCE)

    @nn.nowrap
    def _layers(
        self,
        numbers: range,
        x: jax.Array,
        places: jax.Array,
        context: Tokens | None,
        keys: jax.Array | None,
        lead: jax.Array | None = None,
        **reach: Any,
    ) -> jax.Array:
        kind, angles = nn.remat(Block) if self.remat else Block, self._angles(places)
        shared = {"qk_norm": True, "taps": self.taps, "expansion": self.expansion, "is_gated": True}
        for i in numbers:
            attends = bool(self.attention_every) and (numbers[-1] - i) % self.attention_every == 0
            options: dict[str, Any] = (
                shared | reach | {"attends": attends and reach.get("span") != 1}
            )
            layer = kind(self.head_width, 0, self.dropout, name=f"block_{i}", **options)
            others = context if attends else None
            x = layer(Tokens(x, angles=angles), None, others, keys_for(keys, i), lead)
        return x

    @nn.nowrap
    def _angles(self, places: jax.Array) -> jax.Array:
        return rotary_angles(places[:, None], self.width, self.head_width)
