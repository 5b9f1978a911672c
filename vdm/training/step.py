"""One training step, as pure functions: sums over micro-batches, then one update."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util

from vdm.diffusion import noise
from vdm.streams import Stream, stream_key
from vdm.tasks.task import Average, Batch, Context, Task, Tree, Variables, averages
from vdm.training.ema import Ema
from vdm.training.optimizer import Optimizer
from vdm.training.state import TrainState


class Sums(NamedTuple):
    """What adds up over micro-batches and devices."""

    grads: Tree
    metrics: dict[str, Average]
    stats: Tree


@dataclasses.dataclass(frozen=True, eq=False)
class StepRule:
    task: Task
    optimizer: Optimizer
    ema: Ema
    seed: int
    batch_size: int  # global

    def initial_variables(self) -> Variables:
        return self.task.init(stream_key(self.seed, Stream.WEIGHTS))

    def initial_state(self, variables: Variables) -> TrainState:
        params = variables.params
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            params=params,
            frozen=variables.frozen,
            stats=variables.stats,
            emas={"ema": params},
            opt_state=self.optimizer.init(params, self._labels),
        )

    @functools.cached_property
    def shapes(self) -> TrainState:
        """The state's shapes and types, found without compiling."""
        return jax.eval_shape(self.initial_state, self._variable_shapes)

    def sums(self, state: TrainState, batch: Batch, first_place: Any, remat: bool) -> Sums:
        """The sums over `batch`, whose examples start at `first_place` in the global batch."""
        step_key = jax.random.fold_in(stream_key(self.seed, Stream.TRAINING), state.step)
        places = first_place + jnp.arange(len(next(iter(batch.values()))))
        keys, uniforms = jax.vmap(noise.stratified, (None, 0, None))(
            step_key, places, self.batch_size
        )
        context = Context(keys, uniforms, training=True, remat=remat)
        grads, loss = self.task.gradient(state.variables(), batch, context, jnp.ones(()))
        metrics = jax.tree.map(lambda x: x.sum(axis=0), averages(self.task, loss, context))
        return Sums(grads, metrics, loss.stats)

    def update(self, state: TrainState, sums: Sums) -> tuple[TrainState, dict[str, Average]]:
        """The state after a step with the global batch's `sums`, and that step's metrics."""
        weight = sums.metrics[self.task.loss_name].count
        grads = optax.tree.scale(jnp.where(weight > 0, 1 / weight, 0), sums.grads)
        params, opt_state, figures = self.optimizer.update(
            grads, state.opt_state, state.params, state.step, self._labels
        )
        averaged = jax.tree.map(lambda label: label.averaged, self._labels)
        state = state.replace(
            step=state.step + 1,
            params=params,
            stats=self.task.update_stats(state.stats, sums.stats),
            emas={"ema": self.ema.update(state.emas["ema"], params, state.step, averaged)},
            opt_state=opt_state,
        )
        metrics = {f"train_{name}": average for name, average in sums.metrics.items()}
        return state, metrics | {name: Average(x, jnp.ones(())) for name, x in figures.items()}

    @functools.cached_property
    def _variable_shapes(self) -> Variables:
        return jax.eval_shape(self.initial_variables)

    @functools.cached_property
    def _labels(self) -> Tree:
        return traverse_util.path_aware_map(
            lambda path, _: self.task.label(tuple(map(str, path))), self._variable_shapes.params
        )
