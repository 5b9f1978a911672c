"""Checkpointing: writes a run's checkpoints in the background, and decides which stay."""

import collections
import concurrent.futures
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vdm.config import rules
from vdm.errors import MachineError, OutageError
from vdm.io import storage
from vdm.io.logs import log
from vdm.io.storage import AnyPath
from vdm.runs import checkpoints
from vdm.runs.checkpoints import Report
from vdm.runs.lease import Lease
from vdm.runs.shards import HostPart, Listing
from vdm.runtime import machine

# After one array has failed, orbax goes on writing the others.
_SECONDS_TO_SETTLE = 1


class CheckpointManager:
    """Writes a run's checkpoints in the background, and prunes the old ones.

    A failure is raised by the next call. An older checkpoint goes only once a newer is whole.

    Attributes:
      steps: Of the checkpoints that are whole.
    """

    def __init__(
        self,
        folder: AnyPath,
        keep: int,
        keep_every: int,
        record: np.ndarray,
        lease: Lease,
        before_commit: Callable[[], None],
    ) -> None:
        """`before_commit` makes sure that no checkpoint or report is ahead of the curves."""
        self._record = record
        self._folder, self._keep, self._keep_every = folder, keep, keep_every
        self._lease, self._before_commit = lease, before_commit
        self._milestones: set[int] = set()
        self.steps = checkpoints.saved_steps(folder)
        self.newest_begun = max(self.steps, default=None)
        self._reports = checkpoints.read_reports(folder, self.steps)
        self._written_reports = dict(self._reports)
        self._may_prune = False
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoints")
        self._jobs: collections.deque[concurrent.futures.Future[None]] = collections.deque()

    def save(
        self,
        step: int,
        part: HostPart,
        facts: Mapping[str, Any],
        is_sound: bool,
        of_other_hosts: Callable[[], Listing],
    ) -> None:
        """Saves a checkpoint in the background, once the last one is written.

        A state that isn't sound, being amid bad steps, displaces no other.

        `of_other_hosts` waits for their shards, and returns those files.
        """
        self.wait()  # Only one copy of the state is ever in memory.
        self.newest_begun, self._may_prune = step, is_sound
        self._jobs.append(self._thread.submit(self._write, step, part, facts, of_other_hosts))

    def report(self, step: int, report: Report) -> None:
        best = checkpoints.best_steps(self._reports)
        self._reports = {**{other: self._reports[other] for other in best}, step: report}
        self._jobs.append(self._thread.submit(self._write_report, step, report))

    def would_be_best(self, step: int, report: Report) -> bool:
        return step in checkpoints.best_steps({**self._reports, step: report})

    def poll(self) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()

    def wait(self) -> None:
        while self._jobs:
            self._jobs.popleft().result()

    def close(self) -> None:
        with self._thread:
            self.wait()

    def failure(self, what: str, error: BaseException) -> MachineError:
        intact = f"The checkpoint of step {self.steps[-1]} is intact. " if self.steps else ""
        return MachineError(
            f"Couldn't {what} in {self._folder.parent}: {storage.reason(error)}. {intact}Mend "
            "that, and run the same command again."
        )

    def _write(
        self,
        step: int,
        part: HostPart,
        facts: Mapping[str, Any],
        of_other_hosts: Callable[[], Listing],
    ) -> None:
        def before_commit() -> Listing:
            listing = of_other_hosts()
            self._before_commit()
            return listing

        step_dir = self._folder / str(step)
        try:
            checkpoints.write(step_dir, part, self._record, facts, before_commit)
        except OutageError as error:  # The next attempt removes what has arrived.
            raise self.failure(f"save step {step}", error) from error
        except MachineError:
            raise  # The lease is lost, and the folder may be another job's by now.
        except Exception as error:  # tensorstore reports a full disk as a ValueError.
            time.sleep(_SECONDS_TO_SETTLE)
            try:
                self._lease.verify()
                if not checkpoints.is_whole(step_dir):
                    checkpoints.remove(step_dir)
            except (OSError, OutageError) as second:
                log.warning(f"Couldn't remove the unfinished {step_dir}: {storage.reason(second)}.")
            raise self.failure(f"save step {step}", error) from error
        self.steps = [*self.steps, step]
        machine.return_freed_memory()  # Otherwise a long run would slowly grow.
        self._prune()

    def _write_report(self, step: int, report: Report) -> None:
        if step in self.steps:
            self._before_commit()
            checkpoints.write_report(self._folder / str(step), report)
            self._written_reports[step] = report
            self._prune()

    def _prune(self) -> None:
        if not self._may_prune:
            return
        self._lease.check()
        # By the reports on disk: a kill could yet undo a better one that is only on its way.
        kept = {*self.steps[-self._keep :], *checkpoints.best_steps(self._written_reports)}
        for step in self.steps:
            if step not in kept and not self._is_milestone(step):
                self.steps = [other for other in self.steps if other != step]
                self._written_reports.pop(step, None)
                checkpoints.remove(self._folder / str(step))

    def _is_milestone(self, step: int) -> bool:
        """Says whether a run finished or began its decay there, a file needs it, or `keep_every`
        keeps it."""
        if step not in self._milestones:
            step_dir = self._folder / str(step)
            try:
                config = checkpoints.read_description(step_dir)["config"]
            except (checkpoints.DamagedError, FileNotFoundError):
                config = {}  # It is of no use.
            then = config.get("training", {})
            # The config that saved it counts too, or leaving the key out once would cost them all.
            intervals = (self._keep_every, then.get("keep_every"))
            is_due = any(every and step % every == 0 for every in intervals)
            ends = (then["num_steps_train"], rules.decay_start(config)) if config else ()
            if is_due or step in ends or checkpoints.is_kept(step_dir):
                self._milestones.add(step)
        return step in self._milestones
