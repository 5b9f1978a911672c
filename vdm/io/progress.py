"""Progress on stderr: a bar on a terminal, and a plain line now and then elsewhere."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

from vdm.io.logs import console_level, log_progress
from vdm.io.threads import in_background

_SECONDS_BETWEEN_DRAWS, _SECONDS_BETWEEN_LINES = 0.5, 60
_SECONDS_SILENT = 20  # Work that counts nothing has no other sign of life.
YEAR = 365.25 * 86_400
_UNITS = (("years", YEAR), ("days", 86_400), ("hours", 3_600), ("minutes", 60))


class Progress:
    """A thread keeps its clock going, since one call to the devices can take minutes."""

    def __init__(self, title: str, total: int | None, unit: str, done: int) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._first = self._done = done
        self._started, self._is_closed = time.monotonic(), threading.Event()
        self._bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            unit=f" {unit}",
            bar_format=None if unit else "{desc}: {elapsed}",
            leave=False,
            dynamic_ncols=True,
            delay=_SECONDS_BETWEEN_DRAWS,
            miniters=0,
            disable=not sys.stderr.isatty() or console_level() > logging.INFO,
        )
        self._clock = in_background(self._keep_showing)

    def advance(self, count: int) -> None:
        self._done += count

    def move_to(self, done: int) -> None:
        self._done = done

    def close(self) -> None:
        self._is_closed.set()
        self._clock.result()
        self._bar.close()

    def _keep_showing(self) -> None:
        if not self._bar.disable:
            while not self._is_closed.wait(_SECONDS_BETWEEN_DRAWS):
                self._bar.update(self._done - self._bar.n)
        while not self._is_closed.wait(_SECONDS_BETWEEN_LINES if self._unit else _SECONDS_SILENT):
            log_progress(f"{self._title}: {self._state()}")

    def _state(self) -> str:
        done, seconds = self._done, time.monotonic() - self._started
        if done == self._first:
            return f"{duration(seconds)} so far"
        if self._total is None:
            return f"{done:,} {self._unit} so far"
        left = (self._total - done) * seconds / (done - self._first)
        return f"{done:,} of {self._total:,} {self._unit}, {duration(left)} left"


@contextlib.contextmanager
def progress(
    title: str, total: int | None = None, unit: str = "", done: int = 0
) -> Iterator[Progress]:
    """Shows a progress bar. Without a `unit`, it shows only the time that has passed."""
    with contextlib.closing(Progress(title, total, unit, done)) as bar:
        yield bar


def duration(seconds: float) -> str:
    for name, length in _UNITS:
        if seconds >= 1.5 * length:
            count = seconds / length
            return f"{count:,.{int(count < 10)}f} {name}"
    return f"{seconds:.0f} seconds"
