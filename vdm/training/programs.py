"""The step, compiled for the devices.

Each device computes the sums of its own examples inside `shard_map`. The update is plain `jit`,
which divides it as the state is divided, so that any optimiser works under any sharding.

An accelerator loops over steps and micro-batches by itself. On the CPU the host runs both loops,
because XLA's CPU backend runs a convolution's backward pass about 30 times slower inside a loop.
"""

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from vdm.data.source import Columns
from vdm.nets import kernels
from vdm.runs.checkpoints import Arrays, arrays_of, filled
from vdm.runtime import cost, devices, hosts, sharding, signals
from vdm.runtime.devices import AXES, BY_DEVICE, WHOLE
from vdm.tasks.task import Average, Batch, batch_spec
from vdm.training.planning import Plan
from vdm.training.step import Sums, TrainState, TrainStep

_MOST_BATCH_BYTES_PER_CALL = 64e6
# The CPU's default order of operations recomputes every block early, and so saves no memory.
_CPU_REMAT_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class Carry(NamedTuple):
    """What stays on the devices, and is donated from each call to the next."""

    state: TrainState
    metrics: dict[str, Average]  # summed since they were last read

    def arrays(self) -> Arrays:
        """Returns it as a checkpoint holds it."""
        sums = {("metrics", *path): x for path, x in arrays_of(self.metrics).items()}
        return arrays_of(self.state) | sums

    def with_arrays(self, arrays: Arrays) -> "Carry":
        state = {path: x for path, x in arrays.items() if path[0] != "metrics"}
        sums = {path[1:]: x for path, x in arrays.items() if path[0] == "metrics"}
        return Carry(filled(self.state, state), filled(self.metrics, sums))


class Program(abc.ABC):
    """Takes up to `capacity` steps in a call.

    Attributes:
      shapes: Of the carry, each with its sharding.
    """

    capacity = 1

    def __init__(self, train_step: TrainStep, plan: Plan, deterministic: bool) -> None:
        self._train_step, self._plan, self.sharding = train_step, plan, plan.sharding
        self._share = train_step.batch_size // devices.count()
        self._micro_size = self._share // plan.micro_batches
        self._options = devices.compiler_options(deterministic)
        self._options |= _CPU_REMAT_OPTIONS if plan.remat and devices.is_cpu() else {}
        # As a function of its own, it rounds alike whatever else the step computes from its result.
        self._sums = jax.jit(functools.partial(train_step.sums, remat=plan.remat))

        state, grads = train_step.shapes, plan.sum_shapes.grads
        self.shapes = Carry(self.sharding.shapes(state), self._shapes(plan.metric_shapes, WHOLE))
        self._state_specs = self.sharding.specs(state)
        self._total_specs = Sums._make([self.sharding.specs(grads), WHOLE, WHOLE])
        self._own_sum_shapes = plan.sum_shapes._replace(grads=self.sharding.shard_shapes(grads))

    def no_metrics(self) -> dict[str, Average]:
        return devices.put(_zeros(self.shapes.metrics), self.shapes.metrics)

    def blank_batch(self, rows: int = 0) -> Columns:
        """Returns this host's part of a batch of zeros."""
        return _zeros(batch_spec(self._train_step.task, self._share * devices.local_count(), rows))

    def compile(self, packed_rows: Iterable[int] = (0,)) -> list[Any]:
        """Compiles ahead of time, so that no step's time includes it, and returns the executables.

        A packed batch of another shape than these is compiled when it comes.
        """
        calls = [call for rows in packed_rows for call in self.calls(rows)]
        return [function.executable(*arguments) for function, arguments in calls]

    @abc.abstractmethod
    def calls(self, rows: int = 0) -> list[tuple[devices.Compiled, tuple[Any, ...]]]:
        """Returns the functions that a step calls, each with the shapes of its arguments."""

    @abc.abstractmethod
    def stage(self, batches: Sequence[Columns]) -> Any:
        """Sends this host's part of the batches of one call to its devices."""

    @abc.abstractmethod
    def __call__(self, carry: Carry, staged: Any) -> tuple[Carry, jax.Array]:
        """Starts one step per batch. Gives the carry, and its streak of bad steps once more."""

    def _compiled(self, function: Callable[..., Any], result: Any) -> devices.Compiled:
        """`result` has the shapes that it returns. The first argument is donated."""
        jitted = jax.jit(function, out_shardings=sharding.of(result), donate_argnums=0)
        return devices.Compiled(jitted, self._options)

    def _shapes(self, tree: Any, spec: Any) -> Any:
        return devices.shapes(tree, spec, self.sharding.group_size)

    def _with_whole_model(self, state: TrainState) -> TrainState:
        """Inside `shard_map`: returns the state with the weights gathered."""
        shapes = self._train_step.variable_shapes
        whole = self.sharding.all_gather(state.variables(), shapes)
        if self._plan.reads_ema:
            ema = self.sharding.all_gather(state.emas["ema"], shapes.params)
            state = state.replace(emas=state.emas | {"ema": ema})
        return state.replace(params=whole.params, frozen=whole.frozen, stats=whole.stats)

    def _micro_sums(self, state: TrainState, batch: Batch, number: Any) -> Sums:
        """Inside `shard_map`: returns one micro-batch's sums, with this device's shard of them."""
        first_place = devices.index() * self._share + number * self._micro_size
        sums = self._sums(state, batch, first_place)
        return sums._replace(grads=self.sharding.reduce_scatter(sums.grads))

    def _total(self, sums: Sums) -> Sums:
        """Inside `shard_map`: returns the sums over all devices."""
        grads = self.sharding.all_reduce(sums.grads, self._plan.sum_shapes.grads)
        return Sums(grads, *jax.lax.psum((sums.metrics, sums.stats), AXES))

    def _update(self, carry: Carry, total: Sums) -> Carry:
        state, metrics = self._train_step.update(carry.state, total)
        return Carry(state, optax.tree.add(carry.metrics, metrics))

    def _by_micro_batch(self, batch: Columns) -> Columns:
        """Reshapes [this host's examples, …] to [device, micro-batch, example, …]."""
        layout = (devices.local_count(), self._plan.micro_batches, self._micro_size)
        return {name: x.reshape(*layout, *x.shape[1:]) for name, x in batch.items()}

    def _scatter(self, tree: Any) -> Any:
        return devices.scatter(tree, self.sharding.group_size)

    def _number(self, number: int) -> jax.Array:
        value = np.int32(number)
        return devices.put(value, self._shapes(value, WHOLE))


