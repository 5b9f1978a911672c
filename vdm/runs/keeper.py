"""Everything that training writes into its run. The leader keeps it, and other hosts nothing."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from vdm import files, images, storage
from vdm.runs.checkpoints import Report, arrays_of
from vdm.runs.lease import Lease
from vdm.runs.mirror import Mirror
from vdm.runs.saver import Saver
from vdm.training._clu import AsyncError, MetricWriter
from vdm.training.programs import Carry


class Keeper:
    """What the hosts that aren't the leader have."""

    def write(
        self, step: int, scalars: Mapping[str, float], pictures: Mapping[str, np.ndarray]
    ) -> None: ...

    def write_snapshot(self, step: int, grid: np.ndarray, captions: Sequence[str]) -> None: ...

    def write_evaluation(self, step: int, subject: Any, scalars: Any, curves: Any) -> None:
        """Keeps the newest for reports."""

    def save(self, step: int, on_host: Callable[[], Carry], logged_step: int) -> bool:
        """Starts writing a checkpoint, unless this step has one. Returns whether it did."""
        return False

    def report(self, step: int, report: Report) -> None:
        """Notes with this step's checkpoint, if it has one, that all that was due is done."""

    def would_be_best(self, step: int, report: Report) -> bool:
        return False

    def check(self) -> None:
        """Raises what has gone wrong in the background."""

    def saved_steps(self) -> list[int]:
        """Once the last save has ended."""
        return []

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


class LeadersKeeper(Keeper):
    def __init__(
        self,
        lease: Lease,
        mirror: Mirror,
        writer: MetricWriter,
        saver: Saver,
        facts: Mapping[str, Any],
    ) -> None:
        self._lease, self._mirror, self._writer, self._saver = lease, mirror, writer, saver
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

    def save(self, step: int, on_host: Callable[[], Carry], logged_step: int) -> bool:
        if step == self._saver.newest_begun:
            return False
        with self._writing():
            self._writer.flush()
            self._saver.wait()
            carry = on_host()
            sums = {("metrics", *path): x for path, x in arrays_of(carry.metrics).items()}
            facts = {**self._facts, "step": step, "logged_step": logged_step}
            is_sound = not carry.state.health.streak
            self._saver.save(step, arrays_of(carry.state) | sums, facts, is_sound)
        return True

    def report(self, step: int, report: Report) -> None:
        if step == self._saver.newest_begun:
            with self._writing():
                self._writer.flush()
                self._saver.report(step, report)

    def would_be_best(self, step: int, report: Report) -> bool:
        return self._saver.would_be_best(step, report)

    def check(self) -> None:
        with self._writing():
            self._saver.poll()

    def saved_steps(self) -> list[int]:
        with self._writing():
            self._saver.wait()
        return self._saver.steps

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        return jax.profiler.trace(self._mirror.local)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._lease.check()
            yield
        except (OSError, AsyncError) as error:
            raise self._saver.failure("write", error) from error
