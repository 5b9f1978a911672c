"""Masking tokens, and decoding them in parallel (Chang et al. 2022). Tokens are [n, places]."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from vdm.diffusion import noise

# (tokens, the share of the steps that are done) → [n, places, choices]
Logits = Callable[[jax.Array, jax.Array], jax.Array]


def random_mask(keys: jax.Array, uniforms: jax.Array, places: int) -> jax.Array:
    """Returns a random mask of the share cos(πu/2) of the places, and of at least one."""
    count = jnp.maximum(jnp.round(places * jnp.cos(jnp.pi / 2 * uniforms)), 1)
    return _lowest(noise.normal(keys, (places,)), count)


def decode(
    logits_of: Logits,
    tokens: jax.Array,
    mask_id: int,
    keys: jax.Array,
    steps: int,
    temperature: float = 1.0,
    order_noise: float | None = 4.5,
) -> jax.Array:
    """Fills in the masked tokens by iterative parallel decoding.

    Each step draws every masked token, and masks the least sure of them again.

    Gumbel noise of a size that falls from `order_noise` to 0 blurs the ranking. With None the order
    is random, which alone keeps the distribution, at one token a step.
    """
    first_open = jnp.sum(tokens == mask_id, axis=1)

    def step(k: jax.Array, tokens: jax.Array) -> jax.Array:
        logits, is_open, done = logits_of(tokens, k / steps), tokens == mask_id, (k + 1) / steps
        drawing, ranking = (noise.fold_in(keys, 2 * k + use) for use in (0, 1))
        drawn = jax.vmap(jax.random.categorical)(drawing, logits / temperature)
        sureness = jax.vmap(lambda key: jax.random.gumbel(key, tokens.shape[1:]))(ranking)
        if order_noise is not None:
            own = jnp.take_along_axis(jax.nn.log_softmax(logits), drawn[..., None], axis=-1)
            sureness = own[..., 0] + order_noise * (1 - done) * sureness
        left = jnp.minimum(jnp.floor(first_open * jnp.cos(jnp.pi / 2 * done)), is_open.sum(1) - 1)
        left = jnp.where(k == steps - 1, 0, jnp.maximum(left, 1))
        stays = _lowest(jnp.where(is_open, sureness, jnp.inf), left)
        return jnp.where(is_open & ~stays, drawn, tokens)

    return jax.lax.fori_loop(0, steps, step, tokens.astype(jnp.int32))


def _lowest(scores: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.argsort(jnp.argsort(scores, axis=1), axis=1) < count[:, None]
