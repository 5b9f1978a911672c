"""Where a run's metrics go: the console, `metrics.jsonl` and TensorBoard."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vdm import files
from vdm.logs import log
from vdm.training._clu import AsyncWriter, LoggingWriter, MetricWriter, MultiWriter
from vdm.training.tensorboard import TensorBoardWriter


class _ScalarsOnly(LoggingWriter):
    """Passes over what belongs in TensorBoard alone."""

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        pass

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        pass


class CustomLoggingWriter(_ScalarsOnly):
    """Logs scalars as compact rows, under a header whenever the names change.

    Args:
      hidden: Names to leave out, so that a row fits on a screen.
    """

    def __init__(self, collection: str | None = None, *, hidden: Collection[str] = ()) -> None:
        super().__init__(collection)
        self._hidden = hidden
        self._header: list[str] = []

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        row = {"step": step} | {k: v for k, v in scalars.items() if k not in self._hidden}
        if list(row) != self._header:
            self._header = list(row)
            log.info("  ".join(f"{name:>8}" for name in row))
        log.info("  ".join(_short(v).rjust(max(8, len(name))) for name, v in row.items()))


class _JsonLinesWriter(_ScalarsOnly):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(files.json_line({"step": step, **scalars}) + "\n")


@contextlib.contextmanager
def run_writer(run_dir: Path, steps: range, hidden: Collection[str]) -> Iterator[MetricWriter]:
    """All three writers. They drop what an earlier attempt wrote and `steps` will write again."""
    metrics_file = run_dir / "metrics.jsonl"
    events = TensorBoardWriter(run_dir)
    events.start_attempt(steps.start + 1)
    if metrics_file.exists():
        _drop_repeated_rows(metrics_file, steps)
    # One by one, since clu's MultiWriter stops closing at the first writer that fails.
    with (
        contextlib.closing(AsyncWriter(events)) as to_events,
        contextlib.closing(AsyncWriter(_JsonLinesWriter(metrics_file))) as to_file,
    ):
        yield MultiWriter([CustomLoggingWriter(hidden=hidden), to_events, to_file])


def _drop_repeated_rows(path: Path, steps: range) -> None:
    def stays(row: dict[str, Any]) -> bool:
        is_last_evaluation = row["step"] == steps.stop and any(k.startswith("eval_") for k in row)
        return row["step"] <= steps.start and not is_last_evaluation

    lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
    # A line without its end was cut off by a kill.
    kept = [line for line in lines if line.endswith("\n") and stays(json.loads(line))]
    with files.atomic(path) as temporary:
        temporary.write_text("".join(kept), encoding="utf-8")


def _short(value: Any) -> str:
    number = np.asarray(value).item()
    if not isinstance(number, float):
        return str(number)
    return f"{number:.4f}" if 0.01 <= abs(number) < 100 else f"{number:.4g}"
