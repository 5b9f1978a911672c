"""The step, compiled for the devices.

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
from vdm.runs.checkpoints import Arrays, arrays_of, filled
from vdm.runtime import cost, devices, hosts, signals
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
    """Takes up to `capacity` steps in a call."""

    capacity = 1

    def __init__(self, train_step: TrainStep, plan: Plan, deterministic: bool) -> None:
        self._train_step, self._plan, self._deterministic = train_step, plan, deterministic
        self._share = train_step.batch_size // devices.count()
        self._micro_size = self._share // plan.micro_batches
        # As a function of its own, it rounds alike whatever else the step computes from its result.
        self._sums = jax.jit(functools.partial(train_step.sums, remat=plan.remat))
        self._executables: dict[Any, Any] = {}

    def blank_carry(self) -> Carry:
        """Returns the shapes of the state, with metrics that are zero."""
        return Carry(self._train_step.shapes, _zeros(self._plan.metric_shapes))

    def compile(self, packed_rows: Iterable[int] = (0,)) -> None:
        """Compiles ahead of time, so that no step's time includes it.

        A packed batch of another shape than these is compiled when it comes.
        """
        carry = devices.on_all_devices(self.blank_carry())
        for rows in packed_rows:
            self._compile_for(carry, self.stage([self._blank_batch(rows)]))

    @abc.abstractmethod
    def _compile_for(self, carry: Carry, staged: Any) -> Any: ...

    @abc.abstractmethod
    def stage(self, batches: Sequence[Columns]) -> Any:
        """Sends this host's part of the batches of one call to its devices."""

    @abc.abstractmethod
    def __call__(self, carry: Carry, staged: Any) -> tuple[Carry, jax.Array]:
        """Starts one step per batch. Gives the carry, and its streak of bad steps once more."""

    def _compiled(self, function: Callable[..., Any], batch: Batch, *arguments: Any) -> Any:
        """Compiles `function` once for each shape of `batch`. The first argument is donated."""
        key = (function, *(x.shape for x in jax.tree.leaves(batch)))
        if key not in self._executables:
            options = _CPU_REMAT_OPTIONS if self._plan.remat and devices.is_cpu() else None
            self._executables[key] = devices.Parallel(
                function, donate=(0,), deterministic=self._deterministic, options=options
            )
            self._executables[key].compile(*arguments)
        return self._executables[key]

    def _micro_sums(self, state: TrainState, batch: Batch, number: Any) -> Sums:
        first_place = devices.index() * self._share + number * self._micro_size
        return self._sums(state, batch, first_place)

    def _update(self, carry: Carry, sums: Sums) -> Carry:
        state, metrics = self._train_step.update(carry.state, devices.add_over_devices(sums))
        return Carry(state, optax.tree.add(carry.metrics, metrics))

    def _by_micro_batch(self, batch: Columns) -> Columns:
        """Reshapes [this host's examples, …] to [device, micro-batch, example, …]."""
        layout = (devices.local_count(), self._plan.micro_batches, self._micro_size)
        return {name: x.reshape(*layout, *x.shape[1:]) for name, x in batch.items()}

    def _blank_batch(self, rows: int = 0) -> Columns:
        return _zeros(batch_spec(self._train_step.task, self._share * devices.local_count(), rows))


class WholeSteps(Program):
    """One call takes whole steps. Their number is traced, so that any number shares one program."""

    def __init__(
        self, train_step: TrainStep, plan: Plan, deterministic: bool, capacity: int
    ) -> None:
        super().__init__(train_step, plan, deterministic)
        self.capacity = capacity

    def _compile_for(self, carry: Carry, staged: Any) -> Any:
        return self._compiled(self._steps, staged[0], carry, *staged)

    def __call__(self, carry: Carry, staged: Any) -> tuple[Carry, jax.Array]:
        return self._compile_for(carry, staged)(carry, *staged)

    def stage(self, batches: Sequence[Columns]) -> Any:
        padded = [*batches, *[batches[-1]] * (self.capacity - len(batches))]
        stacked = jax.tree.map(lambda *x: np.stack(x, axis=1), *map(self._by_micro_batch, padded))
        return devices.put((stacked, _for_each_device(len(batches))))

    def _steps(self, carry: Carry, batches: Batch, count: jax.Array) -> tuple[Carry, jax.Array]:
        def step(i: Any, carry: Carry) -> Carry:
            # The barrier keeps the capacity, which follows the intervals, out of the step's code.
            batch = jax.lax.optimization_barrier(_entry(batches, i))
            return self._update(carry, self._device_sums(carry.state, batch))

        carry = jax.lax.fori_loop(0, count, step, carry) if _loops_on_device() else step(0, carry)
        return carry, carry.state.health.streak

    def _device_sums(self, state: TrainState, batch: Batch) -> Sums:
        if self._plan.micro_batches == 1:
            return self._micro_sums(state, _entry(batch, 0), 0)

        def add(i: jax.Array, sums: Sums) -> Sums:
            return optax.tree.add(sums, self._micro_sums(state, _entry(batch, i), i))

        zeros = optax.tree.zeros_like(self._plan.sum_shapes)
        return jax.lax.fori_loop(0, self._plan.micro_batches, add, zeros)


class MicroBatchCalls(Program):
    """Gradient accumulation from the host: one call per micro-batch, and one for the update."""

    def _compile_for(self, carry: Carry, staged: Any) -> Any:
        sums, piece = self._no_sums(), staged[0]
        add = self._compiled(self._add, piece[0], sums, carry.state, *piece)
        return sums, add, self._compiled(self._finish, {}, carry, sums)

    def __call__(self, carry: Carry, staged: Any) -> tuple[Carry, jax.Array]:
        sums, add, finish = self._compile_for(carry, staged)
        for piece in staged:
            signals.check()  # such a step can take minutes, and the carry is still whole
            # Calls that queue up would each hold their own activations.
            sums = jax.block_until_ready(add(sums, carry.state, *piece))
        return finish(carry, sums)

    def _add(self, sums: Sums, state: TrainState, batch: Batch, number: jax.Array) -> Sums:
        return optax.tree.add(sums, self._micro_sums(state, batch, number))

    def _finish(self, carry: Carry, sums: Sums) -> tuple[Carry, jax.Array]:
        carry = self._update(carry, sums)
        return carry, carry.state.health.streak

    def stage(self, batches: Sequence[Columns]) -> Any:
        (batch,) = map(self._by_micro_batch, batches)
        pieces = [
            ({name: x[:, i] for name, x in batch.items()}, _for_each_device(i))
            for i in range(self._plan.micro_batches)
        ]
        return devices.put(pieces)

    def _no_sums(self) -> Sums:
        return devices.replicate(_zeros(self._plan.sum_shapes))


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


def _for_each_device(number: int) -> np.ndarray:
    return np.full(devices.local_count(), number, np.int32)


def _loops_on_device() -> bool:
    return not devices.is_cpu()


def _entry(batches: Batch, i: Any) -> Batch:
    return {name: x[i] for name, x in batches.items()}


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
