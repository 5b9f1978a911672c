"""The failures that the command line reports without a traceback."""

import difflib
from collections.abc import Iterable
from typing import Any


class UserError(ValueError):
    """A mistake in the config, the flags or the files. The message names the cause and the mend."""


class DivergedError(RuntimeError):
    """Training produced a loss or weights that aren't finite."""


class Stopped(KeyboardInterrupt):
    """Training saved its state and stopped early. `result` is what it had reached."""

    def __init__(self, message: str, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.result = result


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest known word, or '' if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
