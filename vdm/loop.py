"""The training loop, and what falls due in it."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from ml_collections import ConfigDict

from vdm import images
from vdm.errors import DivergedError, Interrupted, MachineError, Stopped, StoppedEarly
from vdm.evaluation import estimate
from vdm.evaluation.evaluator import Evaluator
from vdm.evaluation.sampling import Sampler, joined
from vdm.logs import log
from vdm.progress import Progress, progress
from vdm.runs.keeper import Keeper
from vdm.runs.opening import Start
from vdm.tasks.task import Task
from vdm.training import devices, hosts, signals
from vdm.training.diagnosis import Diagnosis
from vdm.training.pace import Pace
from vdm.training.replicas import Replicas
from vdm.training.trainer import Trainer

_Result = TypeVar("_Result")
_PROFILED_STEPS = 5

# Says from a step's figures on validation data whether the run should end there.
Referee = Callable[[int, Mapping[str, float]], bool] | None


def intervals(config: ConfigDict) -> list[int]:
    training = config.training
    every = [training[f"steps_per_{what}"] for what in ("logging", "save", "eval", "sample")]
    return [*every, training.keep_every] if training.keep_every else every


@dataclasses.dataclass
class Loop:
    """Every host runs it, and all take the same turns: whatever depends on a clock or on a signal
    is agreed first."""

    config: ConfigDict
    task: Task
    start: Start
    trainer: Trainer
    pace: Pace
    evaluator: Evaluator
    sampler: Sampler | None
    keeper: Keeper
    diagnosis: Diagnosis

    def __post_init__(self) -> None:
        self._last_step = self.config.training.num_steps_train
        self._intervals = intervals(self.config)
        self._logged_step = self.start.logged_step
        self._is_attended = self.start.is_attended
        self._report: dict[str, Any] = {}
        self._evaluation: dict[str, Any] = {}
        self._saved_at = time.monotonic()
        self._replicas = Replicas()

    def run(self, referee: Referee = None) -> dict[str, Any]:
        """Trains to the last step, and returns the run's result."""
        trainer = self.trainer
        try:
            with progress("Training", self._last_step, "steps", trainer.step) as bar:
                if not self._is_attended:
                    self._attend()
                while trainer.step < self._last_step:
                    self._ask(referee)
                    self._train(bar)
                    self._attend()
        except Interrupted:
            self._save()
            self.keeper.saved_steps()
            raise Stopped(self._result()) from None
        except (DivergedError, MachineError):
            raise
        except Exception:
            self._rescue()
            raise
        self.keeper.saved_steps()
        return self._result()

    def _ask(self, referee: Referee) -> None:
        if referee is None or self._report.get("score") is None:
            return
        if hosts.from_leader(lambda: referee(self.trainer.step, self._report["scalars"])):
            self._save()
            self.keeper.saved_steps()
            raise StoppedEarly(self._result())

    def _train(self, bar: Progress) -> None:
        """One device call, which ends where the next thing is due at the latest."""
        trainer, training = self.trainer, self.config.training
        self.keeper.check()
        minutes = (time.monotonic() - self._saved_at) / 60
        wishes = (signals.is_requested(), 0 < training.minutes_per_save <= minutes)
        if hosts.count() > 1:
            trainer.wait()
        must_stop, must_save, fewest = hosts.most([*wishes, -trainer.steps_per_call])
        if must_stop or must_save:
            self._checked_save()
        if must_stop:
            raise Interrupted

        until_due = (interval - trainer.step % interval for interval in self._intervals)
        most = min(self._last_step - trainer.step, *until_due)
        if training.profile and trainer.step == trainer.first_step + 1:
            self._profile(min(most, _PROFILED_STEPS))
        else:
            trainer.advance(min(most, -fewest))
        self._is_attended, self._report = False, {}
        bar.move_to(trainer.finished_step)
        self.pace.forecast_once()

    def _attend(self) -> None:
        """Does what is due at this step. Saving comes before the slow work."""
        step, training = self.trainer.step, self.config.training

        def is_due(*every: int) -> bool:
            return step == self._last_step or any(n and step % n == 0 for n in every)

        if is_due(*self._intervals) or hosts.count() > 1:
            self.trainer.wait()
        self._require_health()
        if is_due(training.steps_per_logging) and step > self._logged_step:
            self._log()
        if is_due(training.steps_per_save, training.keep_every):
            self._checked_save()
        if is_due(training.steps_per_eval):
            self._evaluate()
        if is_due(training.steps_per_sample):
            self._snapshot()
        self._is_attended = True
        self.keeper.report(step, {"is_final": step == self._last_step, **self._report})

    def _log(self) -> None:
        step, sums = self.trainer.step, jax.tree.map(np.float64, self.trainer.take_metrics())
        row = estimate.scalars({name: estimate.mean(average) for name, average in sums.items()})
        row["skipped_steps"] = skipped = int(sums["skipped_steps"].total)
        if skipped:
            self.diagnosis.mention_skipped(skipped, self._logged_step, step)
        self.keeper.write(step, row | self.pace.interval(), {})
        self._logged_step = step

    def _checked_save(self) -> None:
        self.trainer.wait()
        self._require_health()
        self._replicas.require_equal(self.trainer.state, self.trainer.step)
        self._save()
        self._saved_at = time.monotonic()

    def _save(self) -> None:
        """Involves no other host."""
        self.trainer.wait()
        self._require_health()
        step = self.trainer.step
        if self.keeper.save(step, self.trainer.on_host, self._logged_step) and self._is_attended:
            self.keeper.report(step, {"is_final": False, **self._report})

    def _rescue(self) -> None:
        """Saves what it can after a failure in the data, in evaluating or in sampling."""
        try:
            self._save()
            if steps := self.keeper.saved_steps():
                log.error(f"Saved step {steps[-1]} after a failure.")
        except Exception as error:  # noqa: BLE001  (the first failure is the one that is raised)
            log.error(f"Couldn't save after a failure: {error}")

    def _evaluate(self) -> None:
        step, variables = self.trainer.step, self.trainer.state.variables(self.config.weights)
        evaluation = self._slowly(lambda: self.evaluator(variables))
        self.keeper.write(step, evaluation.scalars, evaluation.pictures)
        self.keeper.write_evaluation(
            step, evaluation.subject, evaluation.scalars, evaluation.curves
        )
        self._evaluation = {**evaluation.subject, **evaluation.scalars}
        loss = evaluation.scalars[f"eval_{self.task.loss_name}"]
        if step == self._last_step and not math.isfinite(loss):
            bad_from = step - self.trainer.streak
            raise self.diagnosis.of_last_evaluation(bad_from, self.keeper.saved_steps())

        # Only validation data may choose.
        is_scored = evaluation.subject["split"] == "validation" and math.isfinite(loss)
        self._report = {
            "subject": evaluation.subject,
            "scalars": evaluation.scalars,
            "score": loss if is_scored else None,
        }
        if self.keeper.would_be_best(step, self._report):
            self._save()

    def _snapshot(self) -> None:
        if (sampler := self.sampler) is not None:
            variables = self.trainer.state.variables(self.config.weights)
            batches = self._slowly(lambda: list(sampler(variables, self.config.sample.seed)))
            numbers, brief = np.arange(sampler.count), sampler.brief
            pictures = self.task.snapshot(joined(batches), brief.arrays(numbers))
            captions = [brief.caption(number) for number in range(sampler.count)]
            grid = images.contact_sheet(pictures, captions)
            self.keeper.write_snapshot(self.trainer.step, grid, captions)

    def _slowly(self, work: Callable[[], _Result]) -> _Result:
        """A signal saves at once. Several hosts then finish the batch, so as to stop together."""
        return signals.watched(work, signals.abandon if hosts.count() == 1 else self._save)

    def _profile(self, steps: int) -> None:
        self.trainer.wait()
        with self.keeper.tracing():
            for _ in range(steps):
                self.trainer.advance(1)
                self.trainer.wait()

    def _require_health(self) -> None:
        trainer = self.trainer
        if trainer.streak >= self.config.training.max_bad_steps:
            trainer.wait()
            health = devices.first(trainer.state.health)
            raise self.diagnosis.of_streak(health, trainer.step, self.keeper.saved_steps())

    def _result(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "workdir": self.start.run_dir,
            "start_step": trainer.first_step,
            "step": trainer.step,
            "train_seconds": trainer.seconds,
            "train_flops": self.pace.flops(),
            "skipped_steps": int(devices.first(trainer.state.health.skipped)),
            **self._evaluation,
        }
