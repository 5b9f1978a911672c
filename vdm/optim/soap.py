"""SOAP (Vyas et al. 2024): Adam, in the eigenbasis of the gradient's covariance along each axis."""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from vdm.runtime import cost

_LONGEST_UNROLLED = 4  # A matrix product along so short an axis is slower than a plain sum.
_LEAST_VARIANCE = 1e-4  # It is a share of the mean along an axis.


def soap(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.95,
    b2: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    refresh_every: int = 20,
    longest_axis: int = 2048,
    whiten: bool = False,
    mask: Any = None,
) -> optax.GradientTransformation:
    """SOAP (Vyas et al. 2024): for a gradient G of [m, n], update = −rate·L·Adam(Lᵀ·G·R)·Rᵀ.

    L and R are the eigenvectors of G's covariance along each axis, and arrays with more axes have
    one for each. Vectors, and axes longer than `longest_axis`, aren't rotated.

    Args:
      refresh_every: Steps between eigendecompositions. The first is in the second step.
      whiten: Each axis's covariance is of G whitened along the others, as in KL-SOAP (Lin et al.
        2025). Otherwise a few large rows decide the basis of the columns.
    """
    if not (isinstance(refresh_every, int) and refresh_every >= 1):
        raise ValueError(f"refresh_every must be a whole number above 0, not {refresh_every!r}.")

    def init(params: Any) -> Any:
        groups = {name: _new_group(x, longest_axis) for name, x in _stacked(params).items()}
        return {"count": jnp.zeros((), jnp.int32), "groups": groups}

    def refreshed(groups: Any) -> Any:
        with cost.once_in(refresh_every):
            return {name: _in_new_bases(group, whiten) for name, group in groups.items()}

    # An accelerator's default, bfloat16 or TF32, would drown the small eigenvalues in rounding.
    @jax.default_matmul_precision("highest")
    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        is_due = (state["count"] > 0) & ((state["count"] - 1) % refresh_every == 0)
        groups = jax.lax.cond(is_due, refreshed, lambda groups: groups, state["groups"])
        count, directions, moved = state["count"] + 1, {}, {}
        for name, grad in _stacked(grads).items():
            group = groups[name]
            rotated = _rotated(grad, group["bases"])
            mean = b1 * group["mean"] + (1 - b1) * rotated
            square = b2 * group["square"] + (1 - b2) * rotated**2
            adam = mean / (1 - b1**count) / (jnp.sqrt(square / (1 - b2**count)) + eps)
            directions[name] = _rotated(adam, {a: q.mT for a, q in group["bases"].items()})
            if whiten:
                new = _whitened_covariances(rotated, group["covariances"])
            else:
                new = {axis: _covariance(grad, int(axis)) for axis in group["bases"]}
            covariances = optax.incremental_update(new, group["covariances"], 1 - b2)
            moved[name] = group | {"mean": mean, "square": square, "covariances": covariances}
        return _unstacked(directions, grads), {"count": count, "groups": moved}

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def _new_group(stack: jax.Array, longest_axis: int) -> Any:
    axes = range(1, stack.ndim) if stack.ndim > 2 else ()
    bases = {
        str(axis): jnp.tile(jnp.eye(stack.shape[axis]), (len(stack), 1, 1))
        for axis in axes
        if 1 < stack.shape[axis] <= longest_axis
    }
    zeros, covariances = jnp.zeros_like(stack), optax.tree.zeros_like(bases)
    return {"mean": zeros, "square": zeros, "bases": bases, "covariances": covariances}


def _in_new_bases(group: Any, whiten: bool) -> Any:
    """Adam's moments turn with the bases, the second as if the old basis had no correlations."""
    bases = {axis: _eigenvectors(x) for axis, x in group["covariances"].items()}
    if whiten:  # These covariances are kept in the bases, and so turn too.
        turns, bases = bases, jax.tree.map(_turned, group["bases"], bases)
        covariances = jax.tree.map(lambda q, x: q.mT @ x @ q, turns, group["covariances"])
        group = group | {"covariances": covariances}
    else:
        turns = {axis: group["bases"][axis].mT @ basis for axis, basis in bases.items()}
    mean = _rotated(group["mean"], turns)
    square = _rotated(group["square"], jax.tree.map(jnp.square, turns))
    return group | {"mean": mean, "square": square, "bases": bases}


