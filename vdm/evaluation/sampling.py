"""Draws samples on all devices. Sample i depends only on the seed and on i."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.errors import UserError
from vdm.progress import progress
from vdm.streams import Stream, stream_key
from vdm.tasks.brief import Brief
from vdm.tasks.task import Batch, Task, Variables, can_sample
from vdm.training import devices, hosts, memory, signals

# A snapshot shrinks toward its least size until it costs this share of the training between two.
_SNAPSHOT_SHARE = 0.05
_SNAPSHOT_MOST_COUNT, _SNAPSHOT_LEAST_COUNT, _SNAPSHOT_LEAST_STEPS = 64, 16, 50
_FORWARD_PASSES_PER_TRAINING_EXAMPLE = 3
_NO_BRIEF = Brief()


class Sampler:
    """Compiled for one number of steps, for batches that suit `count` samples, and for briefs with
    the fields of `brief`. `with_steps` gives pairs, as `Task.sample_with_steps` does."""

    def __init__(
        self,
        config: ConfigDict,
        task: Task,
        shapes: Variables,
        count: int,
        steps: int,
        brief: Brief = _NO_BRIEF,
        with_steps: bool = False,
    ) -> None:
        if not can_sample(task):
            raise UserError(f"The task {config.task} doesn't sample.")
        self.count, self.brief = count, brief
        draw = task.sample_with_steps if with_steps else task.sample
        one = brief.arrays(np.zeros(1, int))

        def trial(variables: Variables, keys: jax.Array) -> Any:
            asked = {name: jnp.zeros((len(keys), *x.shape[1:]), x.dtype) for name, x in one.items()}
            return draw(variables, keys, steps, **asked)

        budget = memory.budget_bytes(config.training.memory_gb)
        wanted = min(count, config.training.batch_size_eval)
        self._batch_size = memory.sampling_batch_size(trial, shapes, wanted, budget)

        def sample(variables: Variables, numbers: jax.Array, asked: Batch, seed: jax.Array) -> Any:
            key = stream_key(seed, Stream.SAMPLING)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
            return draw(variables, keys, steps, **asked)

        self._sample = devices.Parallel(sample, deterministic=config.training.deterministic)

    def __call__(
        self, variables: Variables, seed: int, brief: Brief | None = None
    ) -> Iterator[Any]:
        """Batches of samples, as they are finished. `variables` are on the devices."""
        return (batch for _, batch in self.numbered(variables, seed, brief or self.brief, 0))

    def numbered(
        self, variables: Variables, seed: int, brief: Brief, done: int
    ) -> Iterator[tuple[int, Any]]:
        """The batches with a sample after the first `done`, each with its first one's number."""
        seeds, size = devices.replicate(np.int32(seed)), self._batch_size
        first = done - done % size if done < self.count else self.count
        with progress("Sampling", self.count, "samples", first) as bar:
            for start in range(first, self.count, size):
                signals.check()
                numbers = np.arange(start, start + size, dtype=np.int32)[hosts.part(size)]
                inputs = devices.scatter((numbers, brief.arrays(numbers)))
                batch = devices.gather(self._sample(variables, *inputs, seeds))
                kept = min(size, self.count - start)
                bar.advance(kept)
                yield start, jax.tree.map(operator.itemgetter(slice(kept)), batch)


def joined(batches: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *x: np.concatenate(x), *batches)


def sample_steps(config: ConfigDict, task: Task) -> int:
    return config.sample.steps or task.default_sample_steps()


def snapshot_size(config: ConfigDict, task: Task) -> tuple[int, int]:
    """The count and the steps of a snapshot in training: the config's, cut to a small budget."""
    training = config.training
    steps_between = min(training.steps_per_sample, training.num_steps_train)
    examples_between = steps_between * training.batch_size_train
    passes = int(_SNAPSHOT_SHARE * _FORWARD_PASSES_PER_TRAINING_EXAMPLE * examples_between)

    count = min(config.sample.count, _SNAPSHOT_MOST_COUNT)
    steps = min(sample_steps(config, task), max(_SNAPSHOT_LEAST_STEPS, passes // max(count, 1)))
    count = min(count, max(_SNAPSHOT_LEAST_COUNT, passes // steps))
    return int(np.sqrt(count)) ** 2, steps  # a grid shows only a square number
