"""The seam between what is learned and the machinery that trains it."""

import abc
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from ml_collections import ConfigDict

from vdm.config.keys import Key
from vdm.data.dataset import Spec, Split
from vdm.data.packing import Packing
from vdm.data.source import Columns, Source
from vdm.errors import UserError
from vdm.images import png_bytes, to_picture
from vdm.tasks.brief import Brief

Tree = Any  # nested dicts of arrays
Batch = Mapping[str, jax.Array]  # the first axis is the example


class Variables(struct.PyTreeNode):
    """A model's arrays: those that gradients train, frozen ones, and statistics."""

    params: Tree
    frozen: Tree = struct.field(default_factory=dict)
    stats: Tree = struct.field(default_factory=dict)


class Context(struct.PyTreeNode):
    """What a loss is given beside its batch.

    Attributes:
      keys: One random key per example. A loss that draws from these alone gives the same result
        however the batch is divided among devices and micro-batches.
      uniforms: One number in [0, 1) per example, evenly spread over the global batch.
      training: False in evaluation.
      remat: Memory is short: recompute activations in the backward pass if you can.
      dtype: The type that the network should compute in. The parameters arrive as float32, and
        the loss should be formed in float32.
    """

    keys: jax.Array
    uniforms: jax.Array
    training: bool = struct.field(pytree_node=False, default=False)
    remat: bool = struct.field(pytree_node=False, default=False)
    dtype: Any = struct.field(pytree_node=False, default=jnp.float32)


class Average(NamedTuple):
    """A sum and its count for each example. The mean is Σ total / Σ count over all examples.

    `total` is [n, …], and `count` broadcasts to it. Keeping examples apart lets `Experiment` mask
    padding and measure standard errors without the task's help.
    """

    total: Any
    count: Any = 1.0


class Loss(struct.PyTreeNode):
    """What a loss returns.

    Attributes:
      total: Each example's loss, [n].
      weight: What each example counts for: 1, its voxels, its masked tokens. The objective is
        Σ total / Σ weight over the global batch.
      metrics: Means to log. Those that aren't scalars go to `Task.curves` and `Task.figures`.
      stats: Sums over this batch, which are added over the global batch for `Task.update_stats`.
    """

    total: jax.Array
    weight: Any = 1.0
    metrics: Mapping[str, Average] = struct.field(default_factory=dict)
    stats: Tree = struct.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Label:
    """How the optimiser and the EMA treat one parameter."""

    decayed: bool = True
    trained: bool = True
    averaged: bool = True  # False: the EMA holds a copy


class SampleFiles(NamedTuple):
    """Contents by name, in which `{}` stands for the sample's number. The first is the sample."""

    files: dict[str, bytes]
    note: dict[str, Any]  # for samples.jsonl. A `problem` is also logged


class Curve(NamedTuple):
    """y against x, for TensorBoard and for reports."""

    x: Any
    y: Any
    x_label: str
    y_label: str


