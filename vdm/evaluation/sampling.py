"""Draws samples on all devices. Sample i depends only on the seed and on i."""

import copy
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.data.columns import TEXT
from vdm.data.dataset import Split
from vdm.data.source import Columns
from vdm.diffusion.noise import RandomStream, stream_key
from vdm.diffusion.samplers import SAMPLERS, STAGES
from vdm.io import images
from vdm.io.logs import log, progress
from vdm.runtime import cost, devices, hosts, memory, signals
from vdm.tasks.protocols import Sampling, request_like, sampling
from vdm.tasks.task import Batch, SampleRequest, Task, Tree, Variables

# A snapshot shrinks toward its least size until it costs this share of the training between two.
_SNAPSHOT_SHARE = 0.05
_SNAPSHOT_MOST_COUNT, _SNAPSHOT_LEAST_COUNT, _SNAPSHOT_LEAST_STEPS = 64, 16, 50
_FORWARD_PASSES_PER_TRAINING_EXAMPLE = 3
_NO_REQUEST = SampleRequest()


class Sampler:
    """A sampler that is compiled for one number of steps, and for the fields of `request`.

    Its batches suit `count` samples. `method` is the task's `sample`, `sample_with_steps` or
    `invert`.
    """

    def __init__(
        self,
        config: ConfigDict,
        task: Task,
        shapes: Variables,
        count: int,
        steps: int,
        request: SampleRequest = _NO_REQUEST,
        method: str = "sample",
    ) -> None:
        self.count, self.request, self._shapes = count, request, shapes
        self._task, self._method = sampling(task), method
        draw = getattr(task, method)

        def sample(shared: tuple[Variables, jax.Array], own: tuple[jax.Array, Batch]) -> Any:
            (variables, seed), (numbers, asked) = shared, own
            return draw(variables, sample_keys(seed, numbers), steps, **asked)

        self._sample = devices.Parallel(sample, config.training.deterministic)
        self._training = config.training
        self._batch_size = self._fitting_batch_size()

    def for_request(self, count: int, request: SampleRequest) -> "Sampler":
        """Returns a sampler that shares this one's compiled code, where their shapes agree."""
        other = copy.copy(self)
        other.count, other.request = count, request
        other._batch_size = other._fitting_batch_size()
        return other

    @property
    def flops_per_sample(self) -> int:
        return cost.flops(self._sample.jaxpr(*self._arguments(1)))

    def compile_ahead(self) -> None:
        self._sample.compile_ahead(*self._arguments(self._batch_size // devices.count()))

    def _fitting_batch_size(self) -> int:
        return memory.fitting_batch_size(
            lambda size: self._sample.jaxpr(*self._arguments(size)),
            self._shapes,
            min(self.count, self._training.batch_size_eval),
            memory.budget_bytes(self._training.memory_gb),
        )

    def _arguments(self, size: int) -> tuple[Any, ...]:
        stats = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._shapes.stats)
        asked = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), jnp.result_type(x.dtype)),
            dict(self._asked(stats, self.request, np.zeros(1, int))),
        )
        numbers, seed = (jax.ShapeDtypeStruct(shape, np.int32) for shape in ((size,), ()))
        return (self._shapes, seed), (numbers, asked)

    def _asked(self, stats: Tree, request: SampleRequest, numbers: np.ndarray) -> Columns:
        return self._task.standardised(stats, request.arrays(numbers))

    def _in_units(self, stats: Tree, batch: Any, asked: Columns) -> Any:
        if self._method == "sample_with_steps":
            return self._task.in_units(stats, batch[0], asked), batch[1]
        return batch if self._method == "invert" else self._task.in_units(stats, batch, asked)

    def __call__(
        self, variables: Variables, seed: int, request: SampleRequest | None = None
    ) -> Iterator[Any]:
        """Yields batches of samples, as they are finished. `variables` are on the devices."""
        return (batch for _, batch in self.numbered(variables, seed, request or self.request, 0))

    def numbered(
        self, variables: Variables, seed: int, request: SampleRequest, done: int
    ) -> Iterator[tuple[int, Any]]:
        """Yields each batch that has a sample after the first `done`, with its first number."""
        shared, size = (variables, devices.replicate(np.int32(seed))), self._batch_size
        stats = devices.to_host(variables.stats)
        first = done - done % size if done < self.count else self.count
        with progress("Sampling", self.count, "samples", first) as bar:
            for start in range(first, self.count, size):
                signals.check()
                every = np.arange(start, start + size, dtype=np.int32)
                numbers = every[hosts.part(size)]
                inputs = devices.scatter((numbers, self._asked(stats, request, numbers)))
                given = {n: x[every % len(x)] for n, x in request.fields.items() if n == "inputs"}
                batch = self._in_units(stats, hosts.fetch(self._sample(shared, inputs)), given)
                kept = min(size, self.count - start)
                bar.advance(kept)
                yield start, jax.tree.map(operator.itemgetter(slice(kept)), batch)


