"""Runs a task's loss over examples, and keeps each example's result."""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from vdm.data.dataset import Split
from vdm.diffusion import noise
from vdm.evaluation.journal import Journal, Scores, joined, length
from vdm.logs import log
from vdm.progress import progress
from vdm.streams import Stream, stream_key
from vdm.tasks.task import Average, Batch, Context, Task, Variables, averages
from vdm.training import devices, hosts, memory, signals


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

    @classmethod
    def fitted(cls, training: ConfigDict, task: Task, shapes: Variables, wanted: int) -> "Scorer":
        """With batches that fit the memory, and that `wanted` draws fill."""
        wanted, budget = (
            min(wanted, training.batch_size_eval),
            memory.budget_bytes(training.memory_gb),
        )
        size = memory.evaluation_batch_size(task, shapes, wanted, budget)
        return cls(task, size, training.deterministic)

    def __call__(
        self,
        variables: Variables,
        split: Split,
        draws: Draws,
        seed: int,
        journal: Journal | None = None,
        title: str = "Evaluating",
    ) -> Scores:
        """The loss and the metrics of every draw, in float64. `variables` are on the devices."""
        results = journal.earlier() if journal else []
        count, done = len(draws.row), sum(map(length, results))
        if done:
            log.info(f"{title}: {done:,} of the {count:,} draws were done before")
        rest = Draws(*(field[done:] for field in draws))
        batches = self._batches(variables, split, rest, seed) if done < count else iter(())
        with progress(title, count, "draws", done) as bar:
            for batch in journal.recording(batches, done) if journal else batches:
                results.append(batch)
                bar.advance(length(batch))
        return joined(results)

    def _batches(
        self, variables: Variables, split: Split, draws: Draws, seed: int
    ) -> Iterator[Scores]:
        count, size, packing = len(draws.row), self._batch_size, self._task.packing
        # The last batch is filled up with its last draw, and the filling is cut off below.
        numbers, rows = np.arange(count + -count % size).reshape(-1, size), 0
        if packing:
            sizes = split.column("sizes")[draws.row[np.minimum(numbers, count - 1)]]
            places, needs = zip(*(packing.arrange(x, devices.count()) for x in sizes), strict=True)
            numbers, rows = np.take_along_axis(numbers, np.array(places), axis=1), max(needs)
        seeds = devices.replicate(np.int32(seed))

        def start(numbers: np.ndarray) -> Any:
            signals.check()
            chosen = np.minimum(numbers, count - 1)[hosts.part(size)]
            some = Draws(*(field[chosen].astype(np.int32) for field in draws))
            batch = split[some.row]
            if packing:
                batch = packing.pack(batch, chosen, size // devices.count(), rows)
            return self._for_rows(rows)(variables, *devices.scatter((batch, some)), seeds)

        # Fetching one batch behind keeps the devices busy.
        started = itertools.pairwise(itertools.chain(map(start, numbers), [None]))
        for own, (result, _) in zip(numbers, started, strict=True):
            in_order = np.argsort(own)[: np.sum(own < count)]
            yield jax.tree.map(operator.itemgetter(in_order), devices.gather(result))

    def _score_on_device(
        self, variables: Variables, batch: Batch, draws: Draws, seed: jax.Array
    ) -> dict[str, Average]:
        def randomness(draw: Draws) -> tuple[jax.Array, jax.Array]:
            key = jax.random.fold_in(stream_key(seed, Stream.EVALUATION), draw.group)
            key = jax.random.fold_in(key, draw.repeat)
            return noise.stratified(key, draw.place, draw.group_size)

        context = Context(*jax.vmap(randomness)(draws))
        return averages(self._task, self._task.loss(variables, batch, context), context)
