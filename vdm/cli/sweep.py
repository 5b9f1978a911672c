"""`--mode=sweep`: trains the trials that haven't ended, or one of them."""

import collections
import dataclasses
import functools
import os
import time
from typing import Any

from vdm.cli import train
from vdm.cli.command import Command
from vdm.errors import DivergedError, Interrupted, MachineError, Stopped, StoppedEarly, UserError
from vdm.evaluation.evaluator import choose_split
from vdm.experiment import Experiment
from vdm.io import storage
from vdm.io.logs import log
from vdm.loading import resolve
from vdm.runs import lease, record
from vdm.runtime import hosts, signals
from vdm.sweeps import launching, measure, ranking, space
from vdm.sweeps.space import Trial
from vdm.sweeps.trial_store import Entry, TrialStore, in_words

_ENDED = ("finished", "stopped early", "diverged")
_OPEN_DATA_KEYS = ("data.split_on_prepared", "data.dead_links")
_STOPPED = 75
_SECONDS_BETWEEN_TRIES = 5


def own_trial(command: Command, index: int) -> Trial:
    trials = _plan(command)
    if wanted := os.environ.get(launching.TRIAL):
        if not (trials := [trial for trial in trials if trial.id == wanted]):
            raise UserError("The config or its code has changed. Run the sweep again.")
        return trials[0]
    if index >= len(trials):
        raise UserError(f"There is no trial {index}. The sweep has 0 to {len(trials) - 1}.")
    return trials[index]


def describe(command: Command) -> dict[str, Any]:
    """`--dry_run`: the first trial's size, and the list."""
    trials = _plan(command)
    listed = {"count": len(trials), "trials": [trial.overrides for trial in trials]}
    return Experiment(trials[0].config).dry_run() | listed


def run(command: Command) -> dict[str, Any]:
    if command.config.sweep.trial >= 0:
        raise UserError("Give sweep.trial on the command line, and not in the file.")
    if hosts.count() > 1:
        raise UserError("A job of several hosts trains one trial. Name it in sweep.trial.")
    sweep = signals.watched(lambda: _Sweep(command))
    slots = launching.slots(command.config.sweep.parallel, os.environ)
    flags = ["--mode=sweep", f"--config={command.source}", f"--workdir={sweep.workdir}"]
    flags += [f"--log_level={command.log_level}", f"--trust_code={command.trust_code}"]
    flags += [f"--config.{k}={'True' if x is None else x}" for k, x in command.overrides.items()]
    waiting = signals.watched(sweep.waiting)
    commands = {i: ([*flags, f"--config.sweep.trial={i}"], sweep.trials[i].id) for i in waiting}
    log.info(f"{len(sweep.trials)} trials, of which {len(commands)} are still to train")
    launching.run_all(commands, slots, sweep.announce, sweep.note_exit)

    result = sweep.summary()
    if signals.is_requested() or sweep.was_cut_short:
        raise Stopped(result)
    if not (result["finished"] or result["stopped_early"]):
        error = DivergedError if result["diverged"] else UserError
        raise error(f"No trial finished. The first said: {result['trials'][0].get('error')}")
    return result


def run_one(command: Command, trial: Trial) -> dict[str, Any]:
    launching.stop_with_the_parent()
    sweep = signals.watched(lambda: _Sweep(command))
    if not hosts.from_process_0(lambda: sweep.has_ended(trial)):
        sweep.train(trial)
    entry = hosts.from_process_0(lambda: sweep.store.read(trial))
    return {"overrides": trial.overrides, "state": entry["state"], **entry.get("result", {})}


def _plan(command: Command) -> list[Trial]:
    return space.plan(
        command.config,
        lambda own: resolve(command.source, command.overrides | own, trust_code=command.trust_code),
    )


