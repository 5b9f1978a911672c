"""Stops weak trials and ranks the others, on validation data alone."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vdm.errors import UserError, suggestion
from vdm.evaluation import intervals
from vdm.evaluation.settings import EXAMPLES
from vdm.io.logs import log
from vdm.sweeps.measure import metric_of
from vdm.sweeps.space import Point, Trial
from vdm.sweeps.trial_store import Entry, TrialStore, in_words

_FEWEST_RIVALS = 3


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
        if self._metric not in scalars:
            raise UserError(
                f"sweep.metric is {self._metric}, but an evaluation gives {', '.join(scalars)}."
                f"{suggestion(self._metric, scalars)}"
            )
        name = f"{self._subject} {step}"
        scores = self._store.read(self._own)["scores"] | {name: dict(scalars)}
        self._store.write(self._own, "started", scores=scores)
        if not self._sweep.stop_share:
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


def ranking(
    config: ConfigDict, trials: Sequence[Trial], entries: Sequence[Entry]
) -> list[dict[str, Any]]:
    """Returns the settings all of whose seeds have finished, the best mean first."""
    entries = _comparable(metric_of(config), entries)
    metric, by_setting = metric_of(config), dict[str, list[tuple[Trial, Entry]]]()
    for trial, entry in zip(trials, entries, strict=True):
        by_setting.setdefault(repr((trial.arm, trial.setting)), []).append((trial, entry))
    ranked = []
    for seeds in by_setting.values():
        results = [entry["result"] for _, entry in seeds if entry["state"] == "finished"]
        scores = [result[metric] for result in results]
        if len(scores) == len(seeds):
            spread = statistics.stdev(scores) if len(scores) > 1 else math.nan
            figures = {"mean": statistics.fmean(scores), "spread": spread, "seeds": len(scores)}
            runs = [result["workdir"] for result in results]
            arm = {"arm": seeds[0][0].arm, "by_seed": scores} if config.sweep.arms else {}
            ranked.append({**arm, "setting": seeds[0][0].setting, **figures, "runs": runs})
    return sorted(ranked, key=lambda row: row["mean"], reverse=config.sweep.maximise)


def best(config: ConfigDict, ranked: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Returns the first. Among arms, it must beat each other arm's own first by their interval."""
    if not (ranked and config.sweep.arms):
        return next(iter(ranked), None)
    firsts = {row["arm"]: dict(enumerate(row["by_seed"])) for row in reversed(ranked)}
    own, is_whole = firsts.pop(ranked[0]["arm"]), len(firsts) == len(config.sweep.arms) - 1
    is_best = is_whole and intervals.is_best(own, list(firsts.values()), config.sweep.maximise)
    return ranked[0] if is_best else None


def _comparable(metric: str, entries: Sequence[Entry]) -> list[Entry]:
    """A finished trial is left out unless it has the metric, evaluated as most have."""
    # Trials of format 1 didn't record them.
    all_have_settings = all("settings" in x["result"] for x in entries if x["state"] == "finished")

    def way(entry: Entry) -> tuple[Any, ...] | None:
        result = entry["result"] if entry["state"] == "finished" else {}
        is_scored = result.get("split") == "validation" and result.get(metric) is not None
        if not is_scored:
            return None
        settings = result["settings"] if all_have_settings else {}
        return result["examples"], result["weights"], result["seed"], repr(settings)

    usual = collections.Counter(filter(None, map(way, entries))).most_common(1)
    kept = [x if usual and way(x) == usual[0][0] else {"state": "left out"} for x in entries]
    pairs = enumerate(zip(entries, kept, strict=True))
    if odd := [str(i) for i, (x, y) in pairs if x["state"] == "finished" and x is not y]:
        log.warning(
            f"The ranking leaves out trials {', '.join(odd)}. They have no {metric} on validation "
            "data, or were evaluated with other settings than the rest."
        )
    return kept
