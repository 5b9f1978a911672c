"""Everything that training writes into its run: metrics, samples and checkpoints."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from vdm.io import files, images, storage
from vdm.io._clu import AsyncError, MetricWriter
from vdm.runs.checkpoint_manager import CheckpointManager
from vdm.runs.checkpoints import Arrays, Report
from vdm.runs.lease import Lease
from vdm.runs.mirror import Mirror


class RunWriter:
    """The interface, which writes nothing. Every host but process 0 has one of these."""

    def write(
        self, step: int, scalars: Mapping[str, float], pictures: Mapping[str, np.ndarray]
    ) -> None:
        """Writes a row of metrics, and pictures for TensorBoard."""

    def write_snapshot(self, step: int, grid: np.ndarray, captions: Sequence[str]) -> None:
        """Writes a grid of samples."""

    def write_evaluation(self, step: int, subject: Any, scalars: Any, curves: Any) -> None:
        """Keeps the newest evaluation for reports."""

    def save(
        self, step: int, fetch: Callable[[], Arrays], logged_step: int, is_sound: bool
    ) -> bool:
        """Starts writing a checkpoint, unless this step has one. Returns whether it did."""
        return False

    def report(self, step: int, report: Report) -> None:
        """Notes with this step's checkpoint, if it has one, that all that was due is done."""

    def would_be_best(self, step: int, report: Report) -> bool:
        return False

    def check(self) -> None:
        """Raises what has gone wrong in the background."""

    def saved_steps(self) -> list[int]:
        """Waits for the last save, and returns the steps that have a checkpoint."""
        return []

    def profiling(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


class FileRunWriter(RunWriter):
    """Process 0's writer. `facts` go into every checkpoint's description."""

    def __init__(
        self,
        lease: Lease,
        mirror: Mirror,
        writer: MetricWriter,
        manager: CheckpointManager,
        facts: Mapping[str, Any],
    ) -> None:
        self._lease, self._mirror, self._writer, self._manager = lease, mirror, writer, manager
        self._facts = facts

    def write(
        self, step: int, scalars: Mapping[str, float], pictures: Mapping[str, np.ndarray]
    ) -> None:
        with self._writing():
            self._writer.write_scalars(step, scalars)
            if pictures:
                self._writer.write_images(step, pictures)

    def write_snapshot(self, step: int, grid: np.ndarray, captions: Sequence[str]) -> None:
        with self._writing():
            self._writer.write_images(step, {"samples": grid})
            if any(captions):
                # Indented, so that Markdown leaves the text as it is.
                lines = (f"    {i}  {' '.join(text.split())}" for i, text in enumerate(captions))
                self._writer.write_texts(step, {"captions": "\n".join(lines)})
            path = self._mirror.local / "samples" / f"{step:08d}.png"
            storage.write(path, images.png_bytes(grid))

    def write_evaluation(self, step: int, subject: Any, scalars: Any, curves: Any) -> None:
        line = files.json_line({"step": step, **subject, **scalars, "curves": curves})
        with self._writing():
            storage.write(self._mirror.local / "evaluation.json", f"{line}\n".encode())

    def save(
        self, step: int, fetch: Callable[[], Arrays], logged_step: int, is_sound: bool
    ) -> bool:
        if step == self._manager.newest_begun:
            return False
        with self._writing():
            self._writer.flush()
            self._manager.wait()  # Then only one copy of the state is ever in the host's memory.
            facts = {**self._facts, "step": step, "logged_step": logged_step}
            self._manager.save(step, fetch(), facts, is_sound)
        return True

    def report(self, step: int, report: Report) -> None:
        if step == self._manager.newest_begun:
            with self._writing():
                self._writer.flush()
                self._manager.report(step, report)

    def would_be_best(self, step: int, report: Report) -> bool:
        return self._manager.would_be_best(step, report)

    def check(self) -> None:
        with self._writing():
            self._manager.poll()

    def saved_steps(self) -> list[int]:
        with self._writing():
            self._manager.wait()
        return self._manager.steps

    def profiling(self) -> contextlib.AbstractContextManager[Any]:
        return jax.profiler.trace(self._mirror.local)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._lease.check()
            yield
        except (OSError, AsyncError) as error:
            raise self._manager.failure("write", error) from error
