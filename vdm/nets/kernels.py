"""Layers' arithmetic, in the form that is fastest on the backend.

Each has a plain form, which gives the same result up to rounding. FLOPs are counted on that one.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_forced: contextvars.ContextVar[str | None] = contextvars.ContextVar("backend", default=None)


def backend() -> str:
    """Returns `cpu`, `gpu`, `tpu`, or `plain`."""
    return _forced.get() or jax.default_backend()


def widened(x: jax.Array) -> jax.Array:
    """Returns x in float32, or in float64 if it is that already, as when compressing."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@contextlib.contextmanager
def traced_for(name: str) -> Iterator[None]:
    """Chooses the kernels of the backend `name` within the block.

    `jit` doesn't know of this choice, so trace a function that it hasn't seen.
    """
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp` for a function that calls a network: it returns f(x) and J·v = d/dε f(x + ε·v).

    Both have the output's shape, [n, ...]. In half precision on a GPU, the networks otherwise use
    cuDNN's fused attention (Dao et al. 2022), which has no forward mode.
    """
    with traced_for("plain" if backend() == "gpu" else backend()):
        return jax.jvp(function, primals, tangents)


# A backward pass of our own for a function that still has a forward-mode derivative.
#
# `jax.custom_vjp` refuses `jax.jvp`. Here the derivative is one linear primitive. Reverse mode
# transposes it, which calls our backward pass. Anything else expands it into that pass's transpose.

# Its operands are what the forward pass saved, and then the inputs' tangents.
_tangent = Primitive("custom_tangent")


def with_backward(
    function: Callable[..., jax.Array], forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., jax.Array]:
    """Returns `function` with that gradient. Its positional arguments are differentiated.

    As for `jax.custom_vjp`, `forward` also returns what `backward(saved, cotangent)` needs. All
    three get the keyword arguments, which must be hashable constants.
    """

    function, forward, backward = map(_traced_once, (function, forward, backward))

    def call(*arrays: jax.Array, **constants: Any) -> jax.Array:
        def derivative(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
            output, saved = forward(*primals, **constants)
            leaves, structure = jax.tree.flatten(saved)
            moving = [i for i, x in enumerate(primals) if jnp.issubdtype(x.dtype, jnp.floating)]

            def transposed(leaves: Any, cotangent: jax.Array) -> list[jax.Array]:
                grads = backward(jax.tree.unflatten(structure, leaves), cotangent, **constants)
                return [grads[i] for i in moving]

            operands = (*leaves, *(tangents[i] for i in moving))
            facts = {"transposed": transposed, "saved": len(leaves), "like": jax.typeof(output)}
            return output, _tangent.bind(*operands, **facts)

        differentiable = jax.custom_jvp(functools.partial(function, **constants))
        differentiable.defjvp(derivative)
        return differentiable(*map(jnp.asarray, arrays))

    return call


def _traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Layers of one shape share its trace, and the program is as it would be without that."""

    @jax.jit(static_argnums=0, inline=True)
    def shared(key: tuple[str, tuple[tuple[str, Any], ...]], *arguments: Any) -> Any:
        return function(*arguments, **dict(key[1]))

    return lambda *arguments, **own: shared((backend(), tuple(own.items())), *arguments)


def with_transpose(
    function: Callable[..., jax.Array], transpose: Callable[..., jax.Array]
) -> Callable[..., jax.Array]:
    """Returns a linear function of one array, whose gradient is computed by `transpose`."""
    return with_backward(
        function,
        lambda x, **constants: (function(x, **constants), ()),
        lambda _, cotangent, **constants: (transpose(cotangent, **constants),),
    )


def _expanded(*operands: Any, transposed: Any, saved: int, like: Any) -> jax.Array:
    linear = functools.partial(transposed, operands[:saved])
    return jax.vjp(linear, jnp.zeros(like.shape, like.dtype))[1](list(operands[saved:]))[0]


def _transpose(cotangent: Any, *operands: Any, transposed: Any, saved: int, like: Any) -> list[Any]:
    grads = transposed(operands[:saved], ad.instantiate_zeros(cotangent))
    pairs = zip(operands[saved:], grads, strict=True)
    return [None] * saved + [grad if ad.is_undefined_primal(x) else None for x, grad in pairs]


def _differentiated(operands: Any, tangents: Any, **facts: Any) -> Any:
    whole = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_expanded, **facts), tuple(operands), whole)


def _batched(axis: Any, operands: Any, axes: Any, **facts: Any) -> tuple[jax.Array, int]:
    expanded = functools.partial(_expanded, **facts)
    return jax.vmap(expanded, tuple(axes), axis_size=axis.size)(*operands), 0


_tangent.def_impl(_expanded)
_tangent.def_abstract_eval(lambda *_, like, **__: like)
mlir.register_lowering(_tangent, mlir.lower_fun(_expanded, multiple_results=False))
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = _differentiated
batching.fancy_primitive_batchers[_tangent] = _batched


# A 3×3 convolution with zero padding. On a CPU it is F(4×4, 3×3) of Lavin and Gray (2016).
#
# A 6×6 tile d and a kernel g give 4×4 outputs as Aᵀ[(G·g·Gᵀ) ⊙ (Bᵀ·d·B)]A, with 36 multiplications
# in place of 144. Along each axis, A and G evaluate a polynomial at six points, and B interpolates.

_BLOCK, _TILE = 4, 6
# With ∞. These round less than the usual ±2 (Barabasz et al. 2020).
_POINTS = (0, 1, -1, 2, -0.5)
# With fewer channels or pixels than this, the transforms cost more than they save.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 32, 256


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_A = _evaluation(_BLOCK)
_BT = np.linalg.inv(_evaluation(_TILE)).T.round(12)
_GG = np.kron(_evaluation(3), _evaluation(3)).astype(np.float32)


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves x of [n, …, in] with a kernel of [3, …, in, out], over one to three axes."""
    if x.ndim != 4:
        return _of_a_series_or_a_volume(x, kernel)
    _, height, width, _ = x.shape
    if _suits_winograd(x, min(kernel.shape[2:])):
        whole_blocks = jnp.pad(x, ((0, 0), (0, -height % _BLOCK), (0, -width % _BLOCK), (0, 0)))
        return _winograd(whole_blocks, kernel)[:, :height, :width]
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _of_a_series_or_a_volume(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """On a CPU, XLA's own is slow. So the first axis's neighbours become channels, which leaves a
    product, or a convolution of images."""
    if backend() != "cpu":
        axes = "DHW"[: x.ndim - 2]
        layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
        return jax.lax.conv_general_dilated(x, kernel, (1,) * len(axes), "SAME", None, None, layout)
    length, padded = x.shape[1], jnp.pad(x, [(0, 0), (1, 1), *[(0, 0)] * (x.ndim - 2)])
    around = jnp.concatenate([padded[:, i : i + length] for i in range(3)], axis=-1)
    merged = jnp.concatenate(jnp.unstack(kernel), axis=-2)
    if x.ndim == 3:
        return around @ merged
    return convolve(around.reshape(-1, *around.shape[2:]), merged).reshape(*x.shape[:-1], -1)


def is_fast_in_loops(x: jax.Array) -> bool:
    """Whether a convolution of x keeps its speed inside a loop.

    On a CPU, the backward pass of XLA's own convolution is 30 times slower inside a loop.
    """
    return backend() in ("gpu", "tpu") or (x.ndim == 4 and _suits_winograd(x, x.shape[-1]))


def _suits_winograd(x: jax.Array, channels: int) -> bool:
    is_large = channels >= _FEWEST_CHANNELS and x.shape[1] * x.shape[2] >= _FEWEST_PIXELS
    return backend() == "cpu" and x.dtype == jnp.float32 and is_large


def _in_tiles(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _from_tiles(_tiles(x), kernel, x.shape)


def _winograd_forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Any]:
    return _in_tiles(x, kernel), (x, kernel)


def _winograd_backward(inputs: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """x's gradient convolves the cotangent with the turned kernel. The kernel's is the adjoint of
    that same convolution, applied to x, and so both use the cotangent's tiles."""
    x, kernel = inputs
    tiles = _tiles(cotangent)
    turned = jnp.tensordot(_GG.T, jnp.einsum("pto,pti->poi", tiles, _blocks(x)), axes=1)
    return _from_tiles(tiles, _turned(kernel), x.shape), _turned(turned.reshape(kernel.mT.shape))


_winograd = with_backward(_in_tiles, _winograd_forward, _winograd_backward)


def _turned(kernel: jax.Array) -> jax.Array:
    return kernel[::-1, ::-1].mT


@jax.jit
def _tiles(x: jax.Array) -> jax.Array:
    """Returns Bᵀ·d·B of every tile: [36, tiles, channels]."""
    _, height, width, channels = x.shape
    x = jax.lax.optimization_barrier(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))))
    x = _mixed(_BT, [_every_block(x, j, width, axis=2) for j in range(_TILE)], axis=0)
    x = _mixed(_BT, [_every_block(x, i, height, axis=2) for i in range(_TILE)], axis=0)
    return x.reshape(_TILE**2, -1, channels)


@jax.jit
def _blocks(x: jax.Array) -> jax.Array:
    """Returns A·b·Aᵀ of every 4×4 block: [36, tiles, channels]."""
    _, height, width, channels = x.shape
    x = _mixed(_A, [_every_block(x, j, width, axis=2) for j in range(_BLOCK)], axis=0)
    x = _mixed(_A, [_every_block(x, i, height, axis=2) for i in range(_BLOCK)], axis=0)
    return x.reshape(_TILE**2, -1, channels)


@jax.jit(static_argnums=2)
def _from_tiles(tiles: jax.Array, kernel: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    count, height, width, _ = shape
    products = tiles @ (_GG @ kernel.reshape(9, -1)).reshape(_TILE**2, *kernel.shape[2:])
    y = products.reshape(_TILE, _TILE, count, height // _BLOCK, width // _BLOCK, -1)
    y = _mixed(_A.T, list(y), axis=3)
    y = _mixed(_A.T, list(y), axis=4)
    return y.reshape(count, height, width, -1)


def _every_block(x: jax.Array, first: int, length: int, axis: int) -> jax.Array:
    return jax.lax.slice_in_dim(x, first, first + length - _BLOCK + 1, _BLOCK, axis)


def _mixed(matrix: np.ndarray, parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """Returns `matrix` times the parts.

    Without the barrier XLA would compute it anew for each reader.
    """
    rows = [
        sum(float(entry) * part for entry, part in zip(row, parts, strict=True) if entry)
        for row in matrix
    ]
    return jax.lax.optimization_barrier(jnp.stack(rows, axis))


# Group normalisation (Wu and He 2018) of [n, height, width, channels], in float32 or more.

_MOST_CHANNELS_FOR_A_MATRIX = 4096
_EPSILON = 1e-6


def normalise(
    x: jax.Array, scale: jax.Array, bias: jax.Array, groups: int, epsilon: float = _EPSILON
) -> jax.Array:
    mean, inverse = _moments(widened(x), groups, epsilon)
    return ((x - mean) * (inverse * scale) + bias).astype(x.dtype)


def norm_and_swish(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    groups: int,
    epsilon: float = _EPSILON,
    shift: jax.Array | None = None,
    keys: jax.Array | None = None,
    rate: float = 0.0,
) -> jax.Array:
    """Adds a `shift` of [n, channels], normalises, applies swish, and with `keys` drops out."""
    keys = keys if rate else None
    if backend() in ("gpu", "tpu") or (backend() == "cpu" and x.dtype.itemsize == 2):
        shift = jnp.zeros(()) if shift is None else widened(shift)[:, None, None]
        # Behind the barrier, the random bits are computed once, and not by each of three readers.
        kept = True if keys is None else jax.lax.optimization_barrier(_kept(keys, x.shape, rate))
        keep = 1 if keys is None else 1 - rate
        return _fused(x, shift, scale, bias, kept, keep=keep, groups=groups, epsilon=epsilon)
    x = x if shift is None else x + shift[:, None, None]
    if backend() == "cpu" and x.dtype == jnp.float32:
        y = _in_few_passes(x, scale, bias, groups=groups, epsilon=epsilon)
    else:
        y = jax.nn.swish(normalise(x, scale, bias, groups, epsilon))
    return y if keys is None else drop(y, keys, rate)


def _moments(x: jax.Array, groups: int, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """Returns each group's mean and 1/deviation."""
    mean, square = (_group_mean(_pixel_mean(power), groups) for power in (x, x * x))
    return mean, jax.lax.rsqrt(jnp.maximum(square - mean**2, 0) + epsilon)


def _pixel_mean(x: jax.Array) -> jax.Array:
    """Pixels come first, since a sum along the few channels of a group doesn't vectorise."""
    return x.mean(axis=(1, 2), keepdims=True)


def _group_mean(x: jax.Array, groups: int) -> jax.Array:
    channels = x.shape[-1]
    if backend() == "cpu" and channels <= _MOST_CHANNELS_FOR_A_MATRIX:
        # XLA would fuse the other form's indexing into the loop over pixels, and not vectorise it.
        group = np.arange(channels) // (channels // groups)
        return x @ np.float32((group[:, None] == group) * groups / channels)
    grouped = x.reshape(len(x), groups, -1)
    return jnp.broadcast_to(grouped.mean(axis=-1, keepdims=True), grouped.shape).reshape(x.shape)


def _norm_forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, groups: int, epsilon: float
) -> tuple[jax.Array, Any]:
    mean, inverse = _moments(x, groups, epsilon)
    return jax.nn.swish((x - mean) * (inverse * scale) + bias), (x, scale, bias, mean, inverse)


def _norm_backward(
    saved: Any, cotangent: jax.Array, groups: int, **_: Any
) -> tuple[jax.Array, ...]:
    """With u the normalised x and g its cotangent, x's is (g − mean(g) − u·mean(g·u))/deviation."""
    x, scale, bias, mean, inverse = jax.lax.optimization_barrier(saved)
    unit = (x - mean) * inverse
    y = unit * scale + bias
    gate = jax.nn.sigmoid(y)
    dy = cotangent * gate * (1 + y * (1 - gate))
    first = _pixel_mean(dy)
    second = (_pixel_mean(dy * x) - mean * first) * inverse
    centred = dy * scale - _group_mean(first * scale, groups)
    dx = (centred - unit * _group_mean(second * scale, groups)) * inverse
    pixels = x.shape[1] * x.shape[2]
    return dx, pixels * second.sum(axis=(0, 1, 2)), pixels * first.sum(axis=(0, 1, 2))


_in_few_passes = with_backward(
    lambda *x, **own: _norm_forward(*x, **own)[0], _norm_forward, _norm_backward
)


def _affine(
    moments: Any, shift: jax.Array, scale: jax.Array, bias: jax.Array, groups: int, epsilon: float
) -> tuple[jax.Array, jax.Array]:
    """Returns the shift and the norm as one gain and offset, from each channel's two moments."""
    first, second = moments
    mean = _group_mean(first + shift, groups)
    square = _group_mean(second + shift * (2 * first + shift), groups)
    gain = scale * jax.lax.rsqrt(jnp.maximum(square - mean**2, 0) + epsilon)
    return gain, bias + (shift - mean) * gain


def _fused_forward(x: jax.Array, *others: Any, keep: float, **norm: Any) -> tuple[Any, Any]:
    """Reads x twice, and saves nothing large but x and the dropout's mask."""
    *small, kept = others
    moments = (_pixel_mean(widened(x)), _pixel_mean(widened(x) ** 2))
    gain, offset = _affine(moments, *small, **norm)
    y = jnp.where(kept, jax.nn.swish(x * gain + offset) / keep, 0)
    return y.astype(x.dtype), (x, kept, moments, small)


def _fused_backward(saved: Any, cotangent: jax.Array, keep: float, **norm: Any) -> tuple[Any, ...]:
    """One pass gives the sums that the norm's gradient needs, and a second gives x's gradient.

    Each computes swish's slope anew. The barriers keep XLA from storing it instead.
    """
    (x, kept, moments, small), cotangent = jax.lax.optimization_barrier((saved, cotangent))
    (gain, offset), pull = jax.vjp(functools.partial(_affine, **norm), moments, *small)

    def before_swish(x: jax.Array, kept: jax.Array, cotangent: jax.Array) -> jax.Array:
        y = x * gain + offset
        gate = jax.nn.sigmoid(y)
        return jnp.where(kept, cotangent * gate * (1 + y * (1 - gate)) / keep, 0)

    dy = before_swish(x, kept, cotangent)
    means = pull((_pixel_mean(dy * x), _pixel_mean(dy)))
    means, x, kept, cotangent = jax.lax.optimization_barrier((means, x, kept, cotangent))
    (d_first, d_second), *d_small = means
    dx = before_swish(x, kept, cotangent) * gain + d_first + 2 * d_second * x
    pixels = x.shape[1] * x.shape[2]
    return dx.astype(x.dtype), *(pixels * mean for mean in d_small)


_fused = with_backward(
    lambda *x, **own: _fused_forward(*x, **own)[0], _fused_forward, _fused_backward
)


def gelu(x: jax.Array) -> jax.Array:
    """An accelerator computes its slope again sooner than it would store and read it."""
    return jax.checkpoint(jax.nn.gelu)(x) if backend() in ("gpu", "tpu") else jax.nn.gelu(x)


# Softmax attention.

_WIDEST_FUSED_HEAD, _FUSED_BLOCK = 128, 64


def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Returns attention with one head, for arrays of [n, places, width]."""
    if _suits_cudnn(q):
        return _by_cudnn(q[:, :, None], k[:, :, None], v[:, :, None], None)[:, :, 0]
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
    """Attends over [n, places, heads, width]. `is_real` is [n, keys] or [n, queries, keys], and
    False for a key that isn't seen."""
    mask = None if is_real is None else is_real.reshape(len(is_real), 1, -1, k.shape[1])
    if _suits_cudnn(q):
        return _by_cudnn(q, k, v, mask)
    if q.dtype == jnp.float64:  # JAX's own form takes the softmax in float32.
        logits = jnp.einsum("nqhc,nkhc->nhqk", q, k) / math.sqrt(q.shape[-1])
        return jnp.einsum("nhqk,nkhc->nqhc", jax.nn.softmax(logits, where=mask), v)
    dtype = jnp.float32 if q.dtype == jnp.float16 and backend() != "gpu" else q.dtype
    query, key, value = (x.astype(dtype) for x in (q, k, v))
    return jax.nn.dot_product_attention(query, key, value, mask=mask).astype(v.dtype)


def _suits_cudnn(q: jax.Array) -> bool:
    """Its fused kernel needs half precision, a narrow head, and Ampere or later."""
    places, width = q.shape[1], q.shape[-1]
    fits = places >= _FUSED_BLOCK and width <= _WIDEST_FUSED_HEAD and width % 8 == 0
    return fits and q.dtype.itemsize == 2 and backend() == "gpu" and _cuda_generation() >= 8


def _by_cudnn(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Pads the places to whole blocks. cuDNN takes a mask only with an entry for every score."""

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % _FUSED_BLOCK), *[(0, 0)] * (x.ndim - 2)])

    query, key, value = map(padded, (q, k, v))
    if mask is not None or key.shape != k.shape:
        mask = jnp.broadcast_to(True if mask is None else mask, (len(q), 1, q.shape[1], k.shape[1]))
        # A query that saw no key would give NaN, so the padded ones see them all.
        none, queries, keys = (0, 0), query.shape[1] - q.shape[1], key.shape[1] - k.shape[1]
        mask = jnp.pad(mask, (none, none, (0, queries), none), constant_values=True)
        mask = jnp.pad(mask, (none, none, none, (0, keys)))
    attended = jax.nn.dot_product_attention(query, key, value, mask=mask, implementation="cudnn")
    return attended[:, : q.shape[1]]


def _cuda_generation() -> int:
    device = jax.local_devices()[0]
    return int(float(device.compute_capability)) if "NVIDIA" in device.device_kind else 0


def _attention_forward(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Any]:
    """One example's weights stay in the cache, and the backward pass computes them again."""

    def one(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = q @ k.T
        top = logits.max(axis=-1, keepdims=True)
        weights = jnp.exp(logits - top)
        total = weights.sum(axis=-1, keepdims=True)
        return weights @ v / total, top + jnp.log(total)

    out, log_total = jax.lax.map(lambda x: one(*x), (q, k, v))
    return out, (q, k, v, out, log_total)


def _attention_backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, ...]:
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


_example_by_example = with_backward(
    lambda *x: _attention_forward(*x)[0], _attention_forward, _attention_backward
)


# Dropout with one key per example.

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def drop(x: jax.Array, keys: jax.Array, rate: float) -> jax.Array:
    return jnp.where(_kept(keys, x.shape, rate), x / (1 - rate), 0)


def _kept(keys: jax.Array, shape: tuple[int, ...], rate: float) -> jax.Array:
    keep, each = 1 - rate, shape[1:]
    if backend() != "cpu" or not _is_threefry(keys):
        return jax.vmap(lambda key: jax.random.bernoulli(key, keep, each))(keys)
    # `bernoulli` compares 23 bits, as a fraction, with the probability.
    limit = math.ceil(float(np.float32(keep)) * 2**23)
    # In a loop, or XLA would compute the bits anew for each of the mask's three readers.
    kept = jax.lax.map(lambda key: _threefry_bits(key, math.prod(each)) >> 9 < limit, keys)
    return kept.reshape(shape)


def _is_threefry(keys: jax.Array) -> bool:
    return jax.random.key_impl(keys) == "threefry2x32" and jax.threefry_partitionable.value


@jax.jit(static_argnums=1)
def _threefry_bits(key: jax.Array, count: int) -> jax.Array:
    """Returns what `jax.random.bits` does, in one pass.

    That is Threefry-2×32, of Salmon et al. (2011).

    On a CPU JAX runs it as a loop, each turn of which goes through memory.
    """
    first, second = jax.random.key_data(key)
    words = (first, second, first ^ second ^ _PARITY)
    a, b = first, second + jnp.arange(count, dtype=jnp.uint32)
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = a ^ (b << bits | b >> 32 - bits)
        a, b = a + words[turn % 3], b + words[(turn + 1) % 3] + turn
    return a ^ b