class WholeSteps(Program):
    """One call takes whole steps. Their number is traced, so that any number shares one program."""

    def __init__(
        self, train_step: TrainStep, plan: Plan, deterministic: bool, capacity: int
    ) -> None:
        super().__init__(train_step, plan, deterministic)
        self.capacity = capacity
        self._call = self._compiled(self._steps, (self.shapes, self.shapes.state.health.streak))

    def calls(self, rows: int = 0) -> list[tuple[devices.Compiled, tuple[Any, ...]]]:
        batches, count = self.stage([self.blank_batch(rows)])
        arguments = (self.shapes, self._shapes(batches, BY_DEVICE), self._shapes(count, WHOLE))
        return [(self._call, arguments)]

    def __call__(self, carry: Carry, staged: Any) -> tuple[Carry, jax.Array]:
        return self._call(carry, *staged)

    def stage(self, batches: Sequence[Columns]) -> Any:
        padded = [*batches, *[batches[-1]] * (self.capacity - len(batches))]
        stacked = jax.tree.map(lambda *x: np.stack(x, axis=1), *map(self._by_micro_batch, padded))
        return self._scatter(stacked), self._number(len(batches))

    def _steps(self, carry: Carry, batches: Batch, count: jax.Array) -> tuple[Carry, jax.Array]:
        total = self.sharding.shard_map(
            self._device_sums, (self._state_specs, BY_DEVICE, WHOLE), self._total_specs
        )

        def step(i: Any, carry: Carry) -> Carry:
            return self._update(carry, total(carry.state, batches, i))

        carry = jax.lax.fori_loop(0, count, step, carry) if _loops_on_device() else step(0, carry)
        return carry, carry.state.health.streak

    def _device_sums(self, state: TrainState, batches: Batch, step: jax.Array) -> Sums:
        """Returns a step's sums, with any gradient accumulation in a loop on the device."""
        # The barrier keeps the capacity, which follows the intervals, out of the step's code.
        batch = jax.lax.optimization_barrier(_entry(_entry(batches, 0), step))
        state = self._with_whole_model(state)
        if self._plan.micro_batches == 1:
            return self._total(self._micro_sums(state, _entry(batch, 0), 0))

        def add(i: jax.Array, sums: Sums) -> Sums:
            return optax.tree.add(sums, self._micro_sums(state, _entry(batch, i), i))

        zeros = optax.tree.zeros_like(self._own_sum_shapes)
        return self._total(jax.lax.fori_loop(0, self._plan.micro_batches, add, zeros))


