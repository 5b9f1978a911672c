"""Ranks the trials and stops weak ones, on validation data alone.

That takes a common measure: a figure that means the same in all of them.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.config.evaluators import EXAMPLES
from vdm.errors import UserError, suggestion
from vdm.evaluation import intervals
from vdm.evaluation.intervals import Measurement
from vdm.experiment import Experiment
from vdm.io import storage
from vdm.io.logs import log
from vdm.plan.configs import read_config
from vdm.runs import result_files
from vdm.runs.result_files import Result
from vdm.tasks import find_task
from vdm.tasks.denoising.task import DenoisingTask
from vdm.tasks.masked import MaskedTask
from vdm.tasks.task import Context, Task, batch_spec
from vdm.tools.sweeps import space
from vdm.tools.sweeps.space import Point, Trial
from vdm.tools.sweeps.trial_store import Entry, TrialStore, in_words

_FEWEST_RIVALS = 3
_WAY_OUT = "To rank by a common measure, such as a metric of the samples, name it in sweep.metric."


def metric_of(config: ConfigDict) -> str:
    return config.sweep.metric or f"eval_{find_task(config.task).loss_name}"


def uncommon_by_arm(config: ConfigDict, trials: Sequence[Trial]) -> dict[str, dict[str, str]]:
    """Returns each arm's figures that mean another thing than the baseline's, with the reasons."""
    firsts = {trial.arm: trial for trial in reversed(trials)}
    base, found = firsts[space.baseline(config.sweep)], dict[str, dict[str, str]]()
    for arm, trial in firsts.items():
        losses = (*_of_the_loss(base.task), *_of_the_loss(trial.task))
        names = dict.fromkeys([metric_of(config), *losses])
        reasons = {name: why_uncommon(config, [base, trial], name) for name in names}
        found[arm] = {name: reason for name, reason in reasons.items() if reason}
    return found


def why_uncommon(config: ConfigDict, trials: Sequence[Trial], metric: str) -> str:
    """Returns the reason why the metric means another thing in some trials, or ''."""
    tasks, first = list({x.config.task: x.task for x in trials}.values()), trials[0]
    for task in tasks:
        if task.loss_is_bound and task.loss_name != "bpd":
            raise UserError(f'{task.__name__} has loss_is_bound, so its loss_name must be "bpd".')
    owners = [task for task in tasks if metric in _of_the_loss(task)]
    if metric == "eval_bpd" and all(map(_gives_a_bound, tasks)):
        return ""
    if owners and len(tasks) > 1:
        return (
            f"task changes what {metric} measures. A task whose loss is a bound in bits/dim says "
            f"so with loss_is_bound. {_WAY_OUT}"
        )
    schema = tasks[0].keys
    for name in dict.fromkeys(name for trial in trials for name in trial.overrides):
        other = next((trial for trial in trials if trial.value(name) != first.value(name)), None)
        key = next((schema[k] for k in schema if f"{name}.".startswith(f"{k}.")), None)
        if not (other and key and (owners or metric == f"eval_{name.rpartition('.')[2]}")):
            continue
        # Naming the metric says that it is common, where a task of the user's doesn't say.
        is_unknown = plugins.is_user_code(first.config.task) and config.sweep.metric != metric
        if key.changes_loss or (is_unknown and len(tasks) == 1 and _differ(first, other, name)):
            return f"{name} changes what {metric} measures. {_WAY_OUT}"
    return ""


def _gives_a_bound(task: type[Task]) -> bool:
    """Says whether its `eval_bpd` is a bound. Two tasks give one beside their loss."""
    adds_one = issubclass(task, DenoisingTask | MaskedTask) and task.loss_name != "bpd"
    return task.loss_is_bound or adds_one


def _of_the_loss(task: type[Task]) -> tuple[str, str]:
    return f"eval_{task.loss_name}", "eval_condition_gain"


def _differ(first: Trial, other: Trial, name: str) -> bool:
    """Says whether that key alone gives the very same weights another loss in evaluation."""
    changed = read_config(first.config, {name: str(other.value(name))})
    (shapes, program, constants), theirs = map(_traced_loss, (first.config, changed))
    is_same = program == theirs[1] and all(map(np.array_equal, constants, theirs[2]))
    return shapes == theirs[0] and not is_same


def _traced_loss(config: ConfigDict) -> tuple[Any, str, Sequence[Any]]:
    task = Experiment(config).task
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    context = Context(jax.random.split(jax.random.key(0), 2), jnp.zeros(2), ema=shapes.params)
    traced = jax.make_jaxpr(task.evaluated_loss)(shapes, batch_spec(task, 2), context)
    return shapes, str(traced), traced.consts


class Pruner:
    """Early stopping: notes a trial's evaluations, and says when it should stop."""

    def __init__(
        self, config: ConfigDict, store: TrialStore, points: Sequence[Point], own: Trial, data: str
    ) -> None:
        """Scores count only against those of the same `data`, evaluated in the same way."""
        self._sweep, self._metric = config.sweep, metric_of(config)
        self._store, self._own = store, own
        training = own.config.training
        examples = training.num_steps_eval and training.num_steps_eval * training.batch_size_eval
        self._subject = f"{data} {own.config.weights} {examples} {training.eval_seed}"
        size = own.overrides.get("data.validation_size")
        alike = (x for x in points if x.overrides.get("data.validation_size") == size)
        self._others = [x for x in alike if x.overrides != own.overrides]

    def __call__(self, step: int, scalars: Mapping[str, float]) -> bool:
        if self._sweep.metric and self._metric not in scalars:
            raise UserError(
                f"sweep.metric is {self._metric}, but an evaluation gives {', '.join(scalars)}."
                f"{suggestion(self._metric, scalars)}"
            )
        name = f"{self._subject} {step}"
        scores = self._store.read(self._own)["scores"] | {name: dict(scalars)}
        self._store.write(self._own, "started", scores=scores)
        if not self._sweep.stop_share or self._metric not in scalars:
            return False
        entries = sorted(self._store.entries_of(self._others), key=lambda x: x["time"])
        latest = {in_words(x["overrides"]): x for x in entries}  # An edit gives another id.
        theirs = (entry["scores"].get(name, {}) for entry in latest.values())
        rivals = [x[self._metric] for x in theirs if x.get(self._metric) is not None]
        return self._is_weak(step, scalars[self._metric], rivals)

    def _is_weak(self, step: int, score: float, rivals: list[float]) -> bool:
        """Says whether it is worse than the percentile of the rivals that the sweep keeps."""
        if step < self._sweep.stop_after or len(rivals) < _FEWEST_RIVALS:
            return False
        sign = -1 if self._sweep.maximise else 1
        limit = np.quantile(sign * np.array(rivals), 1 - self._sweep.stop_share)
        return not sign * score <= limit


