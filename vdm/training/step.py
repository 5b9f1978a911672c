"""What a training step computes: sums over micro-batches and devices, then one update.

`TrainStep.sums` calls the task's loss, and `TrainStep.update` the optimiser. `DeviceStep` joins the
two into what one device runs, which loop.py gives to pmap.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct, traverse_util
from ml_collections import ConfigDict

from vdm.config import rules
from vdm.data.batching import PLACES, Packer
from vdm.diffusion import noise
from vdm.diffusion.noise import RandomStream, stream_key
from vdm.errors import UserError
from vdm.nets import kernels
from vdm.optim.averages import Ema, MovingAverage, PowerEma
from vdm.optim.clipping import Clipper, global_norm
from vdm.runs.checkpoints import Arrays, arrays_of, filled
from vdm.runtime import blockwise, devices
from vdm.runtime.sharding import Sharding
from vdm.tasks.task import Average, Batch, Context, Label, Task, Tree, Variables, averages, matching
from vdm.training.optimizer import Optimizer, build_optimizer, where_trained
from vdm.training.stability import Fault, Guard, Health, LossScale


class TrainState(struct.PyTreeNode):
    """Everything that a training step reads and changes.

    The field names are the checkpoint's: a change here is a new format.
    """

    step: Any
    params: Tree
    frozen: Tree
    stats: Tree
    emas: dict[str, Tree]
    opt_state: Any
    clipper: Tree  # empty unless the clipping is adaptive
    loss_scale: Tree  # empty unless the precision is float16
    health: Health

    def variables(self, weights: str = "raw") -> Variables:
        """Returns the model, with the raw parameters or with the EMA of that name."""
        params = self.params if weights == "raw" else self.emas[weights]
        return Variables(params, self.frozen, self.stats)


class Carry(NamedTuple):
    """What stays on the devices, and is donated from each call to the next."""

    state: TrainState
    metrics: dict[str, Average]  # summed since they were last read

    def arrays(self) -> Arrays:
        """Returns it as a checkpoint holds it."""
        sums = {("metrics", *path): x for path, x in arrays_of(self.metrics).items()}
        return arrays_of(self.state) | sums

    def with_arrays(self, arrays: Arrays) -> "Carry":
        state = {path: x for path, x in arrays.items() if path[0] != "metrics"}
        sums = {path[1:]: x for path, x in arrays.items() if path[0] == "metrics"}
        return Carry(filled(self.state, state), filled(self.metrics, sums))


class Sums(NamedTuple):
    """What adds up over micro-batches and devices."""

    grads: Tree
    metrics: dict[str, Average]
    stats: Tree


@dataclasses.dataclass(frozen=True, eq=False)
class TrainStep:
    """One training step, as pure functions that know nothing of devices.

    `sums` is the forward and backward pass of one micro-batch, and `update` is all the rest.

    For mixed precision, the loss gets `precision` as `Context.dtype`, and the state stays float32.
    """

    task: Task
    optimizer: Optimizer
    clipper: Clipper
    emas: Mapping[str, MovingAverage]
    guard: Guard
    seed: int
    batch_size: int  # global
    precision: str
    freeze: tuple[str, ...]
    layer_stats: bool

    @property
    def loss_scale(self) -> LossScale:
        return LossScale(self.precision, self.batch_size)

    def initial_variables(self) -> Variables:
        return self.task.init(stream_key(self.seed, RandomStream.WEIGHTS))

    def initial_state(self, variables: Variables) -> TrainState:
        params = variables.params
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            params=params,
            frozen=variables.frozen,
            stats=variables.stats,
            emas=dict.fromkeys(self.emas, params),
            opt_state=self.optimizer.init(params, self.labels),
            clipper=self.clipper.init(),
            loss_scale=self.loss_scale.init(),
            health=self.guard.init(),
        )

    @functools.cached_property
    def compiled_variables(self) -> Any:
        """`initial_variables` under `jit`, whose one trace also serves `variable_shapes`."""
        return devices.for_one_call(self.initial_variables)

    @functools.cached_property
    def variable_shapes(self) -> Variables:
        return self.compiled_variables.eval_shape()

    @functools.cached_property
    def shapes(self) -> TrainState:
        """The state's shapes and types, found without compiling."""
        return jax.eval_shape(self.initial_state, self.variable_shapes)

    @functools.cached_property
    def labels(self) -> Tree:
        """The task's label for each parameter, with those that `freeze` matches untrained."""
        params = self.variable_shapes.params
        paths = traverse_util.flatten_dict(params)
        held = set(matching(paths, self.freeze, "training.freeze"))
        if held and len(held) == len(paths):
            raise UserError("training.freeze matches every parameter, which leaves none to train.")

        def label(path: tuple[Any, ...], _: Any) -> Label:
            own = self.task.label(tuple(map(str, path)))
            return dataclasses.replace(own, trained=False) if path in held else own

        return traverse_util.path_aware_map(label, params)

    def sums(self, state: TrainState, batch: Batch, first_place: Any, remat: bool) -> Sums:
        """Returns the sums over `batch`, which starts at `first_place` in the global batch."""
        step_key = jax.random.fold_in(stream_key(self.seed, RandomStream.TRAINING), state.step)
        places = batch.get(PLACES, first_place + jnp.arange(len(next(iter(batch.values())))))
        keys, uniforms = jax.vmap(noise.stratified, (None, 0, None))(
            step_key, places, self.batch_size
        )
        dtype = jnp.dtype(self.precision)
        context = Context(
            keys,
            uniforms,
            training=True,
            remat=remat,
            dtype=dtype,
            step=state.step,
            ema=state.emas["ema"],
        )
        scale = self.loss_scale.factor(state.loss_scale)
        grads, loss = self.task.gradient(state.variables(), batch, context, scale)
        metrics = jax.tree.map(lambda x: x.sum(axis=0), averages(self.task, loss, context))
        return Sums(where_trained(grads, self.labels), metrics, loss.stats)

    def update(self, state: TrainState, sums: Sums) -> tuple[TrainState, dict[str, Average]]:
        """Returns the state after a step with the global batch's `sums`, and that step's metrics.

        A step that isn't finite moves only the step, the loss scale and the health.
        """
        stepped, figures = self._stepped(state, sums)
        loss = sums.metrics[self.task.loss_name]
        fault = self.guard.find_fault(loss, figures["grad_norm"], stepped.params)
        is_accepted, health = self.guard.update(state.health, fault)

        metrics = {f"train_{name}": average for name, average in sums.metrics.items()}
        metrics |= {name: Average(x, jnp.ones(())) for name, x in figures.items()}
        metrics = jax.tree.map(lambda x: jnp.where(is_accepted, x, 0), metrics)
        if state.loss_scale:
            metrics["log2_loss_scale"] = Average(state.loss_scale["log2"], jnp.ones(()))
        metrics["skipped_steps"] = Average(1.0 - is_accepted, jnp.ones(()))

        # A loss that isn't finite is no fault of the scale, which only the backward pass sees.
        scale = self.loss_scale.update(state.loss_scale, is_accepted, fault == int(Fault.GRADIENT))
        kept = _chosen(is_accepted, stepped, state)
        return kept.replace(step=state.step + 1, loss_scale=scale, health=health), metrics

    def _stepped(self, state: TrainState, sums: Sums) -> tuple[TrainState, dict[str, jax.Array]]:
        """Returns the state if the step counts, and figures to log."""
        weight = sums.metrics[self.task.loss_name].count
        divisor = weight * self.loss_scale.factor(state.loss_scale)
        grads = optax.tree.scale(jnp.where(weight > 0, 1 / divisor, 0), sums.grads)
        # Values that the layers' figures read are stored in any case, so that those change no bit.
        grads = jax.lax.optimization_barrier(grads)
        clipped, clipper, figures = self.clipper.update(grads, state.clipper)
        updates, opt_state = self.optimizer.update(
            clipped, state.opt_state, state.params, state.step, self.labels
        )
        params = jax.lax.optimization_barrier(optax.apply_updates(state.params, updates))
        averaged = jax.tree.map(lambda label: label.averaged, self.labels)
        emas = {
            name: ema.update(state.emas[name], params, state.step, averaged)
            for name, ema in self.emas.items()
        }
        stats = self.task.update_stats(state.stats, sums.stats)

        figures["param_norm"] = global_norm(params)
        figures["learning_rate"] = self.optimizer.rate(state.step)
        if self.layer_stats:
            figures |= _layer_figures(grads, state.params, params)
        moved = {"params": params, "stats": stats, "emas": emas, "opt_state": opt_state}
        return state.replace(**moved, clipper=clipper), figures


