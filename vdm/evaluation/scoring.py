"""Runs a task's loss over examples, and keeps each example's result."""

import functools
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
        self._for_rows = functools.cache(
            lambda _: devices.Parallel(self._score_on_device, deterministic=deterministic)
        )

    def __call__(
        self, variables: Variables, split: Split, draws: Draws, seed: int
    ) -> dict[str, Average]:
        """The loss and the metrics of every draw, in float64. `variables` are on the devices."""
        count, size, packing = len(draws.row), self._batch_size, self._task.packing
        # The last batch is filled up with its last draw, and the filling is cut off below.
        numbers, rows = np.arange(count + -count % size).reshape(-1, size), 0
        if packing:
            sizes = split.column("sizes")[draws.row[np.minimum(numbers, count - 1)]]
            places, needs = zip(*(packing.arrange(x, devices.count()) for x in sizes), strict=True)
            numbers, rows = np.take_along_axis(numbers, np.array(places), axis=1), max(needs)
        seeds, results = devices.replicate(np.int32(seed)), []
        with progress("Evaluating", count, "draws") as bar:
            for chosen in np.minimum(numbers, count - 1)[:, hosts.part(size)]:
                signals.check()
                some = Draws(*(field[chosen].astype(np.int32) for field in draws))
                batch = split[some.row]
                if packing:
                    batch = packing.pack(batch, chosen, size // devices.count(), rows)
                inputs = devices.scatter((batch, some))
                results.append(self._for_rows(rows)(variables, *inputs, seeds))
                # Fetching one batch behind keeps the devices busy.
                if len(results) > 1:
                    results[-2] = devices.gather(results[-2])
                    bar.advance(size)
            results[-1] = devices.gather(results[-1])
        in_order = np.argsort(numbers.ravel())[:count]
        return jax.tree.map(lambda *x: np.concatenate(x, dtype=np.float64)[in_order], *results)

    def _score_on_device(
        self, variables: Variables, batch: Batch, draws: Draws, seed: jax.Array
    ) -> dict[str, Average]:
        def randomness(draw: Draws) -> tuple[jax.Array, jax.Array]:
            key = jax.random.fold_in(stream_key(seed, Stream.EVALUATION), draw.group)
            key = jax.random.fold_in(key, draw.repeat)
            return noise.stratified(key, draw.place, draw.group_size)

        context = Context(*jax.vmap(randomness)(draws))
        return averages(self._task, self._task.loss(variables, batch, context), context)