class MicroBatchCalls(Program):
    """Gradient accumulation from the host: one call per micro-batch, and one for the update.

    Between the calls, the sums have a first axis with an entry for each device.
    """

    def __init__(self, train_step: TrainStep, plan: Plan, deterministic: bool) -> None:
        super().__init__(train_step, plan, deterministic)
        self._sum_shapes = self._shapes(self._for_each(devices.count()), BY_DEVICE)
        specs = (BY_DEVICE, self._state_specs, BY_DEVICE, WHOLE)
        add = self.sharding.shard_map(self._add_on_device, specs, BY_DEVICE)
        self._add = self._compiled(add, self._sum_shapes)
        self._finish = self._compiled(self._updated, (self.shapes, self.shapes.state.health.streak))

    def calls(self, rows: int = 0) -> list[tuple[devices.Compiled, tuple[Any, ...]]]:
        batch, number = self.stage([self.blank_batch(rows)])[0]
        piece = (self._shapes(batch, BY_DEVICE), self._shapes(number, WHOLE))
        return [
            (self._add, (self._sum_shapes, self.shapes.state, *piece)),
            (self._finish, (self.shapes, self._sum_shapes)),
        ]

    def __call__(self, carry: Carry, staged: Any) -> tuple[Carry, jax.Array]:
        sums = self._scatter(_zeros(self._for_each(devices.local_count())))
        for piece in staged:
            signals.check()  # Such a step can take minutes, and the carry is still whole.
            # Calls that queue up would each hold their own activations.
            sums = jax.block_until_ready(self._add(sums, carry.state, *piece))
        return self._finish(carry, sums)

    def stage(self, batches: Sequence[Columns]) -> Any:
        (batch,) = map(self._by_micro_batch, batches)
        return [
            (self._scatter({name: x[:, i] for name, x in batch.items()}), self._number(i))
            for i in range(self._plan.micro_batches)
        ]

    def _add_on_device(
        self, sums: Sums, state: TrainState, batch: Batch, number: jax.Array
    ) -> Sums:
        more = self._micro_sums(self._with_whole_model(state), _entry(batch, 0), number)
        return optax.tree.add(sums, more)

    def _updated(self, carry: Carry, sums: Sums) -> tuple[Carry, jax.Array]:
        total = self.sharding.shard_map(
            lambda sums: self._total(_entry(sums, 0)), (BY_DEVICE,), self._total_specs
        )
        carry = self._update(carry, total(sums))
        return carry, carry.state.health.streak

    def _for_each(self, count: int) -> Sums:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), self._own_sum_shapes
        )


def choose_program(
    train_step: TrainStep, plan: Plan, deterministic: bool, most_steps: int
) -> Program:
    if _loops_on_device():
        batch_bytes = cost.tree_bytes(
            batch_spec(train_step.task, train_step.batch_size // hosts.count())
        )
        fitting = max(1, int(_MOST_BATCH_BYTES_PER_CALL // batch_bytes))
        # Packed batches differ in shape, and so can't be stacked.
        capacity = 1 if train_step.task.packing else min(most_steps, fitting)
        return WholeSteps(train_step, plan, deterministic, capacity)
    if plan.micro_batches == 1:
        return WholeSteps(train_step, plan, deterministic, 1)
    return MicroBatchCalls(train_step, plan, deterministic)


def _loops_on_device() -> bool:
    return kernels.backend() in ("gpu", "tpu")


def _entry(tree: Any, i: Any) -> Any:
    return jax.tree.map(lambda x: x[i], tree)


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