def build_train_step(config: ConfigDict, task: Task) -> TrainStep:
    optimizer, training = config.optimizer, config.training
    history = optimizer.clip_history if optimizer.adaptive_clip else 0
    emas: dict[str, MovingAverage] = {
        **{name: Ema(rate, optimizer.ema_warmup) for name, rate in rules.ema_rates(config).items()},
        **{name: PowerEma(width) for name, width in rules.power_widths(config).items()},
    }
    return TrainStep(
        task,
        build_optimizer(config),
        Clipper(optimizer.gradient_clip_norm, history, optimizer.clip_percentile),
        emas,
        Guard(training.max_bad_steps, training.zero_loss),
        training.seed,
        training.batch_size_train,
        training.precision,
        training.freeze,
        training.layer_stats,
    )


@dataclasses.dataclass(frozen=True)
class StepLayout:
    """How a step is laid over the devices and cut into micro-batches, and what it then costs.

    Attributes:
      memory_bytes: An estimate for one device.
      flops_per_step: Over all devices, without what rematerialisation computes again.
      update_flops: The optimiser's part of those.
      sum_shapes, metric_shapes: Of what `TrainStep.sums` and `TrainStep.update` return.
      packer: For a task whose examples differ in size, once the data is known.
    """

    sharding: Sharding
    micro_batches: int
    remat: bool
    memory_bytes: float
    flops_per_step: int
    update_flops: int
    sum_shapes: Sums
    metric_shapes: dict[str, Average]
    packer: Packer | None = None


