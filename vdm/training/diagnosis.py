"""Says what went wrong with a run, and how to branch from before it."""

import dataclasses
import logging
import shlex
import sys
from pathlib import Path

from ml_collections import ConfigDict

from vdm.errors import DivergedError
from vdm.io.logs import log
from vdm.training.guard import Fault, Health

_FINDINGS = {
    Fault.LOSS: "the loss wasn't finite. The weights have blown up, or the data holds NaN",
    Fault.GRADIENT: "the loss was finite, but its gradient wasn't",
    Fault.WEIGHTS: "the gradient was finite, but the update overflowed",
    Fault.COLLAPSE: (
        "the loss had collapsed to zero. The data may be constant, or the input may give the "
        "target away. If that is meant, set training.zero_loss=0"
    ),
}


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    config: ConfigDict
    run_dir: str
    workdir: str  # empty if the run was given its directory
    has_user_code: bool

    def mention_skipped(self, count: int, since: int, step: int) -> None:
        # In float16 an overflow now and then is how the loss scale finds its level.
        level = logging.INFO if self.config.training.precision == "float16" else logging.WARNING
        log.log(level, f"Passed over {count} of steps {since + 1} to {step}, for not being finite.")

    def of_streak(self, health: Health, step: int, saved_steps: list[int]) -> DivergedError:
        bad_from = step - int(health.streak)
        limit = min(self.config.training.max_bad_steps, int(health.streak))
        return DivergedError(
            f"Training diverged: {limit} steps in a row were bad, from step {bad_from + 1} on. At "
            f"that step {_FINDINGS[Fault(int(health.fault))]}. {self._mend(bad_from, saved_steps)}"
        )

    def of_last_evaluation(self, bad_from: int, saved_steps: list[int]) -> DivergedError:
        return DivergedError(
            "Training diverged: the last evaluation isn't finite. The weights have blown up, or "
            f"the data holds NaN. {self._mend(bad_from, saved_steps)}"
        )

    def _mend(self, bad_from: int, saved_steps: list[int]) -> str:
        """The weights at step `bad_from` are those that failed, so a good checkpoint is earlier."""
        changes = [f"--config.optimizer.learning_rate={self.config.optimizer.learning_rate / 2:g}"]
        if not self.config.optimizer.adaptive_clip:
            changes.append("--config.optimizer.adaptive_clip")
        if self.config.training.precision == "float16":
            changes.append("--config.training.precision=bfloat16")
        good = [step for step in saved_steps if step < bad_from]
        if not good:
            return (
                "The same command would diverge again, and no checkpoint is from before that. "
                f"Start again with a change, such as {shlex.join(changes)}"
            )
        command = [*_program(), f"--checkpoint={self.run_dir}@{good[-1]}"]
        # The checkpoint's own config may be from before the run was extended.
        changes.append(f"--config.training.num_steps_train={self.config.training.num_steps_train}")
        command += [f"--workdir={self.workdir}"] if self.workdir else []
        command += ["--trust_code"] if self.has_user_code else []
        return (
            "The same command would diverge again. This one branches from the last good "
            f"checkpoint, with a change:\n  {shlex.join(command + changes)}"
        )


def _program() -> list[str]:
    return ["python", sys.argv[0]] if Path(sys.argv[0]).name == "main.py" else ["vdm"]
