"""The training loop, and what falls due in it."""

import dataclasses
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from vdm import images
from vdm.errors import DivergedError, Stopped
from vdm.evaluation import estimate
from vdm.evaluation.evaluator import Evaluator
from vdm.evaluation.sampling import Sampler
from vdm.logs import log
from vdm.progress import Progress, progress
from vdm.tasks.task import Task
from vdm.training import devices
from vdm.training._clu import MetricWriter
from vdm.training.checkpoints import Saver
from vdm.training.pace import Pace
from vdm.training.signals import stop_request
from vdm.training.trainer import Trainer

_PROFILED_STEPS = 5


def intervals(config: ConfigDict) -> list[int]:
    return [config.training[f"steps_per_{what}"] for what in ("logging", "save", "eval", "sample")]


@dataclasses.dataclass
class Loop:
    config: ConfigDict
    task: Task
    run_dir: Path
    trainer: Trainer
    pace: Pace
    evaluator: Evaluator
    sampler: Sampler | None
    saver: Saver
    writer: MetricWriter
    flops_per_step: int

    def __post_init__(self) -> None:
        self._logged_step = self.trainer.step
        self._evaluation: dict[str, Any] = {}

    def run(self) -> dict[str, Any]:
        """Trains to the last step, and returns the run's result."""
        trainer, last_step = self.trainer, self.config.training.num_steps_train
        with stop_request() as stop, progress("Training", last_step, "steps", trainer.step) as bar:
            try:
                while trainer.step < last_step and not stop.is_set():
                    self._train(bar)
                    for interval, action in self._actions():
                        is_due = trainer.step % interval == 0 and trainer.step < last_step
                        if is_due and not stop.is_set():
                            action()
                self._log()
            except DivergedError:
                raise
            except Exception:
                self._rescue()
                raise
            self._save()
            self.saver.wait()  # after this block, SIGTERM kills at once
            if stop.is_set():
                raise self._stopped()
        self._evaluate()
        self._snapshot()
        return self._result()

    def _actions(self) -> list[tuple[int, Callable[[], None]]]:
        """Each with its interval, in the order in which they run: saving comes before slow work."""
        actions = (self._log, self._save, self._evaluate, self._snapshot)
        return list(zip(intervals(self.config), actions, strict=True))

    def _train(self, bar: Progress) -> None:
        """One device call, which ends where the next action is due at the latest."""
        trainer, training = self.trainer, self.config.training
        until_due = (interval - trainer.step % interval for interval, _ in self._actions())
        most = min(training.num_steps_train - trainer.step, *until_due)
        if training.profile and trainer.step == trainer.first_step + 1:
            self._profile(min(most, _PROFILED_STEPS))
        else:
            trainer.advance(most)
        bar.move_to(trainer.finished_step)
        self.pace.forecast_once()

    def _profile(self, steps: int) -> None:
        self.trainer.wait()
        with jax.profiler.trace(self.run_dir):
            for _ in range(steps):
                self.trainer.advance(1)
            self.trainer.wait()

    def _log(self) -> None:
        if self.trainer.step > self._logged_step:
            means = self._finite_means()
            self.trainer.reset_metrics()
            self._logged_step = self.trainer.step
            self.writer.write_scalars(self.trainer.step, means | self.pace.interval())

    def _save(self) -> None:
        if self.trainer.step > self._logged_step:
            self._finite_means()
        # Rows first: a checkpoint must never be ahead of the curves.
        self.writer.flush()
        self.saver.save(devices.first(self.trainer.state))

    def _rescue(self) -> None:
        """Saves what it can after a failure in logging, evaluating or sampling."""
        try:
            self._finite_means()
            self.saver.save(devices.first(self.trainer.state))
            log.error(f"Saved step {self.saver.newest_step()} after a failure.")
        except Exception as error:  # noqa: BLE001  (the first failure is the one that is raised)
            log.error(f"Couldn't save after a failure: {error}")

    def _evaluate(self) -> None:
        self.trainer.wait()
        evaluation = self.evaluator(self.trainer.state.variables(self.config.weights))
        self.writer.write_scalars(self.trainer.step, evaluation.scalars)
        self.writer.write_images(self.trainer.step, evaluation.pictures)
        self._evaluation = {**evaluation.subject, **evaluation.scalars}

    def _snapshot(self) -> None:
        if self.sampler is None:
            return
        self.trainer.wait()
        step, variables = self.trainer.step, self.trainer.state.variables(self.config.weights)
        samples = np.concatenate(list(self.sampler(variables, self.config.sample.seed)))
        grid = images.contact_sheet(self.task.render(samples))
        self.writer.write_images(step, {"samples": grid})
        path = self.run_dir / "samples" / f"{step:08d}.png"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(images.png_bytes(grid))

    def _stopped(self) -> Stopped:
        return Stopped(
            f"Stopped by a signal, and saved step {self.saver.newest_step()}. Carry on with "
            f"--checkpoint={shlex.quote(str(self.run_dir))}",
            self._result(),
        )

    def _finite_means(self) -> dict[str, float]:
        """The means since the last row. Weights that aren't finite must never displace a save."""
        metrics = self.trainer.metrics()
        means = estimate.scalars({name: estimate.mean(sums) for name, sums in metrics.items()})
        watched = (f"train_{self.task.loss_name}", "grad_norm", "param_norm")
        if bad := [name for name in watched if not math.isfinite(metrics[name].total)]:
            saved = self.saver.newest_step()
            good = f"from --checkpoint={shlex.quote(f'{self.run_dir}@{saved}')} " if saved else ""
            raise DivergedError(
                f"Training diverged between steps {self._logged_step} and {self.trainer.step}: "
                f"{bad[0]} isn't finite. Start again {good}with a lower optimizer.learning_rate "
                "or with optimizer.gradient_clip_norm."
            )
        return means

    def _result(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "workdir": str(self.run_dir),
            "start_step": trainer.first_step,
            "step": trainer.step,
            "train_seconds": trainer.seconds,
            "train_flops": (trainer.step - trainer.first_step) * self.flops_per_step,
            **self._evaluation,
        }
