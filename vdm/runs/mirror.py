"""A local folder for the files that grow, since nothing can be appended to in a bucket."""

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from vdm.errors import MachineError, OutageError
from vdm.io import files, storage
from vdm.io.logs import log
from vdm.io.storage import AnyPath
from vdm.runs.lease import Lease

_CONTINUED = ("metrics.jsonl", "train.log")
_SECONDS_BETWEEN_UPLOADS = 30


class Mirror:
    """A local copy of a run's logs and curves, which is uploaded as they grow.

    `local` is the run's directory itself, unless that is in a bucket.
    """

    def __init__(self, run_dir: AnyPath, local: Path, lease: Lease) -> None:
        self.local = local
        self._run_dir, self._lease = run_dir, lease
        self._uploaded: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def sync(self) -> None:
        """Makes what has been written outlast this machine, if this job still holds the run."""
        self._lease.verify()
        if isinstance(self._run_dir, Path):
            for path in [*self.local.glob("metrics.jsonl"), *self.local.glob("events.out.*")]:
                files.flush_to_disk(path)
            return
        with self._lock:
            for name in storage.files_below(self.local):
                if Path(name).name.startswith("."):  # It is on its way to replacing another file.
                    continue
                status = (self.local / name).stat()
                if self._uploaded.get(name) != (version := (status.st_size, status.st_mtime_ns)):
                    (self._run_dir / name).write_bytes((self.local / name).read_bytes())
                    self._uploaded[name] = version

    def _sync_at_the_end(self) -> None:
        try:
            self.sync()
        except (OSError, OutageError) as error:  # Each checkpoint's curves went up before it did.
            log.warning(f"Couldn't upload the end of the log: {storage.reason(error)}.")

    def _keep_in_sync(self, closed: threading.Event) -> None:
        while not closed.wait(_SECONDS_BETWEEN_UPLOADS):
            try:
                self.sync()
            except (OSError, MachineError) as error:  # If it lasts, the next save raises it.
                log.warning(f"Couldn't upload the curves: {storage.reason(error)}.")


@contextlib.contextmanager
def mirrored(run_dir: AnyPath, lease: Lease) -> Iterator[Mirror]:
    if isinstance(run_dir, Path):
        yield Mirror(run_dir, run_dir, lease)
        return
    with tempfile.TemporaryDirectory(prefix="vdm-") as scratch:
        mirror, closed = Mirror(run_dir, Path(scratch), lease), threading.Event()
        for name in _CONTINUED:
            if (run_dir / name).is_file():
                (run_dir / name).download(mirror.local / name)
        thread = threading.Thread(target=mirror._keep_in_sync, args=(closed,), daemon=True)
        thread.start()
        try:
            yield mirror
        except MachineError:
            closed.set()  # One more upload would only fail again, and hide this.
            raise
        finally:
            is_reachable = not closed.is_set()
            closed.set()
            thread.join()
            if is_reachable:
                mirror._sync_at_the_end()
