"""FLOPs and memory of a traced function, counted from its shapes without compiling."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

# One FLOP per value written, or for a reduction per value read. Moving data is free.
_ELEMENTWISE = frozenset(
    "abs add add_any cos div erf erf_inv exp expm1 integer_pow log log1p logistic max min mul neg "
    "pow rsqrt select_n sign sin sqrt square sub tanh".split()
)
_REDUCTIONS = frozenset("argmax argmin cumsum reduce_max reduce_min reduce_prod reduce_sum".split())
# Times n³: the symmetric QR algorithm with eigenvectors (Golub and Van Loan, section 8.3).
_EIGH = 9
# XLA fuses some arrays away, so only this share of `peak_bytes` is sure to be needed.
SURE_SHARE = 0.25


def once_in(steps: int) -> contextlib.AbstractContextManager[Any]:
    """Marks work that is done only every `steps` steps, so that a step counts its share."""
    return jax.named_scope(f"once_in_{steps}")


def flops(jaxpr: Any) -> int:
    """Counts two FLOPs per multiply-add of a product or convolution, and one per other op.

    A convolution's padding is included.

    A `scan`'s body counts once per turn. A `while`'s counts once, since its turns aren't known.
    """
    return sum(_equation_flops(equation) // _period(equation) for equation in jaxpr.eqns)


def peak_bytes(jaxpr: Any) -> int:
    """Returns the most that intermediate arrays hold at once, if each is freed after its last use.

    XLA fuses some of them away and adds scratch space, so this is an estimate.
    """
    last_use = {id(var): i for i, equation in enumerate(jaxpr.eqns) for var in equation.invars}
    last_use |= {id(var): len(jaxpr.eqns) for var in jaxpr.outvars}
    freed_after = [0] * (len(jaxpr.eqns) + 1)
    live = peak = 0
    for i, equation in enumerate(jaxpr.eqns):
        inner = max(map(peak_bytes, _bodies(equation)), default=0)
        peak = max(peak, live + inner)
        for var in equation.outvars:
            live += _bytes(var.aval)
            freed_after[last_use.get(id(var), i)] += _bytes(var.aval)
        peak = max(peak, live)
        live -= freed_after[i]
    return peak


def dtypes(jaxpr: Any) -> set[str]:
    """Returns the names of the types that anything is computed in."""
    found = set()
    for equation in jaxpr.eqns:
        found |= {str(var.aval.dtype) for var in equation.outvars if hasattr(var.aval, "dtype")}
        found = found.union(*map(dtypes, _bodies(equation)))
    return found


def tree_bytes(tree: Any) -> int:
    return sum(map(_bytes, jax.tree.leaves(tree)))


def _equation_flops(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * equation.outvars[0].aval.size * depth
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        depth = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        # The zeros that dilation puts between the input's values aren't multiplied.
        return 2 * equation.outvars[0].aval.size * depth // math.prod(params["lhs_dilation"])
    if name == "eigh":
        matrices = equation.invars[0].aval
        return _EIGH * matrices.size * matrices.shape[-1]
    if name in _ELEMENTWISE:
        return equation.outvars[0].aval.size
    if name in _REDUCTIONS:
        return equation.invars[0].aval.size
    # Only one branch of a `cond` runs; other equations have one body that counts, or none.
    return max(map(flops, _bodies(equation)), default=0) * params.get("length", 1)


def _period(equation: Any) -> int:
    mark = re.search(r"once_in_(\d+)", str(equation.source_info.name_stack))
    return int(mark[1]) if mark else 1


def _bodies(equation: Any) -> Iterator[Any]:
    return core.jaxprs_in_params(equation.params)


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize if hasattr(array, "dtype") else 0
