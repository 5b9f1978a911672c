"""The failures that the command line reports without a traceback."""

import difflib
from collections.abc import Iterable
from typing import Any

from vdm.redaction import redacted


class UserError(ValueError):
    """A mistake in the config, the flags or the files. The message names the cause and the mend."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class DivergedError(RuntimeError):
    """Training has gone wrong: many steps in a row weren't finite, or the loss collapsed."""


class MachineError(RuntimeError):
    """The disk, the bucket or a device failed. The same command carries on once that is mended."""


class Interrupted(KeyboardInterrupt):
    """A signal cut some work short."""


class Stopped(KeyboardInterrupt):
    """Training saved its state and stopped early. `result` is what it had reached."""

    def __init__(self, result: dict[str, Any]) -> None:
        where = f" at step {result['step']}" if "step" in result else ""
        super().__init__(
            f"Stopped by a signal{where}, with nothing lost. To carry on, run "
            "the same command again, without --fresh."
        )
        self.result = result


class StoppedEarly(Stopped):
    """A sweep ended one of its weak trials, which saved its state."""

    WORDS = "The sweep stopped this trial early"

    def __str__(self) -> str:
        return f"{self.WORDS}, at step {self.result['step']}."


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest known word, or '' if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