class SharedSampler:
    """Gives all evaluators their samples through one function, with the config's steps."""

    def __init__(self, config: ConfigDict, task: Task, shapes: Variables) -> None:
        self._config, self._task, self._shapes = config, task, shapes
        self._first: Sampler | None = None

    def of(self, count: int, request: SampleRequest) -> Sampler:
        if self._first:
            return self._first.for_request(count, request)
        steps = sample_steps(self._config, self._task)
        self._first = Sampler(self._config, self._task, self._shapes, count, steps, request)
        return self._first

    def like(self, count: int, examples: Split) -> Sampler:
        """Sample i has the conditions of example i, modulo their number."""
        return self.of(count, request_like(sampling(self._task), examples))


def sample_keys(seed: Any, numbers: jax.Array) -> jax.Array:
    key = stream_key(seed, RandomStream.SAMPLING)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)


def joined(batches: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *x: np.concatenate(x), *batches)


def sample_steps(config: ConfigDict, task: Task) -> int:
    return config.sample.steps or sampling(task).default_sample_steps()


def network_calls(config: ConfigDict, task: Task) -> int | None:
    """Returns the calls for one sample, or None where the config doesn't tell."""
    sample = config.sample.to_dict()
    is_guided, sampler = sample.get("guidance", 1) != 1, sample.get("sampler", "ddim")
    is_partly = is_guided and tuple(sample.get("guidance_interval", (0, 1))) != (0, 1)
    if not isinstance(task, Sampling) or sampler not in SAMPLERS or is_partly:
        return None
    return (1 + STAGES.get(sampler, 1) * (sample_steps(config, task) - 1)) * (1 + is_guided)


class Snapshots:
    """A grid of samples in training, which have the conditions of the split's examples."""

    def __init__(self, config: ConfigDict, task: Task, shapes: Variables, split: Split) -> None:
        count, steps = snapshot_size(config, task)
        log.info(f"Snapshots: {count} samples of {steps} steps")
        self._task, self._seed = sampling(task), config.sample.seed
        request = self._task.sample_brief(None, split.shuffled(count))
        self._sampler = Sampler(config, task, shapes, count, steps, request)

    def compile_ahead(self) -> None:
        self._sampler.compile_ahead()

    def __call__(self, variables: Variables) -> tuple[np.ndarray | None, list[str]]:
        """Returns the grid and each sample's caption, or else None and the samples' text."""
        count, request = self._sampler.count, self._sampler.request
        samples = joined(self._sampler(variables, self._seed))
        pictures = self._task.snapshot(samples, request.arrays(np.arange(count)))
        if pictures.dtype == TEXT:
            return None, pictures.tolist()
        captions = [request.caption(number) for number in range(count)]
        return images.contact_sheet(pictures, captions), captions


def snapshot_size(config: ConfigDict, task: Task) -> tuple[int, int]:
    """Returns the config's count and steps of samples, cut to a small share of the training."""
    training = config.training
    steps_between = min(training.steps_per_sample, training.num_steps_train)
    examples_between = steps_between * training.batch_size_train
    passes = int(_SNAPSHOT_SHARE * _FORWARD_PASSES_PER_TRAINING_EXAMPLE * examples_between)

    most = _SNAPSHOT_MOST_COUNT if task.source.layout.is_picture else _SNAPSHOT_LEAST_COUNT
    count = min(config.sample.count, most)  # A plot takes far more room than a picture.
    steps = min(sample_steps(config, task), max(_SNAPSHOT_LEAST_STEPS, passes // max(count, 1)))
    count = min(count, max(_SNAPSHOT_LEAST_COUNT, passes // steps))
    return int(np.sqrt(count)) ** 2, steps  # A grid shows only a square number.
