"""Draws samples on all devices. Sample i depends only on the seed and on i."""

from collections.abc import Iterator

import jax
import numpy as np
from ml_collections import ConfigDict

from vdm.errors import UserError
from vdm.progress import progress
from vdm.streams import Stream, stream_key
from vdm.tasks.task import Task, Variables, can_sample
from vdm.training import devices, hosts, memory, signals

# A snapshot shrinks toward its least size until it costs this share of the training between two.
_SNAPSHOT_SHARE = 0.05
_SNAPSHOT_MOST_COUNT, _SNAPSHOT_LEAST_COUNT, _SNAPSHOT_LEAST_STEPS = 64, 16, 50
_FORWARD_PASSES_PER_TRAINING_EXAMPLE = 3


class Sampler:
    """Compiled for one number of steps, and for batches that suit `count` samples."""

    def __init__(
        self, config: ConfigDict, task: Task, shapes: Variables, count: int, steps: int
    ) -> None:
        if not can_sample(task):
            raise UserError(f"The task {config.task} doesn't sample.")
        budget = memory.budget_bytes(config.training.memory_gb)
        wanted = min(count, config.training.batch_size_eval)
        self._batch_size = memory.sampling_batch_size(task, shapes, wanted, budget)
        self._count = count

        def sample(variables: Variables, numbers: jax.Array, seed: jax.Array) -> jax.Array:
            key = stream_key(seed, Stream.SAMPLING)
            return task.sample(
                variables, jax.vmap(jax.random.fold_in, (None, 0))(key, numbers), steps
            )

        self._sample = devices.Parallel(sample, deterministic=config.training.deterministic)

    def __call__(self, variables: Variables, seed: int) -> Iterator[np.ndarray]:
        """Batches of samples, as they are finished. `variables` are on the devices."""
        seeds = devices.replicate(np.int32(seed))
        with progress("Sampling", self._count, "samples") as bar:
            for start in range(0, self._count, self._batch_size):
                signals.check()
                numbers = np.arange(start, start + self._batch_size, dtype=np.int32)
                numbers = numbers[hosts.part(self._batch_size)]
                batch = devices.gather(self._sample(variables, devices.scatter(numbers), seeds))
                batch = batch[: self._count - start]
                bar.advance(len(batch))
                yield batch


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
