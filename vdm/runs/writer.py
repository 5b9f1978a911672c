"""Everything that training writes into its run: metrics, samples and checkpoints."""

import collections
import concurrent.futures
import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vdm.errors import MachineError, OutageError
from vdm.io import buckets, images, storage, writers
from vdm.io.logs import log
from vdm.io.storage import AnyPath
from vdm.io.threads import in_background
from vdm.runs import checkpoints, record, result_files
from vdm.runs.checkpoints import Arrays, Report
from vdm.runs.lease import Lease
from vdm.runs.result_files import IN_TRAINING, METRICS
from vdm.runs.shards import HostPart, Listing
from vdm.runtime import hosts, machine

_LOG = "train.log"
# After one array has failed, orbax goes on writing the others.
_SECONDS_TO_SETTLE = 1


class RunWriter:
    """The interface, which writes nothing. It serves the hosts that have nothing to write."""

    def write(
        self, step: int, scalars: Mapping[str, float], pictures: Mapping[str, np.ndarray]
    ) -> None:
        """Writes a row of metrics, and pictures for TensorBoard."""

    def write_snapshot(self, step: int, grid: np.ndarray | None, texts: Sequence[str]) -> None:
        """Writes a grid of samples with their captions, or without one the samples of text."""

    def write_evaluation(self, step: int, evaluation: Mapping[str, Any]) -> None:
        """Keeps the newest evaluation for reports."""

    def save(self, step: int, arrays: Arrays, logged_step: int, is_sound: bool) -> bool:
        """Copies the arrays from the devices and starts writing them, unless this step has a
        checkpoint. Returns whether it did."""
        return False

    def report(self, step: int, report: Report) -> None:
        """Notes with this step's checkpoint, if it has one, that all that was due is done."""

    def would_be_best(self, step: int, report: Report) -> bool:
        return False

    def check(self) -> None:
        """Raises what has gone wrong in the background."""

    def wait_for_saves(self) -> list[int]:
        """Waits for the last save, and returns the steps that have a checkpoint."""
        return []

    def profiling(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


class ShardWriter(RunWriter):
    """Under FSDP, the writer of every host but process 0. It saves when process 0 does, and then
    tells it which files it has written. `attempt` sets these messages apart from any others."""

    def __init__(self, run_dir: AnyPath, attempt: str) -> None:
        self._folder, self._attempt = run_dir / "checkpoints", attempt

    def save(self, step: int, arrays: Arrays, logged_step: int, is_sound: bool) -> bool:
        if is_new := hosts.broadcast(False):
            in_background(functools.partial(self._write, step, HostPart.of(arrays)))
        return is_new

    def would_be_best(self, step: int, report: Report) -> bool:
        return hosts.broadcast(False)

    def _write(self, step: int, part: HostPart) -> None:
        try:
            outcome: dict[str, Any] = {"files": part.write_shards(self._folder / str(step))}
        except Exception as error:  # noqa: BLE001  (Process 0 raises it.)
            outcome = {"failure": storage.reason(error)}
        hosts.post(_message_key(self._attempt, step, hosts.index()), json.dumps(outcome))


class FileRunWriter(RunWriter):
    """Process 0's writer, whose files stay open as long as `stack`.

    A thread writes the checkpoints and their reports, and prunes. Its failure is raised by the next
    call. An older checkpoint goes only once a newer one is whole.

    Args:
      facts: These go into every checkpoint's description, and `trained_on` goes beside it.
      attempt: It is empty, unless the other hosts have a `ShardWriter`.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack,
        run: record.Record,
        lease: Lease,
        position: writers.LogPosition,
        facts: Mapping[str, Any],
        trained_on: np.ndarray,
        attempt: str,
        log_into: Callable[[Path], None],
    ) -> None:
        run_dir = run.run_dir
        self._lease, self._facts, self._trained_on = lease, facts, trained_on
        self._folder, self._training = run_dir / "checkpoints", run.config["training"]
        self._attempt = attempt

        # `_persist_curves` comes before each commit, so that none is ahead of the curves.
        if isinstance(run_dir, Path):
            self._local, self._persist_curves = run_dir, self._flush_curves
        else:
            mirror = stack.enter_context(buckets.mirrored(run_dir, (METRICS, _LOG), lease.verify))
            self._local, self._persist_curves = mirror.local, mirror.upload
        log_into(self._local / _LOG)
        stack.enter_context(record.noting_status(run_dir, lease))
        _keep_later_results(run_dir, position)
        self._writer = stack.enter_context(
            writers.metric_writer(self._local, run_dir, run.id, run.config, position)
        )

        self._steps = checkpoints.saved_steps(self._folder)
        self._newest_begun = max(self._steps, default=None)
        self._reports = checkpoints.read_reports(self._folder, self._steps)
        self._written_reports = dict(self._reports)
        self._milestones: set[int] = set()
        self._may_prune = False
        self._jobs: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._thread = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1, "checkpoints"))
        stack.callback(self._wait)

    def write(
        self, step: int, scalars: Mapping[str, float], pictures: Mapping[str, np.ndarray]
    ) -> None:
        with self._writing():
            self._writer.write_scalars(step, scalars)
            if pictures:
                self._writer.write_images(step, pictures)

    def write_snapshot(self, step: int, grid: np.ndarray | None, texts: Sequence[str]) -> None:
        folder = self._local / "samples"
        with self._writing():
            if grid is None:
                shown = "\n\n".join(f"[{i}] {text}" for i, text in enumerate(texts))
                self._write_text(step, "samples", shown)
                storage.write(folder / f"{step:08d}.txt", shown.encode())
                return
            self._writer.write_images(step, {"samples": grid})
            if any(texts):
                lines = (f"{i}  {' '.join(text.split())}" for i, text in enumerate(texts))
                self._write_text(step, "captions", "\n".join(lines))
            storage.write(folder / f"{step:08d}.png", images.png_bytes(grid))

    def _write_text(self, step: int, tag: str, text: str) -> None:
        """It is indented, so that Markdown leaves it as it is."""
        self._writer.write_texts(step, {tag: "\n".join(f"    {x}" for x in text.splitlines())})

    def write_evaluation(self, step: int, evaluation: Mapping[str, Any]) -> None:
        stored = result_files.sealed({"step": step, **evaluation})
        with self._writing():
            result_files.write(self._local / IN_TRAINING, stored)

    def save(self, step: int, arrays: Arrays, logged_step: int, is_sound: bool) -> bool:
        if step == self._newest_begun:
            return self._announced(False)
        with self._writing():
            self._writer.flush()
            # Then only one copy of the state is ever in memory, and one checkpoint unfinished.
            self._wait()
            self._announced(True)
            part = HostPart.of(arrays)
        # A state amid bad steps displaces no other.
        self._newest_begun, self._may_prune = step, is_sound
        self._jobs.append(self._thread.submit(self._write_checkpoint, step, part, logged_step))
        return True

    def report(self, step: int, report: Report) -> None:
        if step != self._newest_begun:
            return
        with self._writing():
            self._writer.flush()
            report = {**report, "metrics_file": storage.measure(self._local / METRICS)}
        best = checkpoints.best_steps(self._reports)
        self._reports = {other: self._reports[other] for other in best} | {step: report}
        self._jobs.append(self._thread.submit(self._write_report, step, report))

    def would_be_best(self, step: int, report: Report) -> bool:
        return self._announced(step in checkpoints.best_steps({**self._reports, step: report}))

    def check(self) -> None:
        with self._writing():
            while self._jobs and self._jobs[0].done():
                self._jobs.popleft().result()

    def wait_for_saves(self) -> list[int]:
        with self._writing():
            self._wait()
        return self._steps

    def profiling(self) -> contextlib.AbstractContextManager[Any]:
        return jax.profiler.trace(self._local)

    def _announced(self, decision: bool) -> bool:
        return hosts.broadcast(decision) if self._attempt else decision

    def _wait(self) -> None:
        while self._jobs:
            self._jobs.popleft().result()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._lease.check()
            yield
        except (OSError, writers.AsyncError) as error:
            raise self._failure("write", error) from error

    def _failure(self, what: str, error: BaseException) -> MachineError:
        intact = f"The checkpoint of step {self._steps[-1]} is intact. " if self._steps else ""
        return MachineError(
            f"Couldn't {what} in {self._folder.parent}: {storage.reason(error)}. {intact}Mend "
            "that, and run the same command again."
        )

    # The rest runs in the thread.

    def _write_checkpoint(self, step: int, part: HostPart, logged_step: int) -> None:
        def before_commit() -> Listing:
            listing = _files_of_other_hosts(self._attempt, step) if self._attempt else {}
            self._persist_curves()
            return listing

        step_dir = self._folder / str(step)
        facts = {**self._facts, "step": step, "logged_step": logged_step}
        try:
            checkpoints.write(step_dir, part, self._trained_on, facts, before_commit)
        except OutageError as error:  # The next attempt removes what has arrived.
            raise self._failure(f"save step {step}", error) from error
        except MachineError:
            raise  # The lease is lost, and the folder may be another job's by now.
        except Exception as error:  # tensorstore reports a full disk as a ValueError.
            self._remove_unfinished(step_dir)
            raise self._failure(f"save step {step}", error) from error
        self._steps = [*self._steps, step]
        machine.return_freed_memory()  # Otherwise a long run would slowly grow.
        self._prune()

    def _write_report(self, step: int, report: Report) -> None:
        if step in self._steps:
            self._persist_curves()
            checkpoints.write_report(self._folder / str(step), report)
            self._written_reports[step] = report
            self._prune()

    def _flush_curves(self) -> None:
        self._lease.verify()
        for path in [*self._local.glob(METRICS), *self._local.glob("events.out.*")]:
            storage.flush_to_disk(path)

    def _remove_unfinished(self, step_dir: AnyPath) -> None:
        time.sleep(_SECONDS_TO_SETTLE)
        try:
            self._lease.verify()
            if not checkpoints.is_whole(step_dir):
                checkpoints.remove(step_dir)
        except (OSError, OutageError) as error:
            log.warning(f"Couldn't remove the unfinished {step_dir}: {storage.reason(error)}.")

    def _prune(self) -> None:
        if not self._may_prune:
            return
        self._lease.check()
        newest = self._steps[-self._training["checkpoints_to_keep"] :]
        # By the reports on disk: a kill could yet undo a better one that is only on its way.
        kept = {*newest, *checkpoints.best_steps(self._written_reports), *self._milestones}
        for step in sorted(set(self._steps) - kept):
            step_dir = self._folder / str(step)
            if checkpoints.is_milestone(step_dir, self._training["keep_every"]):
                self._milestones.add(step)
            else:
                self._steps = [other for other in self._steps if other != step]
                self._written_reports.pop(step, None)
                checkpoints.remove(step_dir)


def _files_of_other_hosts(attempt: str, step: int) -> Listing:
    """Waits until every other host has written its shards."""
    others = range(1, hosts.count())
    outcomes = [json.loads(hosts.collect(_message_key(attempt, step, host))) for host in others]
    for host, outcome in zip(others, outcomes, strict=True):
        if "failure" in outcome:
            raise OSError(f"{outcome['failure']} in process {host}")
    return {name: x for outcome in outcomes for name, x in outcome["files"].items()}


def _message_key(attempt: str, step: int, host: int) -> str:
    return f"vdm/shards/{attempt}/{step}/{host}"


def _keep_later_results(run_dir: AnyPath, position: writers.LogPosition) -> None:
    """Copies what lies beyond the checkpoint into `superseded/`, since it will be written over.

    After a kill that is a few rows. After checkpoints were deleted, it may be a whole run's.
    """
    metrics = run_dir / METRICS
    if not (rows := metrics.is_file() and position.cut(metrics.read_bytes()).dropped):
        return
    aside = storage.new_dir(run_dir / "superseded" / f"after-step-{position.step}")
    storage.write(aside / METRICS, rows)
    grids = (name.removesuffix(".png") for name in storage.names_in(run_dir / "samples"))
    later = [f"samples/{n}.png" for n in grids if n.isdecimal() and int(n) > position.step]
    for name in (IN_TRAINING, "adapter.safetensors", *later):
        if (run_dir / name).is_file():
            storage.copy(run_dir / name, aside / name)
    log.info(
        f"The results after step {position.step} will be made again. Those so far are in {aside}"
    )