class _Sweep:
    def __init__(self, command: Command) -> None:
        self._command, self._config = command, command.config
        self.workdir, self.trials = command.writable_workdir(), _plan(command)
        self.store, self.was_cut_short = TrialStore(self.workdir, command.config_name), False
        self._experiments: dict[str, Experiment] = {}

    @functools.cached_property
    def _uncommon(self) -> str:
        return measure.why_uncommon(self._config, self.trials)

    def waiting(self) -> list[int]:
        """Reads the data first, so that a mistake there shows once and trials find it prepared."""
        if self._uncommon and self._config.sweep.stop_share:
            raise UserError(f"{self._uncommon} Or set sweep.stop_share to 0.")
        if self._uncommon:
            log.warning(self._uncommon)
        first = self._with_its_data(self.trials[0], unless_invalid=True)
        if first and not self._has_validation(first):
            log.warning("Without data.validation_size no trial is chosen as the best.")
        return [index for index, trial in enumerate(self.trials) if not self.has_ended(trial)]

    def has_ended(self, trial: Trial) -> bool:
        entry = self.store.read(trial)
        is_stopped = entry["state"] == "stopped early"
        if entry["state"] not in _ENDED or (is_stopped and not self._config.sweep.stop_share):
            return False
        if entry["steps"] != trial.config.training.num_steps_train and entry["state"] == "finished":
            return False
        is_there = "result" not in entry or record.read(storage.as_path(entry["result"]["workdir"]))
        experiment = self._with_its_data(trial)
        return bool(is_there and experiment and experiment.dataset.is_named_by(entry["data"]))

    def train(self, trial: Trial) -> None:
        """And notes how it ends."""
        given = self._command.overrides
        overrides = {k: x for k, x in given.items() if not k.startswith("sweep.")} | trial.overrides
        facts: dict[str, Any] = {"steps": trial.config.training.num_steps_train}

        def note(state: str, **more: Any) -> None:
            if hosts.is_process_0():
                self.store.write(trial, state, **facts, **more)

        try:
            experiment = signals.watched(functools.partial(self._with_its_data, trial))
            assert experiment is not None
            self._has_validation(experiment)
            config = resolve(trial.config, {k: str(experiment.config[k]) for k in _OPEN_DATA_KEYS})
            command = dataclasses.replace(self._command, config=config, overrides=overrides)
            facts["data"] = experiment.dataset.fingerprint
            pruner = ranking.Pruner(self._config, self.store, self.trials, trial, facts["data"])
            note("started")
            note("finished", result=_when_free(lambda: train.run(command, pruner)))
        except StoppedEarly as stop:
            log.info(str(stop))
            note("stopped early", result=stop.result)
        except DivergedError as error:
            note("diverged", error=str(error))
            raise
        except Exception as error:
            is_ours = isinstance(error, UserError | MachineError)
            note("failed", error=str(error) if is_ours else repr(error))
            raise

    def announce(self, index: int) -> None:
        trial = self.trials[index]
        self.store.write(trial, "started")
        log.info(f"Trial {index}: {in_words(trial.overrides)}")

    def note_exit(self, index: int, code: int) -> None:
        trial = self.trials[index]
        self.was_cut_short |= code == _STOPPED
        if code not in (0, _STOPPED) and self.store.read(trial)["state"] == "started":
            how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
            self.store.write(trial, "failed", error=f"Its process {how}.")
        log.info(f"Trial {index}: {self.store.read(trial)['state']}")

    def summary(self) -> dict[str, Any]:
        entries = [self.store.read(trial) for trial in self.trials]
        states = collections.Counter(entry["state"] for entry in entries)
        metric = measure.metric_of(self._config)
        unranked = self._uncommon or ranking.why_incomparable(self.trials, entries)
        ranked = [] if unranked else ranking.ranking(self._config, self.trials, entries)
        if unranked:
            log.warning(unranked)
        return {
            "workdir": str(self.workdir),
            "count": len(entries),
            **{state.replace(" ", "_"): states[state] for state in (*_ENDED, "failed")},
            "metric": metric,
            "best": ranked[0] if ranked else None,
            "ranking": ranked,
            "unranked": unranked or None,
            "trials": [_line(*pair, metric) for pair in zip(self.trials, entries, strict=True)],
        }

    def _with_its_data(self, trial: Trial, unless_invalid: bool = False) -> Experiment | None:
        """One experiment stands for all trials that read the same."""
        config = trial.config
        key = repr((config.task, config.data.to_dict(), config.get("model", {}).get("conditions")))
        if key not in self._experiments:
            try:
                self._experiments[key] = self._as_its_trials_were(Experiment(config))
            except UserError:
                if unless_invalid:  # that trial will say so, and the others go on
                    return None
                raise
        return self._experiments[key]

    def _as_its_trials_were(self, experiment: Experiment) -> Experiment:
        """Further trials get the split and the links of those that have finished."""

        def open_keys() -> list[Any]:
            entries = (self.store.read(trial) for trial in self.trials)
            results = {x["data"]: x["result"] for x in entries if "result" in x}
            runs = (record.read(storage.as_path(result["workdir"])) for result in results.values())
            return [
                [
                    run.data_fingerprint,
                    {k: x for k in _OPEN_DATA_KEYS if (x := run.config["data"].get(k[5:]))},
                ]
                for run in filter(None, runs)
            ]

        for fingerprint, values in hosts.from_process_0(open_keys):
            if values and (other := experiment.with_keys(values)).dataset.is_named_by(fingerprint):
                return other
        return experiment

    def _has_validation(self, experiment: Experiment) -> bool:
        split = choose_split(experiment.config, experiment.dataset, in_training=True)
        if split != "validation" and self._config.sweep.stop_share:
            raise UserError(
                f"sweep.stop_share chooses on validation data, but training evaluates on {split}. "
                "Set data.validation_size."
            )
        return split == "validation"


def _line(trial: Trial, entry: Entry, metric: str) -> dict[str, Any]:
    facts = entry.get("result", {}) | entry
    shown = ("state", "workdir", "step", "split", metric, "error")
    return {"overrides": trial.overrides} | {name: facts[name] for name in shown if name in facts}


def _when_free(work: Any) -> dict[str, Any]:
    """Waits for the run's lease, since the same trial of a killed sweep may still be saving."""
    while True:
        try:
            return work()
        except lease.TakenError:
            log.info("Waiting for the job that still trains this trial")
            time.sleep(_SECONDS_BETWEEN_TRIES)
            if signals.is_requested():
                raise Interrupted from None
