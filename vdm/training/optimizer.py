"""AdamW (Loshchilov and Hutter 2019) with its schedule and clipping."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from vdm.tasks.task import Tree


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The rate follows the run's step and not a count of its own, as in google-research/vdm."""

    schedule: optax.Schedule
    args: Mapping[str, float]
    clip_norm: float

    def init(self, params: Tree, labels: Tree) -> Any:
        return self._adamw(0.0, labels).init(params)

    def update(
        self, grads: Tree, state: Any, params: Tree, step: jax.Array, labels: Tree
    ) -> tuple[Tree, Any, dict[str, jax.Array]]:
        """The new parameters, the new state, and figures to log."""
        grads = _where_trained(grads, labels)
        norm = optax.tree.norm(grads)
        figures = {"grad_norm": norm}
        if self.clip_norm:
            grads, _ = clip_by_global_norm(grads, self.clip_norm, norm)
            figures["clipped_share"] = (norm > self.clip_norm).astype(jnp.float32)
        rate = jnp.asarray(self.schedule(step), jnp.float32)
        updates, state = self._adamw(rate, labels).update(grads, state, params)
        params = optax.apply_updates(params, _where_trained(updates, labels))
        figures |= {"param_norm": optax.tree.norm(params), "learning_rate": rate}
        return params, state, figures

    def _adamw(self, rate: Any, labels: Tree) -> optax.GradientTransformation:
        decayed = jax.tree.map(lambda label: label.decayed, labels)
        return optax.adamw(rate, mask=decayed, **self.args)


def build_optimizer(config: ConfigDict) -> Optimizer:
    peak = config.optimizer.learning_rate
    warmup, total = config.training.num_steps_lr_warmup, config.training.num_steps_train
    if config.optimizer.lr_decay and total > warmup:
        after_warmup = optax.linear_schedule(peak, 0.0, total - warmup)
    else:
        after_warmup = optax.constant_schedule(peak)
    schedule = after_warmup
    if warmup:
        rising = optax.linear_schedule(0.0, peak, warmup)
        schedule = optax.join_schedules([rising, after_warmup], [warmup])
    return Optimizer(schedule, config.optimizer.args.to_dict(), config.optimizer.gradient_clip_norm)


def clip_by_global_norm(pytree: Tree, clip_norm: float, use_norm: Any = None) -> tuple[Tree, Any]:
    """The tree scaled down to a norm of at most `clip_norm`, and its norm before that."""
    norm = optax.tree.norm(pytree) if use_norm is None else use_norm
    return optax.tree.scale(clip_norm / jnp.maximum(norm, clip_norm), pytree), norm


def _where_trained(tree: Tree, labels: Tree) -> Tree:
    return jax.tree.map(lambda x, label: x if label.trained else jnp.zeros_like(x), tree, labels)