def why_incomparable(trials: Sequence[Trial], entries: Sequence[Entry]) -> str:
    """Returns a reason if swept keys of the data gave trials other validation examples, or ''."""
    results = [x["result"] for x in entries if x["state"] == "finished"]
    examples = {x["settings"][EXAMPLES] for x in results if "settings" in x}
    if len(examples) < 2 or not any(n.startswith("data.") for x in trials for n in x.overrides):
        return ""
    return "The trials were evaluated on different examples, so none is ranked."


class Ranked(NamedTuple):
    """The settings whose seeds have all finished, the best mean first."""

    rows: list[dict[str, Any]]
    best: dict[str, Any] | None = None
    draws_needed: int | None = None


def ranking(config: ConfigDict, trials: Sequence[Trial], entries: Sequence[Entry]) -> Ranked:
    """The first is the best. Among arms, it must beat each other arm's own first to be so."""
    metric, maximise = metric_of(config), config.sweep.maximise
    by_setting = collections.defaultdict(list)
    for trial, result in zip(trials, _comparable(config, trials, entries), strict=True):
        by_setting[repr((trial.arm, trial.setting))].append((trial, result))
    found = [_Setting.of(x, metric) for x in by_setting.values() if all(y for _, y in x)]
    if not found:
        return Ranked([])
    found.sort(key=lambda setting: setting.row["mean"], reverse=maximise)
    first, *rest = found

    behind = [intervals.of_difference(setting.by_seed, first.by_seed) for setting in rest]
    rows = [first.row] + [
        setting.row | {"from_first": gap and {"value": gap.value, "margin": gap.whole_margin}}
        for setting, gap in zip(rest, behind, strict=True)
    ]
    is_clear = intervals.is_best(first.by_seed, [x.by_seed for x in rest], maximise)
    best = first.row | {"is_clear": is_clear and len(found) == len(by_setting)}
    needed = intervals.most_draws_needed(behind)
    if not config.sweep.arms:
        return Ranked(rows, best, needed)
    rivals = {x.row["arm"]: x.by_seed for x in reversed(rest) if x.row["arm"] != first.row["arm"]}
    is_whole = len(rivals) == len(config.sweep.arms) - 1
    is_best = is_whole and intervals.is_best(first.by_seed, list(rivals.values()), maximise)
    return Ranked(rows, best if is_best else None, needed)


