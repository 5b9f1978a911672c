"""Runs a task's loss over examples, and keeps each example's result."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.data.dataset import Split
from vdm.diffusion import noise
from vdm.diffusion.noise import RandomStream, stream_key
from vdm.evaluation.cache import EvaluationCache, Scores, joined, length
from vdm.io.logs import log
from vdm.io.progress import progress
from vdm.runtime import devices, hosts, memory, signals
from vdm.tasks.task import Average, Batch, Context, Task, Variables, averages, batch_spec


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
    def __init__(self, training: ConfigDict, task: Task, shapes: Variables, wanted: int) -> None:
        """Chooses a batch size that fits the memory, and that `wanted` draws fill."""
        self._task, self._shapes, self._last_step = task, shapes, training.num_steps_train
        self._score = devices.Parallel(self._score_on_device, training.deterministic)
        budget = memory.budget_bytes(training.memory_gb)
        self._batch_size = memory.fitting_batch_size(
            lambda size: self._score.jaxpr(*self._arguments(size)),
            shapes,
            min(wanted, training.batch_size_eval),
            budget,
        )

    def compile_ahead(self) -> None:
        if not self._task.packing:  # Otherwise the shapes depend on the examples.
            self._score.compile_ahead(*self._arguments(self._batch_size // devices.count()))

    def _arguments(self, size: int) -> tuple[Any, ...]:
        numbers, seed = (jax.ShapeDtypeStruct(shape, np.int32) for shape in ((size,), ()))
        draws = Draws._make([numbers] * len(Draws._fields))
        return (self._shapes, seed), (batch_spec(self._task, size), draws)

    def __call__(
        self,
        variables: Variables,
        split: Split,
        draws: Draws,
        seed: int,
        cache: EvaluationCache | None = None,
        title: str = "Evaluating",
    ) -> Scores:
        """Returns every draw's loss and metrics, in float64. `variables` are on the devices."""
        results = cache.earlier() if cache else []
        count, done = len(draws.row), sum(map(length, results))
        if done:
            log.info(f"{title}: {done:,} of the {count:,} draws were done before")
        rest = Draws(*(field[done:] for field in draws))
        batches = self._batches(variables, split, rest, seed) if done < count else iter(())
        with progress(title, count, "draws", done) as bar:
            for batch in cache.recording(batches, done) if cache else batches:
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
        shared = (variables, devices.replicate(np.int32(seed)))

        def start(numbers: np.ndarray) -> Any:
            signals.check()
            chosen = np.minimum(numbers, count - 1)[hosts.part(size)]
            some = Draws(*(field[chosen].astype(np.int32) for field in draws))
            batch = split[some.row]
            if packing:
                batch = packing.pack(batch, chosen, size // devices.count(), rows)
            return self._score(shared, devices.scatter((batch, some)))

        # Fetching one batch behind keeps the devices busy.
        started = itertools.pairwise(itertools.chain(map(start, numbers), [None]))
        for own, (result, _) in zip(numbers, started, strict=True):
            in_order = np.argsort(own)[: np.sum(own < count)]
            yield jax.tree.map(operator.itemgetter(in_order), hosts.fetch(result))

    def _score_on_device(
        self, shared: tuple[Variables, jax.Array], own: tuple[Batch, Draws]
    ) -> dict[str, Average]:
        (variables, seed), (batch, draws) = shared, own

        def randomness(draw: Draws) -> tuple[jax.Array, jax.Array]:
            key = jax.random.fold_in(stream_key(seed, RandomStream.EVALUATION), draw.group)
            key = jax.random.fold_in(key, draw.repeat)
            return noise.stratified(key, draw.place, draw.group_size)

        keys, uniforms = jax.vmap(randomness)(draws)
        context = Context(keys, uniforms, step=jnp.int32(self._last_step), ema=variables.params)
        return averages(self._task, self._task.evaluated_loss(variables, batch, context), context)
