"""Vector quantisation on the unit sphere (van den Oord et al. 2017; Yu et al. 2022).

No gradient trains the codes. Each follows the mean of its latents, and one that has fallen out of
use is moved to a latent that was quantised badly.
"""

import jax
import jax.numpy as jnp

Book = dict[str, jax.Array]

_DECAY = 0.99
# Of the mean code's use: that below which a code is dead, and that with which it starts again.
_DEAD, _REVIVED = 0.02, 0.1


def blank(size: int, channels: int) -> Book:
    """Returns a codebook of unused codes, which will take latents of the first batches."""
    codes = unit(jax.random.normal(jax.random.key(0), (size, channels)))
    return {"codes": codes, "use": jnp.zeros(size)}


def unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-12)


def nearest(book: Book, latents: jax.Array) -> jax.Array:
    return jnp.argmax(jnp.matmul(latents, book["codes"].T, precision="highest"), axis=-1)


def sums(book: Book, latents: jax.Array, tokens: jax.Array, keys: jax.Array, offers: int) -> Book:
    """Returns a batch's statistics. Each example offers `offers` of its latents to random codes."""
    size, channels = book["codes"].shape
    latents, tokens = latents.reshape(len(keys), -1, channels), tokens.reshape(len(keys), -1)

    def offer(key: jax.Array, own: jax.Array, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
        which, whom = jax.random.split(key)
        errors = jnp.sum((own - book["codes"][chosen]) ** 2, axis=-1)
        offered = own[jax.random.categorical(which, jnp.log(errors + 1e-12), shape=(offers,))]
        return offered, jax.random.randint(whom, (offers,), 0, size)

    def by_code(values: jax.Array, codes: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values.reshape(codes.size, -1), codes.ravel(), size)

    return {
        "use": by_code(jnp.ones(tokens.shape), tokens)[:, 0],
        "latents": by_code(latents, tokens),
        "offers": by_code(*jax.vmap(offer)(keys, latents, tokens)),
    }


def updated(book: Book, sums: Book) -> Book:
    kept, new = _DECAY * book["use"], (1 - _DECAY) * sums["use"]
    moved = kept[:, None] * book["codes"] + (1 - _DECAY) * sums["latents"]
    codes, use = jnp.where(new[:, None] > 0, unit(moved), book["codes"]), kept + new
    is_revived = ~is_alive(use) & (sums["offers"] != 0).any(axis=1)
    return {
        "codes": jnp.where(is_revived[:, None], unit(sums["offers"]), codes),
        "use": jnp.where(is_revived, _REVIVED * use.mean(), use),
    }


def is_alive(use: jax.Array, least: float = _DEAD) -> jax.Array:
    return use > least * use.mean()


def figures(book: Book) -> dict[str, jax.Array]:
    """Returns the share of the codes that are used, and their perplexity.

    A code counts as used if it is above where reviving puts it.
    """
    shares = book["use"] / jnp.maximum(book["use"].sum(), 1e-30)
    return {
        "codes_used": jnp.mean(is_alive(book["use"], _REVIVED), dtype=float),
        "code_perplexity": jnp.exp(jax.scipy.special.entr(shares).sum()),
    }