class DeviceStep:
    """One device's part in a step, under pmap or `shard_map`.

    An accelerator loops over steps and micro-batches by itself. On the CPU the host runs both
    loops, because there XLA runs a convolution's backward pass about 30 times slower inside a loop.
    """

    def __init__(self, train_step: TrainStep, layout: StepLayout) -> None:
        self.train_step, self.layout, self._sharding = train_step, layout, layout.sharding
        self.loops_on_device = kernels.backend() in ("gpu", "tpu")
        self.host_accumulates = layout.micro_batches > 1 and not self.loops_on_device
        self._axes = self._sharding.mesh.axis_names
        self._share = train_step.batch_size // self._sharding.count
        self.micro_size = self._share // layout.micro_batches
        own_grads = self._sharding.shard_shapes(layout.sum_shapes.grads)
        self.own_sum_shapes = layout.sum_shapes._replace(grads=own_grads)
        sums = functools.partial(train_step.sums, remat=layout.remat)
        # As a function of its own, it rounds alike whatever else the step computes from its result.
        self._sums = jax.jit(blockwise.on_shards(sums, self._sharding, train_step.shapes))

    def steps(
        self,
        carry: Carry,
        inputs: Any,
        count: jax.Array,
        global_sums: Callable[..., Sums] | None = None,
    ) -> tuple[Carry, jax.Array]:
        """Returns the carry after `count` steps, and its streak once more, to outlive a donation.

        `inputs` are this device's batches, or its sums where the host accumulates. Outside pmap,
        `global_sums` is the method of that name under `shard_map`.
        """

        def step(i: Any, carry: Carry) -> Carry:
            sums = (global_sums or self.global_sums)(carry.state, inputs, i)
            state, metrics = self.train_step.update(carry.state, sums)
            return Carry(state, optax.tree.add(carry.metrics, metrics))

        carry = jax.lax.fori_loop(0, count, step, carry) if self.loops_on_device else step(0, carry)
        return carry, carry.state.health.streak

    def global_sums(self, state: TrainState, inputs: Any, i: Any) -> Sums:
        """Returns the sums of the call's step i, over all devices."""
        sums = inputs if self.host_accumulates else self._accumulated(state, _entry(inputs, i))
        grads = self._sharding.all_reduce(sums.grads, self.layout.sum_shapes.grads)
        return Sums(grads, *jax.lax.psum((sums.metrics, sums.stats), self._axes))

    def add_micro_batch(self, sums: Sums, state: TrainState, batch: Batch, number: Any) -> Sums:
        """Where the host accumulates, it calls this for each micro-batch, and then `steps`."""
        return optax.tree.add(sums, self._micro_sums(state, batch, number))

    def _accumulated(self, state: TrainState, batch: Batch) -> Sums:
        # The barrier keeps the steps per call, which follow the intervals, out of the step's code.
        batch = jax.lax.optimization_barrier(batch)
        if self.layout.micro_batches == 1:
            return self._micro_sums(state, _entry(batch, 0), 0)

        def add(i: jax.Array, sums: Sums) -> Sums:
            return optax.tree.add(sums, self._micro_sums(state, _entry(batch, i), i))

        zeros = optax.tree.zeros_like(self.own_sum_shapes)
        return jax.lax.fori_loop(0, self.layout.micro_batches, add, zeros)

    def _micro_sums(self, state: TrainState, batch: Batch, number: Any) -> Sums:
        """Under FSDP, a device has only its shards of the state, and gets those of the gradient."""
        first_place = jax.lax.axis_index(self._axes) * self._share + number * self.micro_size
        return self._sums(state, batch, first_place)


def _chosen(is_first: jax.Array, first: Any, second: Any) -> Any:
    """On a CPU a branch only copies, while a choice would compile a kernel for every array."""
    if kernels.backend() == "cpu":
        return jax.lax.cond(is_first, lambda: first, lambda: second)
    return optax.tree.where(is_first, first, second)


def _entry(tree: Any, i: Any) -> Any:
    return jax.tree.map(lambda x: x[i], tree)


def _layer_figures(*trees: Tree) -> dict[str, jax.Array]:
    """Behind the barrier, they share no work with the update, whose rounding that would change."""
    grads, before, after = jax.lax.optimization_barrier(trees)
    named = {"grad_norm": grads, "param_norm": after, "update_norm": optax.tree.sub(after, before)}
    return {
        key: x for name, tree in named.items() for key, x in _norms_by_layer(name, tree).items()
    }


def _norms_by_layer(figure: str, tree: Tree) -> dict[str, jax.Array]:
    """A layer is the dict that holds some arrays. TensorBoard groups by what is before the /."""
    layers = collections.defaultdict(list)
    for path, x in traverse_util.flatten_dict(tree).items():
        layers["/".join(map(str, path[:-1] or path))].append(x)
    return {f"layer_{figure}/{name}": optax.tree.norm(arrays) for name, arrays in layers.items()}
