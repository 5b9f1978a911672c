"""Runs a task's loss over examples, and keeps each example's result."""

from typing import NamedTuple

import jax
import numpy as np

from vdm.data.dataset import Split
from vdm.diffusion import noise
from vdm.progress import progress
from vdm.streams import Stream, stream_key
from vdm.tasks.task import Average, Batch, Context, Task, Variables, averages
from vdm.training import devices, hosts, signals


class Draws(NamedTuple):
    """One entry per evaluation of an example. These alone fix its time and its noise.

    The draws with one `group` and `repeat` have evenly spread times.
    """

    row: np.ndarray
    group: np.ndarray
    repeat: np.ndarray
    place: np.ndarray
    group_size: np.ndarray


class Scorer:
    def __init__(self, task: Task, batch_size: int, deterministic: bool) -> None:
        self._task, self._batch_size = task, batch_size
        self._score = devices.Parallel(self._score_on_device, deterministic=deterministic)

    def __call__(
        self, variables: Variables, split: Split, draws: Draws, seed: int
    ) -> dict[str, Average]:
        """The loss and the metrics of every draw, in float64. `variables` are on the devices."""
        count = len(draws.row)
        seeds = devices.replicate(np.int32(seed))
        results = []
        with progress("Evaluating", count, "draws") as bar:
            for start in range(0, count, self._batch_size):
                signals.check()
                # The last batch is filled up with its last draw, and the filling is cut off below.
                chosen = np.minimum(np.arange(start, start + self._batch_size), count - 1)
                chosen = chosen[hosts.part(self._batch_size)]
                some = Draws(*(field[chosen].astype(np.int32) for field in draws))
                inputs = devices.scatter((split[some.row], some))
                results.append(self._score(variables, *inputs, seeds))
                # Fetching one batch behind keeps the devices busy.
                if len(results) > 1:
                    results[-2] = devices.gather(results[-2])
                    bar.advance(self._batch_size)
            results[-1] = devices.gather(results[-1])
        return jax.tree.map(lambda *x: np.concatenate(x, dtype=np.float64)[:count], *results)

    def _score_on_device(
        self, variables: Variables, batch: Batch, draws: Draws, seed: jax.Array
    ) -> dict[str, Average]:
        def randomness(draw: Draws) -> tuple[jax.Array, jax.Array]:
            key = jax.random.fold_in(stream_key(seed, Stream.EVALUATION), draw.group)
            key = jax.random.fold_in(key, draw.repeat)
            return noise.stratified(key, draw.place, draw.group_size)

        context = Context(*jax.vmap(randomness)(draws))
        return averages(self._task, self._task.loss(variables, batch, context), context)
