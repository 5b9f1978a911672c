"""Stops weak trials and ranks the others, on validation data alone."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from vdm.errors import UserError, suggestion
from vdm.logs import log
from vdm.sweeps.ledger import Entry, Ledger
from vdm.sweeps.space import Trial
from vdm.tasks import find_task

_FEWEST_RIVALS = 3


def metric_of(config: ConfigDict) -> str:
    return config.sweep.metric or f"eval_{find_task(config.task).loss_name}"


class Referee:
    """Notes a trial's evaluations, and says when it should stop."""

    def __init__(
        self, config: ConfigDict, ledger: Ledger, trials: Sequence[Trial], own: Trial, data: str
    ) -> None:
        """Scores count only against those of the same `data`, evaluated in the same way."""
        self._sweep, self._metric = config.sweep, metric_of(config)
        self._ledger, self._own = ledger, own
        training = own.config.training
        examples = training.num_steps_eval and training.num_steps_eval * training.batch_size_eval
        self._subject = f"{data} {own.config.weights} {examples} {training.eval_seed}"
        self._others = [trial for trial in trials if trial.id != own.id]

    def __call__(self, step: int, scalars: Mapping[str, float]) -> bool:
        if self._metric not in scalars:
            raise UserError(
                f"sweep.metric is {self._metric}, but an evaluation gives {', '.join(scalars)}."
                f"{suggestion(self._metric, scalars)}"
            )
        name = f"{self._subject} {step}"
        scores = self._ledger.read(self._own)["scores"] | {name: dict(scalars)}
        self._ledger.write(self._own, "started", scores=scores)
        if not self._sweep.stop_share:
            return False
        theirs = (self._ledger.read(trial)["scores"].get(name, {}) for trial in self._others)
        rivals = [x[self._metric] for x in theirs if x.get(self._metric) is not None]
        return self._is_weak(step, scalars[self._metric], rivals)

    def _is_weak(self, step: int, score: float, rivals: list[float]) -> bool:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        kept, sweep = 100 * (1 - self._sweep.stop_share), self._sweep
        pruner = optuna.pruners.PercentilePruner(
            kept, n_startup_trials=_FEWEST_RIVALS, n_warmup_steps=sweep.stop_after
        )
        direction: Any = "maximize" if sweep.maximise else "minimize"
        study = optuna.create_study(direction=direction, pruner=pruner)
        for rival in rivals:
            study.add_trial(
                optuna.trial.create_trial(value=rival, intermediate_values={step: rival})
            )
        trial = study.ask()
        trial.report(score, step)
        return trial.should_prune()


def ranking(
    config: ConfigDict, trials: Sequence[Trial], entries: Sequence[Entry]
) -> list[dict[str, Any]]:
    """The settings all of whose seeds have finished, the best mean first."""
    entries = _comparable(metric_of(config), entries)
    metric, by_setting = metric_of(config), dict[str, list[tuple[Trial, Entry]]]()
    for trial, entry in zip(trials, entries, strict=True):
        by_setting.setdefault(repr(trial.setting), []).append((trial, entry))
    ranked = []
    for seeds in by_setting.values():
        results = [entry["result"] for _, entry in seeds if entry["state"] == "finished"]
        scores = [result[metric] for result in results]
        if len(scores) == len(seeds):
            spread = statistics.stdev(scores) if len(scores) > 1 else math.nan
            figures = {"mean": statistics.fmean(scores), "spread": spread, "seeds": len(scores)}
            runs = [result["workdir"] for result in results]
            ranked.append({"setting": seeds[0][0].setting, **figures, "runs": runs})
    return sorted(ranked, key=lambda row: row["mean"], reverse=config.sweep.maximise)


def _comparable(metric: str, entries: Sequence[Entry]) -> list[Entry]:
    """A finished trial is left out unless it has the metric, evaluated as most have."""

    def way(entry: Entry) -> tuple[Any, ...] | None:
        result = entry["result"] if entry["state"] == "finished" else {}
        is_scored = result.get("split") == "validation" and result.get(metric) is not None
        return (result["examples"], result["weights"], result["seed"]) if is_scored else None

    usual = collections.Counter(filter(None, map(way, entries))).most_common(1)
    kept = [x if usual and way(x) == usual[0][0] else {"state": "left out"} for x in entries]
    pairs = enumerate(zip(entries, kept, strict=True))
    if odd := [str(i) for i, (x, y) in pairs if x["state"] == "finished" and x is not y]:
        log.warning(
            f"The ranking leaves out trials {', '.join(odd)}. They have no {metric} on validation "
            "data, or were evaluated with other settings than the rest."
        )
    return kept
