"""Counts a step's FLOPs, and fits it to the memory.

The means are gradient accumulation, and gradient checkpointing, which JAX calls `remat`.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax

from vdm.errors import UserError
from vdm.io.logs import log
from vdm.nets import kernels
from vdm.runtime import cost, devices
from vdm.runtime.memory import GB
from vdm.runtime.sharding import Sharding
from vdm.tasks.task import Average, batch_spec
from vdm.training.step import Sums, TrainStep

# Below this many examples at a time, recomputing costs less than such small products do.
_SMALLEST_EFFICIENT = 4
# A backend's own kernels take less than this many times the memory of the plain ones.
_MOST_KERNEL_OVERHEAD = 8
_MOST_OVER_AN_EVEN_SHARE = 2


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a step is laid out.

    Attributes:
      memory_bytes: An estimate for one device.
      flops_per_step: Over all devices, without what rematerialisation computes again.
      update_flops: The optimiser's part of those.
      sum_shapes, metric_shapes: Of what `TrainStep.sums` and `TrainStep.update` return.
      reads_ema: The loss does, so a sharded one must be gathered too.
    """

    sharding: Sharding
    micro_batches: int
    remat: bool
    memory_bytes: float
    flops_per_step: int
    update_flops: int
    sum_shapes: Sums
    metric_shapes: dict[str, Average]
    reads_ema: bool


def plan_training(
    step: TrainStep,
    sharding: Sharding,
    budget: float,
    micro_batches: int,
    remat: str,
    is_exact: bool = True,
) -> Plan:
    """Chooses the fewest micro-batches that fit, with remat only where they would be tiny without.

    `micro_batches` other than 0 and `remat` other than 'auto' are taken as they are. Unless
    `is_exact`, a step that fits with ease isn't traced again to estimate its memory.
    """
    share = step.batch_size // devices.count()
    state, batch = step.shapes, batch_spec(step.task, share)
    # A micro-batch's gradient is added to the sum of those before.
    fixed = least_bytes(step, sharding) + sharding.bytes_per_device(state.params)

    def trace(remat: bool) -> tuple[Any, Any]:
        sums = functools.partial(step.sums, first_place=0, remat=remat)
        return jax.make_jaxpr(sums, return_shape=True)(state, batch)

    with kernels.traced_for("plain"):
        plain, sums = trace(False)
    if step.precision not in cost.dtypes(plain):
        raise UserError(
            f"training.precision is {step.precision}, but the loss never uses that type. Your own "
            "network gets it in a field named dtype, and your own task as context.dtype."
        )
    inputs, _ = jax.tree.unflatten(jax.tree.structure((state, batch)), plain.jaxpr.invars)
    read = {id(var) for equation in plain.eqns for var in equation.invars}
    reads_ema = any(id(var) in read for var in jax.tree.leaves(inputs.emas["ema"]))
    fixed += cost.tree_bytes(state.params) if reads_ema and sharding.is_sharded else 0
    update, (_, metrics) = jax.make_jaxpr(step.update, return_shape=True)(state, sums)
    update_flops = cost.flops(update)
    flops = devices.count() * cost.flops(plain) + update_flops

    def fit(jaxpr: Any, remat: bool) -> Plan:
        activations = cost.peak_bytes(jaxpr)
        choices = [micro_batches] if micro_batches else _divisors(share)
        count = next((n for n in choices if fixed + activations / n <= budget), choices[-1])
        needed = fixed + activations / count
        return Plan(sharding, count, remat, needed, flops, update_flops, sums, metrics, reads_ema)

    fits_easily = fixed + _MOST_KERNEL_OVERHEAD * cost.peak_bytes(plain) <= budget
    if fits_easily and not (is_exact or micro_batches > 1 or remat == "always"):
        return fit(plain, False)
    plan = fit(trace(remat == "always")[0], remat == "always")
    is_tiny = not micro_batches and share // plan.micro_batches < min(share, _SMALLEST_EFFICIENT)
    if remat == "auto" and (is_tiny or plan.memory_bytes > budget):
        return fit(trace(True)[0], True)
    return plan


def least_bytes(step: TrainStep, sharding: Sharding) -> int:
    """Returns what a device needs for its state, the gathered weights and one gradient."""
    gathered = cost.tree_bytes(step.variable_shapes) if sharding.is_sharded else 0
    return sharding.bytes_per_device(step.shapes) + gathered + cost.tree_bytes(step.shapes.params)


def packed_flops(step: TrainStep, plan: Plan, shares: Mapping[int, float]) -> int:
    """Returns the FLOPs of a mean step, given how often it is packed into each number of rows."""
    packs = devices.count() * plan.micro_batches

    def of_packs(rows: int) -> int:
        sums = functools.partial(step.sums, first_place=0, remat=False)
        batch = batch_spec(step.task, step.batch_size // packs, rows)
        with kernels.traced_for("plain"):
            return packs * cost.flops(jax.make_jaxpr(sums)(step.shapes, batch))

    return round(plan.update_flops + sum(share * of_packs(rows) for rows, share in shares.items()))


def explain(step: TrainStep, plan: Plan, budget: float) -> None:
    """Logs what was done to fit the memory, if anything."""
    if plan.sharding.is_sharded:
        share = plan.sharding.bytes_per_device(step.shapes) / cost.tree_bytes(step.shapes)
        size = plan.sharding.group_size
        log.info(f"Sharding: in groups of {size} devices, each holds {share:.1%} of the state")
        if share * size > _MOST_OVER_AN_EVEN_SHARE:
            log.warning(
                f"Many arrays have no axis that divides by {size}, and so stay whole. A smaller "
                "training.fsdp_devices may divide more of them."
            )
    measures = []
    if plan.micro_batches > 1:
        size = step.batch_size // devices.count() // plan.micro_batches
        measures.append(f"accumulating gradients over {plan.micro_batches} micro-batches of {size}")
    if plan.remat:
        measures.append("rematerialising each block")
    needed = f"about {plan.memory_bytes / GB:.2g} GB a device"
    if measures:
        log.info(f"Memory: {' and '.join(measures)}, in {needed}. The gradient is the same.")
    if plan.memory_bytes > budget:
        may_shard = devices.count() > 1 and not plan.sharding.is_sharded
        mend = "set training.sharding=fsdp" if may_shard else "make the model smaller"
        log.warning(
            f"A step needs {needed}, more than the {budget / GB:.2g} GB of training.memory_gb. If "
            f"memory runs out, {mend}."
        )


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
