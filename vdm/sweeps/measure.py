"""Whether the trials' figures are a common measure, by which they can be ranked."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.loading import resolve
from vdm.sweeps.space import Trial
from vdm.tasks import build_task, find_task
from vdm.tasks.task import Context, batch_spec
from vdm.tasks.variational.task import VariationalTask


def metric_of(config: ConfigDict) -> str:
    return config.sweep.metric or f"eval_{find_task(config.task).loss_name}"


def why_uncommon(config: ConfigDict, trials: Sequence[Trial], metric: str = "") -> str:
    """Returns the reason why the metric means another thing in some trials, or ''."""
    task, metric, first = find_task(config.task), metric or metric_of(config), trials[0]
    of_the_loss = (f"eval_{task.loss_name}", "eval_condition_gain")
    tasks = (find_task(name) for name in {trial.config.task for trial in trials})
    if metric == "eval_bpd" and all(issubclass(x, VariationalTask) for x in tasks):
        return ""  # Each of them evaluates the bound.
    for name in dict.fromkeys(name for trial in trials for name in trial.overrides):
        other = next((trial for trial in trials if trial.value(name) != first.value(name)), None)
        key = next((task.keys[k] for k in task.keys if f"{name}.".startswith(f"{k}.")), None)
        if other is None or metric not in (*of_the_loss, f"eval_{name.rpartition('.')[2]}"):
            continue
        # Naming the metric says that it is common, where a task of the user's doesn't say.
        is_unknown = key and plugins.is_user_code(config.task) and config.sweep.metric != metric
        if (
            name == "task"
            or (key and key.changes_loss)
            or (is_unknown and _differ(first, other, name))
        ):
            return (
                f"{name} changes what {metric} measures, so that can't rank the trials. Name a "
                "common measure in sweep.metric, such as a metric of the samples."
            )
    return ""


def _differ(first: Trial, other: Trial, name: str) -> bool:
    """Says whether that key alone gives the very same weights another loss in evaluation."""
    changed = resolve(first.config, {name: str(other.value(name))})
    (shapes, program, constants), theirs = map(_traced_loss, (first.config, changed))
    is_same = program == theirs[1] and all(map(np.array_equal, constants, theirs[2]))
    return shapes == theirs[0] and not is_same


def _traced_loss(config: ConfigDict) -> tuple[Any, str, Sequence[Any]]:
    task = build_task(config)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    context = Context(jax.random.split(jax.random.key(0), 2), jnp.zeros(2), ema=shapes.params)
    traced = jax.make_jaxpr(task.evaluated_loss)(shapes, batch_spec(task, 2), context)
    return shapes, str(traced), traced.consts
