"""Masked diffusion: masking tokens, its bound on −log p, and decoding. Tokens are [n, places].

A negative token is padding. It stays masked, and is neither scored nor drawn.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from vdm.diffusion import noise

# (tokens, the share of the steps that are done) → [n, places, choices]
Logits = Callable[[jax.Array, jax.Array], jax.Array]
PADDING = -1
_GOLDEN = (5**0.5 - 1) / 2


def cosine_mask(keys: jax.Array, uniforms: jax.Array, places: int) -> jax.Array:
    """Masks the share cos(πu/2) of the places, and at least one (Chang et al. 2022)."""
    count = jnp.maximum(jnp.round(places * jnp.cos(jnp.pi / 2 * uniforms)), 1)
    return _lowest(noise.normal(keys, (places,)), count)


def surprise(logits: jax.Array, truth: jax.Array, smoothing: float = 0.0) -> jax.Array:
    """Returns each place's cross-entropy in nats."""
    every = -jax.nn.log_softmax(logits)
    own = jnp.take_along_axis(every, jnp.maximum(truth, 0)[..., None], axis=-1)[..., 0]
    return (1 - smoothing) * own + smoothing * every.mean(axis=-1) if smoothing else own


def mask_by_count(
    keys: jax.Array, uniforms: jax.Array, truth: jax.Array, block_length: int
) -> jax.Array:
    """Returns each place's weight in the bound, which is 0 where it isn't masked.

    Of a block's L tokens k are masked, with k uniform on 1…L, and each weighs L/k (Hoogeboom et al.
    2022). The mean of Σ weight·`surprise` is then the mean of −log p over all orders of drawing
    each block. By Jensen's inequality that is at least −log p of `decode` in a random order. For
    one block it equals the bound in continuous time (Sahoo et al. 2024, Shi et al. 2024).
    """
    is_real = truth.reshape(len(truth), -1, block_length) >= 0
    lengths = is_real.sum(axis=-1)
    # Steps of the golden ratio spread the counts evenly over any number of blocks.
    spread = (uniforms[:, None] + (_GOLDEN * jnp.arange(lengths.shape[1])) % 1) % 1
    counts = jnp.minimum(jnp.floor(spread * lengths) + 1, lengths)
    is_masked = _lowest(jnp.where(is_real, noise.normal(keys, is_real.shape[1:]), jnp.inf), counts)
    return (is_masked * (lengths / jnp.maximum(counts, 1))[..., None]).reshape(truth.shape)


def decode(
    logits_of: Logits,
    tokens: jax.Array,
    mask_id: int,
    keys: jax.Array,
    steps: int | jax.Array,
    temperature: float = 1.0,
    order_noise: float | None = None,
    gumbel_mode: str = "high",
) -> jax.Array:
    """Fills in the masked tokens, a few at each step (Chang et al. 2022).

    With a step for each masked token, and without `order_noise`, it draws from the distribution
    that the bound is of.

    Args:
      steps: One number, or one for each example.
      order_noise: The surest tokens are kept first, and Gumbel noise of a size that falls from this
        to 0 blurs their ranking. With None, the places are chosen without regard to their tokens.
      gumbel_mode: With "low", float32 cuts off the noise that draws the least likely tokens (Zheng
        et al. 2024).
    """
    first_open = jnp.sum(tokens == mask_id, axis=1)

    def draw(key: jax.Array, logits: jax.Array) -> jax.Array:
        return jax.random.categorical(key, logits / temperature, mode=gumbel_mode)

    def step(k: jax.Array, tokens: jax.Array) -> jax.Array:
        logits = logits_of(jnp.where(tokens < 0, mask_id, tokens), k / steps)
        is_open, done = tokens == mask_id, (k + 1) / steps
        drawing, ranking = (noise.fold_in(keys, 2 * k + use) for use in (0, 1))
        drawn = jax.vmap(draw)(drawing, logits)
        sureness = jax.vmap(lambda key: jax.random.gumbel(key, tokens.shape[1:]))(ranking)
        if order_noise is not None:
            blur = order_noise * (1 - jnp.reshape(done, (-1, 1)))
            sureness = blur * sureness - surprise(logits, drawn)
        left = jnp.minimum(jnp.floor(first_open * jnp.cos(jnp.pi / 2 * done)), is_open.sum(1) - 1)
        left = jnp.where(k == steps - 1, 0, jnp.maximum(left, 1))
        stays = _lowest(jnp.where(is_open, sureness, jnp.inf), left)
        return jnp.where(is_open & ~stays, drawn, tokens)

    last = steps if isinstance(steps, int) else steps.max()
    return jax.lax.fori_loop(0, last, step, tokens.astype(jnp.int32))


def _lowest(scores: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.argsort(jnp.argsort(scores, axis=-1), axis=-1) < count[..., None]
