"""A backward pass of our own for a function that still has a forward-mode derivative.

`jax.custom_vjp` refuses `jax.jvp`. Here the derivative is one linear primitive. Reverse mode
transposes it, which calls our backward pass. Anything else expands it into that pass's transpose.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# Its operands are what the forward pass saved, and then the inputs' tangents.
_tangent = Primitive("custom_tangent")


def with_backward(
    function: Callable[..., jax.Array], forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., jax.Array]:
    """Returns `function` with that gradient. Its positional arguments are differentiated.

    As for `jax.custom_vjp`, `forward` also returns what `backward(saved, cotangent)` needs. All
    three get the keyword arguments, which must be constants.
    """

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