class _Setting(NamedTuple):
    row: dict[str, Any]
    by_seed: dict[int, Measurement]

    @classmethod
    def of(cls, finished: Sequence[tuple[Trial, Result]], metric: str) -> "_Setting":
        by_seed = {x.config.training.seed: _measured(x, result, metric) for x, result in finished}
        mean, trial = intervals.of_mean(list(by_seed.values())), finished[0][0]
        arm = {"arm": trial.arm, "by_seed": [one.value for one in by_seed.values()]}
        row = {**(arm if trial.arm else {}), "setting": trial.setting, "mean": mean.value}
        row |= {"margin": mean.whole_margin, "spread": mean.spread, "seeds": mean.seeds}
        return cls(row | {"runs": [result["workdir"] for _, result in finished]}, by_seed)


def _measured(trial: Trial, result: Result, metric: str) -> Measurement:
    """The run has the deviations, if it hasn't trained on. Else the standard error must do."""
    try:
        kept = result_files.read_in_training(storage.as_path(result["workdir"]))
    except result_files.DamagedError as error:
        log.warning(f"{result['workdir']}: {error}")
        kept = {}
    if all(kept.get(name) == result[name] for name in ("step", metric)):
        result = kept
    return intervals.measurement(result, metric, trial.config.training.eval_repeats)


def _comparable(
    config: ConfigDict, trials: Sequence[Trial], entries: Sequence[Entry]
) -> list[Result]:
    """Returns each trial's result, or {} unless it has the metric, evaluated as most baselines."""
    metric, baseline = metric_of(config), space.baseline(config.sweep)
    results: list[Result] = [
        entry["result"] if entry["state"] == "finished" else {} for entry in entries
    ]
    # A setting counts if all trials have recorded it, and the sweep doesn't vary it on purpose.
    recorded = [{"weights", *result.get("settings", {})} for result in results if result]
    varied = {"sample.seed", *(name for trial in trials for name in trial.overrides)}
    names = ["examples", "seed", *sorted(set.intersection(*recorded or [set()]) - varied)]

    def way(result: Result) -> str:
        is_scored = result.get("split") == "validation" and result.get(metric) is not None
        facts = result | result.get("settings", {})
        return repr([facts[name] for name in names]) if is_scored else ""

    ways = list(map(way, results))
    of_baseline = [x for x, trial in zip(ways, trials, strict=True) if x and trial.arm == baseline]
    counts = collections.Counter(of_baseline or filter(None, ways))
    usual = max(counts, key=counts.__getitem__, default=None)
    if odd := [str(i) for i, result in enumerate(results) if result and ways[i] != usual]:
        log.warning(
            f"The ranking leaves out trials {', '.join(odd)}. They have no {metric} on validation "
            "data, or were evaluated on other examples or with other settings than the rest."
        )
    return [result if x == usual else {} for result, x in zip(results, ways, strict=True)]
