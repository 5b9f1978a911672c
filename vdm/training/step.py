"""One training step, as pure functions: sums over micro-batches, then one update."""

import collections
import dataclasses
import fnmatch
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct, traverse_util
from ml_collections import ConfigDict

from vdm.config import rules
from vdm.data.packing import PLACES
from vdm.diffusion import noise
from vdm.diffusion.noise import RandomStream, stream_key
from vdm.errors import UserError
from vdm.optim import loss_scale
from vdm.optim.averages import Ema, MovingAverage, PowerEma
from vdm.optim.clipping import Clipper
from vdm.runtime import devices
from vdm.tasks.task import Average, Batch, Context, Label, Task, Tree, Variables, averages
from vdm.training.guard import Fault, Guard, Health
from vdm.training.optimizer import Optimizer, build_optimizer, where_trained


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


class Sums(NamedTuple):
    """What adds up over micro-batches and devices."""

    grads: Tree
    metrics: dict[str, Average]
    stats: Tree


@dataclasses.dataclass(frozen=True, eq=False)
class TrainStep:
    """One training step, as pure functions.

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
            loss_scale=loss_scale.init(self.precision),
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
        names = ["/".join(map(str, path)) for path in traverse_util.flatten_dict(params)]
        held = set()
        for pattern in self.freeze:
            if not (
                found := fnmatch.filter(names, pattern) + fnmatch.filter(names, pattern + "/*")
            ):
                raise UserError(
                    f"training.freeze has {pattern!r}, which matches no parameter. Their names are "
                    f"like {names[-1]}, and --dry_run lists them."
                )
            held |= set(found)
        if held and len(held) == len(names):
            raise UserError("training.freeze matches every parameter, which leaves none to train.")

        def label(path: tuple[Any, ...], _: Any) -> Label:
            path = tuple(map(str, path))
            own = self.task.label(path)
            return dataclasses.replace(own, trained=False) if "/".join(path) in held else own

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
        scale = loss_scale.factor(state.loss_scale, self.batch_size)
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
        scale = loss_scale.update(state.loss_scale, is_accepted, fault == int(Fault.GRADIENT))
        kept = optax.tree.where(is_accepted, stepped, state)
        return kept.replace(step=state.step + 1, loss_scale=scale, health=health), metrics

    def _stepped(self, state: TrainState, sums: Sums) -> tuple[TrainState, dict[str, jax.Array]]:
        """Returns the state if the step counts, and figures to log."""
        weight = sums.metrics[self.task.loss_name].count
        divisor = weight * loss_scale.factor(state.loss_scale, self.batch_size)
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

        figures["param_norm"] = optax.tree.norm(params)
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
