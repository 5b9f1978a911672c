"""How fast a run goes, and how long it will take."""

from vdm.logs import log
from vdm.progress import YEAR, duration
from vdm.training.trainer import Trainer

# The pace counts as known after this many steps and seconds, or after ten times the seconds.
_SETTLED_STEPS, _SETTLED_SECONDS = 5, 2.0


class Pace:
    def __init__(
        self, trainer: Trainer, last_step: int, batch_size: int, examples: int, flops_per_step: int
    ) -> None:
        self._trainer, self._last_step, self._flops_per_step = trainer, last_step, flops_per_step
        self._batch_size, self._examples = batch_size, examples
        self._previous = (trainer.finished_step, 0.0, 0.0)
        self._has_forecast = False

    def interval(self) -> dict[str, float]:
        """The figures since the last call, when all steps have finished."""
        trainer = self._trainer
        current = (trainer.finished_step, trainer.seconds, trainer.data_seconds)
        steps, seconds, waited = (
            now - then for now, then in zip(current, self._previous, strict=True)
        )
        self._previous = current
        epoch = {"epoch": trainer.finished_step * self._batch_size / self._examples}
        if not steps:  # they were taken before a restart
            return epoch
        return {
            **epoch,
            "images_per_second": steps * self._batch_size / seconds,
            "steps_per_sec": steps / seconds,
            "data_wait_seconds": waited,
        }

    def flops(self) -> int:
        return (self._trainer.step - self._trainer.first_step) * self._flops_per_step

    def forecast_once(self) -> None:
        trainer = self._trainer
        steps, pace = trainer.finished_step - trainer.first_step, trainer.seconds_per_step
        needed = _SETTLED_SECONDS if steps >= _SETTLED_STEPS else 10 * _SETTLED_SECONDS
        if self._has_forecast or pace is None or trainer.seconds < needed:
            return
        self._has_forecast = True
        remaining = self._last_step - trainer.finished_step
        forecast = (
            f"At {pace:.3g} s a step, the rest of the run will take about "
            f"{duration(remaining * pace)}, evaluation aside."
        )
        if remaining * pace < YEAR:
            log.info(forecast)
        else:
            log.warning(
                f"{forecast} This recipe needs more or faster accelerators. On this machine, "
                "--config=cifar10_small or --config=digits takes minutes."
            )
