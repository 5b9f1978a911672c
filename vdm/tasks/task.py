"""`Task`, which says what is learned, and the types that its methods take and return."""

import abc
import dataclasses
import fnmatch
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from ml_collections import ConfigDict

from vdm.config.keys import Key
from vdm.data.batching import Packing
from vdm.data.source import Columns, Source
from vdm.data.windows import SCORED
from vdm.errors import UserError

Tree = Any  # nested dicts of arrays
Batch = Mapping[str, jax.Array]  # The first axis is the example.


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
      step: The steps taken so far. In evaluation it is always the run's last, so that the
        evaluated loss measures one thing throughout.
      ema: The EMA of the parameters, which gets no gradient. In evaluation it is the parameters
        that are evaluated.
    """

    keys: jax.Array
    uniforms: jax.Array
    training: bool = struct.field(pytree_node=False, default=False)
    remat: bool = struct.field(pytree_node=False, default=False)
    dtype: Any = struct.field(pytree_node=False, default=jnp.float32)
    step: Any = 0
    ema: Tree = None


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
      metrics: Means to log. Those that aren't scalars go to the task's `curves` and `figures`.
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


@dataclasses.dataclass(frozen=True)
class SampleRequest:
    """What each sample is asked to be, such as its class or its prompt.

    Sample i gets entry i of each field, and a field that runs out starts again.

    Attributes:
      fields: Arrays, which a task's `sample` receives as keyword arguments.
      notes: The same in words, such as the prompts, for `samples.jsonl`.
    """

    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __or__(self, other: "SampleRequest") -> "SampleRequest":
        return SampleRequest({**self.fields, **other.fields}, {**self.notes, **other.notes})

    def arrays(self, numbers: np.ndarray) -> Columns:
        return {name: field[numbers % len(field)] for name, field in self.fields.items()}

    def note(self, number: int) -> dict[str, Any]:
        return {name: entries[number % len(entries)] for name, entries in self.notes.items()}

    def caption(self, number: int) -> str:
        note = self.note(number)
        return ", ".join(str(note[name]) for name in ("label", "prompt") if name in note)


class Task(abc.ABC):
    """What is learned. A task needs `example_spec`, `init` and `loss`, and all else is optional.

    These are the members that training calls. protocols.py has those for sampling, likelihoods,
    encoded data and reports. Methods that take JAX arrays run under `jit`.

    Attributes:
      keys: The task's own config keys, by dotted name.
      loss_name: The loss is logged as `train_<name>` and `eval_<name>`.
      loss_is_bound: The evaluated loss is a bound on −log p(x) in bits/dim, whatever the task's
        keys are, and is named `bpd`. A sweep compares it with every other such bound.
      frozen_parts: The trained models that arrive in `frozen`. `model.<name>` names each.
      refitted_stats: The statistics that fine-tuning takes from `prepare`, and not from the run
        that the weights come from.
      packing: How examples of different sizes share a batch. `example_spec` is the largest's.
    """

    keys: ClassVar[Mapping[str, Key]] = {}
    loss_name: ClassVar[str] = "loss"
    loss_is_bound: ClassVar[bool] = False
    frozen_parts: ClassVar[tuple[str, ...]] = ()
    refitted_stats: ClassVar[tuple[str, ...]] = ()
    packing: Packing | None = None

    def __init__(self, config: ConfigDict, source: Source) -> None:
        """Checks the config and builds the parts. `source` has shapes, but has read no data."""
        self.config = config
        self.source = source

    @abc.abstractmethod
    def example_spec(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        """Returns the shapes and types of the fields of one example that the loss reads."""

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Variables:
        """Returns a new model's arrays."""

    @abc.abstractmethod
    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        """Returns each example's loss."""

    def evaluated_loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        """Returns what an evaluation reports under `loss_name`."""
        return self.loss(variables, batch, context)

    def prepare(self, variables: Variables, train: Any) -> Variables:
        """Runs once before step 0, never on resuming: the place to fit statistics, and to copy a
        teacher into `frozen`.

        `variables` hold the weights that the run starts from. Parameters and statistics that were
        loaded stay as they are, whatever this returns, except for `refitted_stats`.

        `train` has a length, and `train[indices]` is a batch of NumPy arrays.
        """
        return variables

    def update_stats(self, stats: Tree, sums: Tree) -> Tree:
        """Returns the statistics after a step, from `Loss.stats` added over the global batch."""
        return stats

    def gradient(
        self, variables: Variables, batch: Batch, context: Context, scale: jax.Array
    ) -> tuple[Tree, Loss]:
        """Returns the gradient of `scale`·Σ total, and the loss. It must be linear in `scale`."""

        def scaled_total(params: Tree) -> tuple[jax.Array, Loss]:
            loss = self.loss(variables.replace(params=params), batch, context)
            return scale * jnp.sum(loss.total), loss

        return jax.grad(scaled_total, has_aux=True)(variables.params)

    def label(self, path: tuple[str, ...]) -> Label:
        """Returns how to treat the parameter at `path`."""
        return Label(decayed=path[-1] != "bias")


def with_values(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Returns a new config, in which those keys, by their dotted names, have those values."""
    entries = config.to_dict()
    for name, value in values.items():
        group, key = name.split(".")
        entries[group][key] = value
    return type(config)(entries)


def matching(
    paths: Iterable[tuple[Any, ...]], patterns: Iterable[str], key: str, what: str = "parameter"
) -> list[tuple[Any, ...]]:
    """Returns the paths that any shell pattern matches, or whose group it does."""
    by_name, found = {"/".join(map(str, path)): path for path in paths}, set()
    for pattern in patterns:
        names = fnmatch.filter(by_name, pattern) + fnmatch.filter(by_name, pattern + "/*")
        if not names:
            raise UserError(
                f"{key} has {pattern!r}, which matches no {what}. Their names are like "
                f"{max(by_name, default='')}, and --dry_run lists them."
            )
        found |= set(names)
    return [by_name[name] for name in sorted(found)]


def digest(tree: Tree) -> str:
    """Returns a hash of the arrays, in the order of their names. Adapters' files depend on it."""
    found = hashlib.sha256()
    for array in jax.tree.leaves(tree):
        found.update(np.asarray(array).tobytes())
    return found.hexdigest()


def averages(task: Task, loss: Loss, context: Context) -> dict[str, Average]:
    """Returns the loss and its metrics by name, with totals and counts of one shape."""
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


def scored_share(batch: Batch) -> Any:
    """Returns the share of each example's pixels that count, which is its weight."""
    return batch[SCORED].mean(axis=(1, 2, 3), dtype=jnp.float32) if SCORED in batch else 1.0


def batch_spec(task: Task, size: int, rows: int = 0) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns a batch's shapes. With `rows`, it is packed into that many for each example."""
    one = (
        task.packing.spec(task.example_spec(), rows)
        if rows and task.packing
        else task.example_spec()
    )
    return {name: jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for name, x in one.items()}


def require_pictures(source: Source, what: str, may_be_paired: bool = False) -> None:
    if not source.layout.is_picture:
        raise UserError(f"{what} is for pictures, and this data is {source.layout.describe()}.")
    if source.input_layout and not may_be_paired:
        raise UserError(f"{what} isn't for pairs. Those are for task=denoising, in pixels.")


def image_spec(source: Source) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(source.image_shape, source.layout.column_dtype)
