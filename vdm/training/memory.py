"""Fits the work to the memory: micro-batches and rematerialisation, chosen before compiling."""

import dataclasses
import functools
import resource
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from vdm.errors import UserError
from vdm.logs import log
from vdm.nets import kernels
from vdm.tasks.task import Context, Task, Variables, batch_spec
from vdm.training import cost, devices, hosts
from vdm.training.step import StepRule

GB = 1e9
# A CPU gains no speed from larger micro-batches, and compiling needs gigabytes of its own.
_CPU_SHARE, _CPU_MOST = 0.4, 4 * GB
_ACCELERATOR_SHARE = 0.85
# Below this many examples at a time, recomputing costs less than such small products do.
_SMALLEST_EFFICIENT = 4


@dataclasses.dataclass(frozen=True)
class Plan:
    micro_batches: int
    remat: bool
    memory_bytes: float  # an estimate, for one device
    flops_per_step: int  # over all devices, without what remat computes again
    update_flops: int = 0  # the optimiser's part of those


def budget_bytes(memory_gb: float) -> float:
    """What one device's arrays may take. It follows the machine's size and not its load, so that
    the same command gives the same layout, and with it the same bits. Hosts must share a layout, so
    the smallest counts."""
    return memory_gb * GB or -1e6 * hosts.most([-int(_own_budget_bytes() / 1e6)])[0]


def _own_budget_bytes() -> float:
    if devices.is_cpu():
        return min(_CPU_SHARE * _host_bytes(), _CPU_MOST) / devices.local_count()
    if stats := jax.local_devices()[0].memory_stats():
        return _ACCELERATOR_SHARE * stats["bytes_limit"]
    raise UserError("The device doesn't report its memory. Set --config.training.memory_gb.")


def plan_training(rule: StepRule, budget: float, micro_batches: int, remat: str) -> Plan:
    """The fewest micro-batches that fit, with remat only where they would be tiny without it.

    `micro_batches` other than 0 and `remat` other than 'auto' are taken as they are.
    """
    share = rule.batch_size // devices.count()
    state, batch = rule.shapes, batch_spec(rule.task, share)
    # Beside the state: a gradient, and the sum that it is added to.
    fixed = cost.tree_bytes(state) + 2 * cost.tree_bytes(state.params)

    def trace(remat: bool) -> tuple[Any, Any]:
        sums = functools.partial(rule.sums, first_place=0, remat=remat)
        return jax.make_jaxpr(sums, return_shape=True)(state, batch)

    with kernels.traced_for("plain"):
        plain, sums = trace(False)
    if rule.precision not in cost.dtypes(plain):
        raise UserError(
            f"training.precision is {rule.precision}, but the loss never uses that type. Your own "
            "network gets it in a field named dtype, and your own task as context.dtype."
        )
    update = jax.make_jaxpr(rule.update)(state, sums)
    flops = devices.count() * cost.flops(plain) + cost.flops(update)

    def fit(remat: bool) -> Plan:
        activations = cost.peak_bytes(trace(remat)[0])
        choices = [micro_batches] if micro_batches else _divisors(share)
        count = next((n for n in choices if fixed + activations / n <= budget), choices[-1])
        return Plan(count, remat, fixed + activations / count, flops, cost.flops(update))

    plan = fit(remat == "always")
    is_tiny = not micro_batches and share // plan.micro_batches < min(share, _SMALLEST_EFFICIENT)
    if remat == "auto" and (is_tiny or plan.memory_bytes > budget):
        return fit(True)
    return plan


def packed_flops(rule: StepRule, plan: Plan, shares: Mapping[int, float]) -> int:
    """Of a mean step, given how often it is packed into each number of rows."""
    packs = devices.count() * plan.micro_batches

    def of_packs(rows: int) -> int:
        sums = functools.partial(rule.sums, first_place=0, remat=False)
        batch = batch_spec(rule.task, rule.batch_size // packs, rows)
        with kernels.traced_for("plain"):
            return packs * cost.flops(jax.make_jaxpr(sums)(rule.shapes, batch))

    return round(plan.update_flops + sum(share * of_packs(rows) for rows, share in shares.items()))


def explain(plan: Plan, budget: float, batch_size: int) -> None:
    """Says what was done to fit the memory, if anything."""
    measures = []
    if plan.micro_batches > 1:
        size = batch_size // devices.count() // plan.micro_batches
        measures.append(f"accumulating gradients over {plan.micro_batches} micro-batches of {size}")
    if plan.remat:
        measures.append("rematerialising each block")
    needed = f"about {plan.memory_bytes / GB:.2g} GB a device"
    if measures:
        log.info(f"Memory: {' and '.join(measures)}, in {needed}. The gradient is the same.")
    if plan.memory_bytes > budget:
        log.warning(
            f"A step needs {needed}, more than the {budget / GB:.2g} GB of training.memory_gb. If "
            "memory runs out, make the model smaller."
        )


def _forward_batch_size(
    function: Callable[[Variables, int], Any], variables: Variables, wanted: int, budget: float
) -> int:
    """The global batch, of at most about `wanted`, at which `function(variables, size)` fits."""
    share = -(-wanted // devices.count())
    needed = cost.peak_bytes(jax.make_jaxpr(lambda v: function(v, share))(variables))
    # The training state may be resident too: weights, their EMA and Adam's two moments.
    room = max(budget - 4 * cost.tree_bytes(variables), needed / share)
    pieces = -(-needed // room) if needed else 1
    return devices.count() * int(-(-share // pieces))


def evaluation_batch_size(task: Task, variables: Variables, wanted: int, budget: float) -> int:
    def loss(variables: Variables, size: int) -> Any:
        batch = {name: jnp.zeros(x.shape, x.dtype) for name, x in batch_spec(task, size).items()}
        return task.loss(variables, batch, Context(_some_keys(size), jnp.zeros(size)))

    return _forward_batch_size(loss, variables, wanted, budget)


def sampling_batch_size(
    sample: Callable[[Variables, jax.Array], Any], variables: Variables, wanted: int, budget: float
) -> int:
    """`sample` is given one key for each sample."""
    return _forward_batch_size(
        lambda v, size: sample(v, _some_keys(size)), variables, wanted, budget
    )


def _some_keys(size: int) -> jax.Array:
    return jax.random.split(jax.random.key(0), size)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _host_bytes() -> int:
    """The machine's memory, or less where a container, Slurm or `ulimit -v` sets a limit."""
    limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
    limits += [int(text) for file in _cgroup_limit_files() if (text := file.read_text()) != "max\n"]
    return min(limit for limit in limits if limit > 0)


def _cgroup_limit_files() -> list[Path]:
    membership = Path("/proc/self/cgroup")
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in ("", "memory"):  # version 2, version 1
            name = "memory.limit_in_bytes" if controller else "memory.max"
            for level in (Path(group), *Path(group).parents):
                files.append(Path("/sys/fs/cgroup", controller, level.relative_to("/"), name))
    return [file for file in files if file.exists()]
