"""Keeps the devices fed with steps, and keeps the time."""

import time
from collections.abc import Iterator

import jax
import numpy as np

from vdm.data.source import Columns
from vdm.tasks.task import Average
from vdm.training import devices
from vdm.training.programs import Carry, Program
from vdm.training.state import TrainState

# Signals and progress are attended to between calls, so a call shouldn't take much longer.
_SECONDS_PER_CALL = 10


class Trainer:
    """Runs one call ahead of the devices: they never wait for the host, and the queue stays short.

    Attributes:
      step: The step that the calls made so far will reach.
      finished_step: The step that the devices are known to have reached.
      seconds: The time that the finished steps took, waiting for data included.
      data_seconds: The time that the host waited for batches.
    """

    def __init__(self, program: Program, state: TrainState, batches: Iterator[Columns]) -> None:
        self._program, self._batches = program, batches
        self._carry = Carry(devices.replicate(state), program.no_metrics())
        program.compile(self._carry)
        self.first_step = self.step = self.finished_step = int(state.step)
        self.seconds = self.data_seconds = 0.0
        self._running: jax.Array | None = None
        self._clock = 0.0

    @property
    def state(self) -> TrainState:
        """On the devices, and valid until the next `advance`."""
        return self._carry.state

    @property
    def seconds_per_step(self) -> float | None:
        steps = self.finished_step - self.first_step
        return self.seconds / steps if steps else None

    def advance(self, most: int) -> None:
        """Starts one call of at most `most` steps, and waits for the call before it."""
        started = time.perf_counter()
        if self._running is None:
            self._clock = started
        pace = self.seconds_per_step or _SECONDS_PER_CALL
        count = min(most, self._program.capacity, max(1, int(_SECONDS_PER_CALL / pace)))
        batches = [next(self._batches) for _ in range(count)]
        self.data_seconds += time.perf_counter() - started

        self._carry, done = self._program(self._carry, self._program.stage(batches))
        self.wait()
        self._running = done
        self.step += count
        if pace >= _SECONDS_PER_CALL:
            # The pace is unknown yet, or so slow that running ahead would only delay the news.
            self.wait()

    def wait(self) -> None:
        if self._running is not None:
            self._running.block_until_ready()
            now = time.perf_counter()
            self.seconds += now - self._clock
            self._running, self._clock, self.finished_step = None, now, self.step

    def metrics(self) -> dict[str, Average]:
        """The sums since `reset_metrics`, on the host."""
        self.wait()
        return jax.tree.map(np.float64, devices.first(self._carry.metrics))

    def reset_metrics(self) -> None:
        self._carry = self._carry._replace(metrics=self._program.no_metrics())
