"""Softmax attention."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from vdm.nets.kernels.choice import backend
from vdm.nets.kernels.derivatives import with_backward

_WIDEST_FUSED_HEAD = 128


def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Returns attention with one head, for arrays of [n, places, width]."""
    if _suits_cudnn(q):
        heads = (x[:, :, None] for x in (q, k, v))
        return jax.nn.dot_product_attention(*heads, implementation="cudnn")[:, :, 0]
    q = q / math.sqrt(q.shape[-1])
    if backend() == "cpu" and q.dtype == jnp.float32:
        return _example_by_example(q, k, v)
    # JAX's own unfused form asks for a float16 product that only GPUs have.
    wide = jnp.promote_types(q.dtype, jnp.float32)
    weights = jax.nn.softmax(jnp.einsum("nqc,nkc->nqk", q, k, preferred_element_type=wide))
    return weights.astype(v.dtype) @ v


def attend_heads(
    q: jax.Array, k: jax.Array, v: jax.Array, is_real: jax.Array | None = None
) -> jax.Array:
    """Attends over [n, places, heads, width]. `is_real` is [n, keys], and False for padding."""
    if is_real is None and _suits_cudnn(q[:, :, 0]) and _suits_cudnn(k[:, :, 0]):
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")
    mask = None if is_real is None else is_real[:, None, None]
    if q.dtype == jnp.float64:  # JAX's own form takes the softmax in float32.
        logits = jnp.einsum("nqhc,nkhc->nhqk", q, k) / math.sqrt(q.shape[-1])
        return jnp.einsum("nhqk,nkhc->nqhc", jax.nn.softmax(logits, where=mask), v)
    dtype = jnp.float32 if q.dtype == jnp.float16 and backend() != "gpu" else q.dtype
    query, key, value = (x.astype(dtype) for x in (q, k, v))
    return jax.nn.dot_product_attention(query, key, value, mask=mask).astype(v.dtype)


def _suits_cudnn(q: jax.Array) -> bool:
    """Its fused kernel needs half precision, a narrow head, and Ampere or later."""
    _, places, width = q.shape
    fits = q.dtype.itemsize == 2 and width <= _WIDEST_FUSED_HEAD and width % 8 == places % 64 == 0
    return fits and backend() == "gpu" and _cuda_generation() >= 8


def _cuda_generation() -> int:
    device = jax.local_devices()[0]
    return int(float(device.compute_capability)) if "NVIDIA" in device.device_kind else 0


def _forward(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Any]:
    """One example's weights stay in the cache, and the backward pass computes them again."""

    def one(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = q @ k.T
        top = logits.max(axis=-1, keepdims=True)
        weights = jnp.exp(logits - top)
        total = weights.sum(axis=-1, keepdims=True)
        return weights @ v / total, top + jnp.log(total)

    out, log_total = jax.lax.map(lambda x: one(*x), (q, k, v))
    return out, (q, k, v, out, log_total)


def _backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the gradients as FlashAttention does (Dao et al. 2022, appendix B)."""
    q, k, v, out, log_total = saved

    def one(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        q, q_t, k, v, log_total, expected, cotangent, cotangent_t = arrays
        weights = jnp.exp(q @ k.T - log_total)
        logits = weights * (cotangent @ v.T - expected)
        return logits @ k, q_t @ logits, cotangent_t @ weights

    # A product whose left side is transposed is slow, so that is done outside the loop.
    expected = jnp.sum(cotangent * out, axis=-1, keepdims=True)
    arrays = (q, q.mT, k, v, log_total, expected, cotangent, cotangent.mT)
    dq, dk_t, dv_t = jax.lax.map(lambda x: one(*x), arrays)
    return dq, dk_t.mT, dv_t.mT


_example_by_example = with_backward(lambda *x: _forward(*x)[0], _forward, _backward)
