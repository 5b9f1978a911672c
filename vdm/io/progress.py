"""Progress on stderr: a bar on a terminal, and a plain line now and then elsewhere."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm

from vdm.io.logs import console_level, log

_SECONDS_BETWEEN_LINES = 60
YEAR = 365.25 * 86_400
_UNITS = (("years", YEAR), ("days", 86_400), ("hours", 3_600), ("minutes", 60))


class Progress:
    def __init__(self, title: str, total: int | None, unit: str, done: int) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._first = self._done = done
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            unit=f" {unit}",
            leave=False,
            dynamic_ncols=True,
            disable=not sys.stderr.isatty() or console_level() > logging.INFO,
        )

    def advance(self, count: int) -> None:
        self._done += count
        self._bar.update(count)
        now = time.monotonic()
        if self._bar.disable and count and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            if self._total is None:
                log.info(f"{self._title}: {self._done:,} {self._unit} so far")
                return
            left = (self._total - self._done) * (now - self._started) / (self._done - self._first)
            log.info(
                f"{self._title}: {self._done:,} of {self._total:,} {self._unit}, "
                f"{duration(left)} left"
            )

    def move_to(self, done: int) -> None:
        self.advance(done - self._done)

    def close(self) -> None:
        self._bar.close()


@contextlib.contextmanager
def progress(title: str, total: int | None, unit: str, done: int = 0) -> Iterator[Progress]:
    with contextlib.closing(Progress(title, total, unit, done)) as bar:
        yield bar


def duration(seconds: float) -> str:
    for name, length in _UNITS:
        if seconds >= 1.5 * length:
            count = seconds / length
            return f"{count:,.{int(count < 10)}f} {name}"
    return f"{seconds:.0f} seconds"