def _turned(basis: jax.Array, turn: jax.Array) -> jax.Array:
    """A step of Newton and Schulz keeps rounding from adding up over a long run."""
    basis @= turn
    return 1.5 * basis - 0.5 * basis @ (basis.mT @ basis)


def _whitened_covariances(rotated: jax.Array, past: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """In the bases, the past covariances are close enough to their diagonals."""
    deviations = {}
    for axis, covariance in past.items():
        variance = jnp.abs(jnp.diagonal(covariance, axis1=1, axis2=2))
        mean = variance.mean(axis=1, keepdims=True)
        deviations[axis] = jnp.sqrt(jnp.where(mean > 0, variance / mean, 1) + _LEAST_VARIANCE)
        others = [other for other in range(1, rotated.ndim) if other != int(axis)]
        rotated *= jnp.expand_dims(1 / deviations[axis], others)
    rotated = jax.lax.optimization_barrier(rotated)
    return {
        axis: _covariance(rotated, int(axis)) * deviation[:, None] * deviation[..., None]
        for axis, deviation in deviations.items()
    }


def _eigenvectors(covariances: jax.Array) -> jax.Array:
    # Squared gradients can be so small that the solver's own squares underflow.
    largest = jnp.abs(covariances).max(axis=(1, 2), keepdims=True)
    scaled = covariances / jnp.where(largest > 0, largest, 1)
    return jax.lax.platform_dependent(
        scaled,
        # A batched call waits for XLA's thread pool from within it, and two at once can deadlock.
        cpu=lambda stack: jax.lax.map(lambda matrix: jnp.linalg.eigh(matrix)[1], stack),
        default=lambda stack: jnp.linalg.eigh(stack)[1],
    )


def _rotated(stack: jax.Array, matrices: dict[str, jax.Array]) -> jax.Array:
    """No form transposes the stack, which on a CPU would take longer than the products do."""
    for axis, matrix in matrices.items():
        folded = _around(stack, int(axis))
        if int(axis) == stack.ndim - 1:
            folded = folded[..., 0] @ matrix
        elif len(matrix[0]) <= _LONGEST_UNROLLED:
            rows = matrix[:, None, :, :, None]
            terms = [folded[:, :, i, None] * rows[:, :, i] for i in range(len(matrix[0]))]
            folded = sum(terms[1:], terms[0])
        else:
            turn = jnp.broadcast_to(matrix.mT[:, None], (*folded.shape[:2], *matrix.shape[1:]))
            folded = turn @ folded
        stack = folded.reshape(stack.shape)
    return stack


def _covariance(stack: jax.Array, axis: int) -> jax.Array:
    folded = _around(stack, axis)
    if axis == stack.ndim - 1:
        return folded[..., 0].mT @ folded[..., 0]
    return jnp.sum(folded @ folded.mT, axis=1)


def _around(stack: jax.Array, axis: int) -> jax.Array:
    """Reshapes to [array, the axes before, this axis, the axes after]."""
    return stack.reshape(len(stack), math.prod(stack.shape[1:axis]), stack.shape[axis], -1)


def _stacked(tree: Any) -> dict[str, jax.Array]:
    """Arrays of one shape share their operations, so that the program stays short."""
    groups = collections.defaultdict(list)
    for x in jax.tree.leaves(tree):
        groups[_shape_name(x)].append(x)
    return {name: jnp.stack(arrays) for name, arrays in groups.items()}


def _unstacked(stacks: dict[str, jax.Array], like: Any) -> Any:
    """Behind the barrier, arrays of one shape share the compiled code of their updates."""
    remaining = {
        name: iter(jax.lax.optimization_barrier(jnp.unstack(stack)))
        for name, stack in stacks.items()
    }
    return jax.tree.map(lambda x: next(remaining[_shape_name(x)]), like)


def _shape_name(x: Any) -> str:
    return "x".join(map(str, x.shape)) or "scalar"
