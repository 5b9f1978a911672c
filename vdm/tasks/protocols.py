"""What a task may offer beyond its loss. Callers ask for one of these, and never for a task.

`Sampling`, `Encoding` and `Reporting` have a default for most methods. A task joins one by
inheriting from it, or just by defining its methods. The others are plain `typing.Protocol`s.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

import jax
import numpy as np
from ml_collections import ConfigDict

from vdm.data.dataset import Spec, Split
from vdm.data.source import Columns, Source
from vdm.diffusion.bound import Density
from vdm.diffusion.schedules import Denoiser, Schedule
from vdm.errors import UserError
from vdm.io.images import png_bytes, side_by_side
from vdm.tasks.task import (
    Batch,
    Curve,
    SampleFiles,
    SampleRequest,
    Task,
    Tree,
    Variables,
    with_values,
)


class Sampling:
    """A task that has `sample` gets snapshots, `--mode=sample` and `Model.sample`."""

    config: ConfigDict
    source: Source

    def sample(self, variables: Variables, keys: jax.Array, steps: int, **asked: Any) -> Any:
        """Returns one sample per key. `asked` has the fields of `sample_brief`."""
        raise NotImplementedError(f"{type(self).__name__} doesn't sample.")

    def default_sample_steps(self) -> int:
        """Returns the sampler's steps, for when the config names none."""
        return 1

    def sample_brief(
        self, variables: Variables | None, examples: Split | None, **inputs: Any
    ) -> SampleRequest:
        """Returns each sample's conditions: those of `Model.sample`'s `inputs`, of the config, or
        else of the `examples`. Before training there are no `variables` yet."""
        if inputs:
            raise UserError(f"The task {self.config.task} takes no {next(iter(inputs))}.")
        return SampleRequest()

    def sample_with_steps(
        self, variables: Variables, keys: jax.Array, steps: int, **asked: Any
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the samples, and for each a picture of its intermediate steps, or None."""
        return self.sample(variables, keys, steps, **asked), None

    # The methods from here on run on the host.

    def describe_samples(self, steps: int, request: SampleRequest) -> Mapping[str, Any]:
        """Returns what a reader needs to know of how they are drawn, beside the seed and steps."""
        return {}

    def standardised(self, stats: Tree, asked: Columns) -> Columns:
        """Returns a request's fields as `sample` takes them."""
        return asked

    def in_units(self, stats: Tree, samples: Any, asked: Columns) -> Any:
        """Returns what `sample` gave for those fields of a request, in the data's units."""
        return samples

    def to_user(self, samples: Any) -> Any:
        """Returns what `Model.sample` gives for samples that are in the data's units."""
        return samples

    def render(self, samples: np.ndarray) -> np.ndarray:
        """Returns samples, or a batch's `images`, as uint8 of shape [n, height, width, 1 or 3]."""
        return self.source.layout.render(samples)

    def sample_files(self, samples: Any) -> Sequence[SampleFiles]:
        """Returns what `--mode=sample` writes for each of a batch."""
        if type(self).render is not Sampling.render:
            return [SampleFiles({"{}.png": png_bytes(x)}, {}) for x in self.render(samples)]
        return [SampleFiles(files, {}) for files in self.source.layout.files(samples)]

    def snapshot(self, samples: Any, asked: Columns) -> np.ndarray:
        """Returns a picture or a string for each sample. `asked` are its request's fields."""
        shown = self.render(samples)
        if "inputs" in asked and self.source.input_layout:
            return side_by_side(self.source.input_layout.render(asked["inputs"]), shown)
        return side_by_side(self.render(asked["image"]), shown) if "image" in asked else shown


class Encoding:
    """A task whose loss reads other fields than the source has, such as embeddings or latents."""

    def raw_example_spec(self: Any) -> Spec:
        """Returns the fields that the source must have, where `encoded_fields` makes the others."""
        return self.example_spec()

    def encoded_fields(self, variables: Variables, split: Split) -> Mapping[str, Any]:
        """Returns the columns that frozen models make of a split."""
        return {}


class Reporting:
    """A task that adds to what an evaluation shows."""

    def describe_evaluation(self) -> Mapping[str, Any]:
        """Returns what a reader needs to know beside an evaluation's figures, such as T."""
        return {}

    def condition_fields(self) -> tuple[str, ...]:
        """Returns the batch's fields that `training.eval_shuffled` swaps between examples."""
        return ()

    def curves(
        self, variables: Variables, metrics: Mapping[str, np.ndarray]
    ) -> Mapping[str, Curve]:
        """Returns curves from an evaluation's mean metrics, for TensorBoard and for reports."""
        return {}

    def figures(
        self, variables: Variables, metrics: Mapping[str, np.ndarray]
    ) -> Mapping[str, np.ndarray]:
        """Returns uint8 pictures for TensorBoard, from an evaluation's mean metrics."""
        return {}


@runtime_checkable
class Gaussian(Protocol):
    """A diffusion with z = α·x + σ·ε, whose parts `Model` hands out.

    Where z has other channels than the data, the task also has `latent_channels`.
    """

    def schedule(self, params: Tree) -> Schedule: ...

    def conditions_for(self, variables: Variables, conditioning: Any) -> Batch:
        """Returns a user's `conditioning`, which may be None, as the next two are `asked` it."""

    def denoiser(self, variables: Variables, asked: Batch) -> Denoiser: ...

    def predict_noise(
        self, variables: Variables, z: jax.Array, gamma: jax.Array, asked: Batch
    ) -> jax.Array: ...

    def invert(self, variables: Variables, keys: jax.Array, steps: int, **asked: Any) -> jax.Array:
        """Returns the noise from which `sample` draws the examples that are `given`."""


@runtime_checkable
class WithDensity(Protocol):
    """A model that gives its examples a likelihood, and so has a bound and can compress.

    Where some configs have none, `lacks_density` then describes the model, as in "in latents".
    """

    config: ConfigDict
    source: Source
    timesteps: int  # The model's own T, or 0 in continuous time.

    def image_spec(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        """Returns the fields that `density` needs."""

    def density(self, variables: Variables, batch: Batch, timesteps: int) -> Density: ...

    def describe_density(self, fields: Collection[str]) -> Mapping[str, Any]:
        """Returns what a reader needs to know beside the likelihood of such examples."""


@runtime_checkable
class Staged(Protocol):
    """The second stage of a model. `model.<name>` names the first, and `linked_parts` has name."""

    linked_parts: ClassVar[tuple[str, ...]]

    def after(self, first: Task) -> Task:
        """Returns the task that samples both stages. `frozen[<name>]` has the first's variables."""


_JOINED_BY = {
    Sampling: ("sample",),
    Encoding: ("raw_example_spec", "encoded_fields"),
    Reporting: ("describe_evaluation", "condition_fields", "curves", "figures"),
}


def join(task: type[Task]) -> None:
    """Adds each protocol whose methods the class defines to its bases, behind all others.

    So a user's task needs no base but `Task`, and `super()` still finds a protocol's defaults.
    """
    for protocol, names in _JOINED_BY.items():
        if not issubclass(task, protocol) and any(hasattr(task, name) for name in names):
            task.__bases__ = (*task.__bases__, protocol)


def sampling(task: Task) -> Sampling:
    """Returns the task, or refuses one that doesn't sample."""
    if not isinstance(task, Sampling):
        raise UserError(f"The task {task.config.task} doesn't sample.")
    return task


def request_like(task: Sampling, examples: Split) -> SampleRequest:
    """Returns these examples' own conditions, whatever the config asks samples to be."""
    asking = ["sample.label", "sample.prompt", "sample.prompt_file", "sample.reference"]
    if task.source.input_layout:
        asking.append("sample.image")
    kind: Any = type(task)
    is_set = {f"sample.{name}" for name, value in task.config.sample.items() if value}
    if cleared := {key: kind.keys[key].default for key in is_set & kind.keys.keys() & {*asking}}:
        task = kind(with_values(task.config, cleared), task.source)
    return task.sample_brief(None, examples)


def render(task: Task | WithDensity, images: np.ndarray) -> np.ndarray:
    """Returns a batch's `images` as pictures. A task may have `render` without sampling."""
    return getattr(task, "render", task.source.layout.render)(images)


def raw_spec(task: Task) -> Spec:
    """Returns the fields that the source must have."""
    return task.raw_example_spec() if isinstance(task, Encoding) else task.example_spec()


def encoded(task: Task, variables: Variables, split: Split) -> Split:
    """Returns the split as the loss reads it. `variables` are on the host."""
    fields = task.encoded_fields(variables, split) if isinstance(task, Encoding) else {}
    return split.with_fields(fields, task.example_spec())


def reporting(task: Task) -> Reporting:
    """Returns the task, or else something that has nothing to report."""
    return task if isinstance(task, Reporting) else Reporting()


def has_density(task: Task) -> bool:
    return isinstance(task, WithDensity) and not getattr(task, "lacks_density", "")


def with_density(task: Task, wanted: str) -> WithDensity:
    """Returns the task, or refuses one that has no likelihood. `wanted` names what needs it."""
    if isinstance(task, WithDensity) and has_density(task):
        return task
    kind = getattr(task, "lacks_density", f"of the task {task.config.task}")
    raise UserError(
        f"{wanted} is for variational models, and for denoising models of pixels. This one is "
        f"{kind}, and gives images no likelihood."
    )
