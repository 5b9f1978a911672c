"""Decides, on the device, which steps count and when a run has gone wrong."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from vdm.tasks.task import Average, Tree


class Fault(enum.IntEnum):
    NONE = 0
    LOSS = 1
    GRADIENT = 2
    WEIGHTS = 3
    COLLAPSE = 4


class Health(NamedTuple):
    skipped: Any  # steps passed over in the whole run
    streak: Any  # bad steps in a row, up to the present one
    fault: Any  # what was wrong with the first of them


@dataclasses.dataclass(frozen=True)
class Guard:
    """Skips bad steps, and counts them.

    After `limit` bad steps in a row no step counts any more, so that the run's fate doesn't depend
    on when the host happens to look.
    """

    limit: int
    zero_loss: float

    def init(self) -> Health:
        return Health(*jnp.zeros(3, jnp.int32))

    def find_fault(self, loss: Average, grad_norm: jax.Array, new_params: Tree) -> jax.Array:
        finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(new_params)])
        found = {
            Fault.LOSS: ~jnp.isfinite(loss.total),
            Fault.GRADIENT: ~jnp.isfinite(grad_norm),
            Fault.WEIGHTS: ~finite.all(),
            Fault.COLLAPSE: jnp.abs(loss.total) < self.zero_loss * loss.count,
        }
        return jnp.select(list(found.values()), [int(fault) for fault in found], int(Fault.NONE))

    def update(self, health: Health, fault: jax.Array) -> tuple[jax.Array, Health]:
        """Whether the step counts, and the health after it."""
        is_halted = health.streak >= self.limit
        is_finite = (fault == int(Fault.NONE)) | (fault == int(Fault.COLLAPSE))
        is_accepted = is_finite & ~is_halted
        streak = jnp.where(is_halted | (fault != int(Fault.NONE)), health.streak + 1, 0)
        first_fault = jnp.where(streak > 1, health.fault, fault.astype(jnp.int32))
        return is_accepted, Health(health.skipped + ~is_accepted, streak, first_fault)