class Task(abc.ABC):
    """What is learned: how to initialise, what the loss is, how to sample and show a sample.

    `example_spec`, `init` and `loss` are required. Methods that take JAX arrays run under `jit`.
    """

    keys: ClassVar[Mapping[str, Key]] = {}  # the task's own config keys, by dotted name
    loss_name: ClassVar[str] = "loss"  # logged as train_<name> and eval_<name>
    # Tasks whose trained models arrive in `frozen`. `model.<name>` names each, if it is wanted.
    frozen_parts: ClassVar[tuple[str, ...]] = ()
    # Statistics that fine-tuning takes from `prepare`, and not from the weights' own run.
    refitted_stats: ClassVar[tuple[str, ...]] = ()
    # For examples of different sizes. `example_spec` is then the largest's.
    packing: Packing | None = None

    def __init__(self, config: ConfigDict, source: Source) -> None:
        """Checks the config and builds the parts. `source` has shapes, but has read no data."""
        self.config = config
        self.source = source

    @abc.abstractmethod
    def example_spec(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        """The fields of one example that the loss reads."""

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Variables: ...

    @abc.abstractmethod
    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss: ...

    def raw_example_spec(self) -> Spec:
        """The fields that the source must have, where `encoded_fields` makes the others."""
        return self.example_spec()

    def encoded_fields(self, variables: Variables, split: Split) -> Mapping[str, Any]:
        """Columns that frozen models make of a split, such as embeddings. Called at each start."""
        return {}

    def prepare(self, variables: Variables, train: Any) -> Variables:
        """Runs once before step 0, never on resuming: the place to fit statistics.

        `train` has a length, and `train[indices]` is a batch of NumPy arrays.
        """
        return variables

    def gradient(
        self, variables: Variables, batch: Batch, context: Context, scale: jax.Array
    ) -> tuple[Tree, Loss]:
        """The gradient of `scale`·Σ total, and the loss. An override stays linear in `scale`."""

        def scaled_total(params: Tree) -> tuple[jax.Array, Loss]:
            loss = self.loss(variables.replace(params=params), batch, context)
            return scale * jnp.sum(loss.total), loss

        return jax.grad(scaled_total, has_aux=True)(variables.params)

    def update_stats(self, stats: Tree, sums: Tree) -> Tree:
        """The statistics after a step, from `Loss.stats` added over the global batch."""
        return stats

    def label(self, path: tuple[str, ...]) -> Label:
        """How to treat the parameter at `path`."""
        return Label(decayed=path[-1] != "bias")

    def describe_evaluation(self) -> Mapping[str, Any]:
        """What a reader needs to know beside an evaluation's figures, such as T."""
        return {}

    def condition_fields(self) -> tuple[str, ...]:
        """The batch's fields that `training.eval_shuffled` swaps between examples."""
        return ()

    def default_sample_steps(self) -> int:
        """The sampler's steps when the config names none."""
        return 1

    def sample_brief(
        self, variables: Variables | None, examples: Split | None, **wishes: Any
    ) -> Brief:
        """What samples should be: as the `wishes` of `Model.sample` or the config ask, or else like
        the `examples`. Before training there are no `variables` yet."""
        if wishes:
            raise UserError(f"The task {self.config.task} takes no {next(iter(wishes))}.")
        return Brief()

    def sample(self, variables: Variables, keys: jax.Array, steps: int) -> jax.Array:
        """One sample per key, with the brief's fields as further keyword arguments. A task that
        can't sample leaves this out."""
        raise NotImplementedError(f"{type(self).__name__} doesn't sample.")

    def sample_with_steps(
        self, variables: Variables, keys: jax.Array, steps: int, **asked: Any
    ) -> tuple[jax.Array, jax.Array | None]:
        """For `--mode=sample`: the samples, and for each a picture of the way to it, or None."""
        return self.sample(variables, keys, steps, **asked), None

    def render(self, samples: np.ndarray) -> np.ndarray:
        """Samples, or a batch's `images`, as uint8 pictures of shape [n, height, width, 1 or 3]."""
        return to_picture(samples, self.source.levels)

    def sample_files(self, samples: Any) -> Sequence[SampleFiles]:
        """What `--mode=sample` writes for each of a batch."""
        return [SampleFiles({"{}.png": png_bytes(x)}, {}) for x in self.render(samples)]

    def snapshot(self, samples: Any, asked: Columns) -> np.ndarray:
        """A picture of each sample for TensorBoard. `asked` are its brief's fields."""
        given = [self.render(asked["image"])] if "image" in asked else []
        return np.concatenate([*given, self.render(samples)], axis=2)

    def curves(
        self, variables: Variables, metrics: Mapping[str, np.ndarray]
    ) -> Mapping[str, Curve]:
        """From an evaluation's mean metrics. A report lays those of one name over each other."""
        return {}

    def figures(
        self, variables: Variables, metrics: Mapping[str, np.ndarray]
    ) -> Mapping[str, np.ndarray]:
        """uint8 pictures for TensorBoard, from an evaluation's mean metrics."""
        return {}


def encoded(task: Task, variables: Variables, split: Split) -> Split:
    """The split as the loss reads it. `variables` are on the host."""
    return split.with_fields(task.encoded_fields(variables, split), task.example_spec())


def digest(tree: Tree) -> str:
    """Of the arrays' bytes, in the order of their names. Adapters' files depend on it."""
    found = hashlib.sha256()
    for array in jax.tree.leaves(tree):
        found.update(np.asarray(array).tobytes())
    return found.hexdigest()


def can_sample(task: Task) -> bool:
    return type(task).sample is not Task.sample


def averages(task: Task, loss: Loss, context: Context) -> dict[str, Average]:
    """The loss and its metrics by name, each total and count as float arrays of one shape."""
    named = {task.loss_name: Average(loss.total, loss.weight), **loss.metrics}
    result = {}
    for name, (total, count) in named.items():
        total = jnp.asarray(total, jnp.float32)
        if total.shape[:1] != context.uniforms.shape:
            raise UserError(
                f"{type(task).__name__}.loss gave {name} the shape {total.shape}. It needs one "
                "entry for each example: don't sum or average over the batch."
            )
        result[name] = Average(
            total, jnp.broadcast_to(jnp.asarray(count, total.dtype), total.shape)
        )
    return result


def batch_spec(task: Task, size: int, rows: int = 0) -> dict[str, jax.ShapeDtypeStruct]:
    """With `rows`, of a batch that is packed into that many for each example."""
    one = (
        task.packing.spec(task.example_spec(), rows)
        if rows and task.packing
        else task.example_spec()
    )
    return {name: jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for name, x in one.items()}
