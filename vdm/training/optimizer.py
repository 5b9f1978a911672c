"""An optax optimiser with its schedule. The default is AdamW (Loshchilov and Hutter 2019)."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from vdm import plugins
from vdm.config import rules
from vdm.tasks.task import Tree


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The rate follows the run's step and not a count of its own, as in google-research/vdm."""

    make: Callable[..., optax.GradientTransformation]
    args: Mapping[str, Any]
    schedule: optax.Schedule

    def init(self, params: Tree, labels: Tree) -> Any:
        return self._at(self.rate(0), labels).init(params)

    def update(
        self, grads: Tree, state: Any, params: Tree, step: jax.Array, labels: Tree
    ) -> tuple[Tree, Any]:
        """What to add to the parameters, and the new state."""
        updates, state = self._at(self.rate(step), labels).update(grads, state, params)
        return where_trained(updates, labels), state

    def rate(self, step: Any) -> jax.Array:
        return jnp.asarray(self.schedule(step), jnp.float32)

    def describe(self) -> str:
        args = ", ".join(f"{name}={value!r}" for name, value in self.args.items())
        return f"{self.make.__name__}({args})"

    def _at(self, rate: jax.Array, labels: Tree) -> optax.GradientTransformation:
        decayed = jax.tree.map(lambda label: label.decayed, labels)
        masks = {"mask": decayed, "weight_decay_mask": decayed}
        return plugins.bind(self.make, "optimizer.args", self.args, **masks)(rate)


def build_optimizer(config: ConfigDict) -> Optimizer:
    peak = config.optimizer.learning_rate
    warmup, total = config.training.num_steps_lr_warmup, config.training.num_steps_train
    course = rules.lr_schedule(config.optimizer.lr_schedule, config.optimizer.lr_decay)
    if course == "constant" or total <= warmup:
        schedule = optax.constant_schedule(peak)
    elif course == "linear":
        schedule = optax.linear_schedule(peak, 0.0, total - warmup)
    else:
        schedule = optax.cosine_decay_schedule(peak, total - warmup)
    if warmup:
        rising = optax.linear_schedule(0.0, peak, warmup)
        schedule = optax.join_schedules([rising, schedule], [warmup])
    return Optimizer(*rules.optimizer(config), schedule)


def where_trained(tree: Tree, labels: Tree) -> Tree:
    return jax.tree.map(lambda x, label: x if label.trained else jnp.zeros_like(x), tree, labels)
