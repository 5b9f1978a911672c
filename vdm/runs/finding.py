"""Decides whether a command resumes a run or starts one, and where."""

import concurrent.futures
import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

from vdm import storage
from vdm.errors import UserError
from vdm.logs import log
from vdm.runs import record
from vdm.runs.identity import Difference, Identity
from vdm.runs.record import Record
from vdm.storage import Place

_OVERWRITTEN = ("config.json", "metrics.jsonl", "checkpoints")
_MOST_DIFFERENCES_SHOWN = 6


class Choice(NamedTuple):
    resumed: Record | None
    why_new: str = ""


@dataclasses.dataclass(frozen=True)
class InDirectory:
    """The run is in this very directory."""

    path: Place
    workdir: None = None

    def choose(self, identity: Identity) -> Choice:
        found = record.read(self.path)
        if found is None:
            taken = [name for name in _OVERWRITTEN if (self.path / name).exists()]
            if taken:
                raise UserError(
                    f"{self.path} isn't a run, but has a {taken[0]}. Use a new directory."
                )
            return Choice(None, "there is none in this directory yet")
        origin = identity.origin
        is_elsewhere = origin is not None and not (origin.id or "").startswith(found.id)
        if changes := found.differences(identity, with_origin=is_elsewhere):
            raise UserError(
                f"{self.path} holds another run: {'; '.join(map(str, changes))}. Train in a new "
                "directory."
            )
        return Choice(found)

    def make(self) -> Place:
        return self.path


@dataclasses.dataclass(frozen=True)
class InWorkdir:
    """The run is any in the workdir with the same identity, or else a new one called `name`.

    Attributes:
      named: A run to carry on in place, if nothing about it has changed.
    """

    workdir: Place
    name: Path
    fresh: bool = False
    named: Place | None = None

    def choose(self, identity: Identity) -> Choice:
        if self.fresh:
            return Choice(None, "--fresh was given")
        named = self.named and record.read(self.named)
        if named and not named.differences(identity, with_origin=False):
            return Choice(named)

        last_step = identity.config["training"]["num_steps_train"]
        nearest: list[tuple[Record, list[Difference]]] = []
        # Newest first; but a longer and a shorter run of one config each keep their own command.
        for run in sorted(
            runs_in(self.workdir),
            key=lambda run: (run.config["training"]["num_steps_train"] == last_step, run.started),
            reverse=True,
        ):
            changes = run.differences(identity)
            if not changes and (step := run.newest_step()) > last_step:
                how = f"is {last_step}, and that run is at step {step}"
                changes = [Difference("", "training.num_steps_train", how)]
            if not changes:
                return Choice(run)
            nearest.append((run, changes))
        if identity.origin and identity.origin.how == "--checkpoint":
            return Choice(None, f"branches from {identity.origin.name}")
        if not nearest:
            return Choice(None, f"there is no earlier one in {self.workdir}")
        run, changes = min(nearest, key=lambda pair: len(pair[1]))
        return Choice(None, f"differs from {run.run_dir} in {_listed(changes)}")

    def make(self) -> Place:
        return storage.new_dir(self.workdir / self.name)


Destination = InDirectory | InWorkdir


def runs_in(workdir: Place) -> list[Record]:
    # In threads, since in a bucket each look is a round trip.
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        below = threads.map(_entries, _entries(workdir))
        records = threads.map(_read_if_possible, [path for paths in below for path in paths])
        return [found for found in records if found]


def is_inside(path: Place, folder: Place) -> bool:
    inner, outer = (os.path.realpath(p) if isinstance(p, Path) else str(p) for p in (path, folder))
    return Path(inner).is_relative_to(outer)


def _entries(folder: Place) -> list[Place]:
    if isinstance(folder, Path) and not os.access(folder, os.R_OK | os.X_OK):
        return []  # such as lost+found
    return [folder / name for name in storage.names_in(folder)]


def _read_if_possible(path: Place) -> Record | None:
    if isinstance(path, Path) and not os.access(path / "run.json", os.R_OK):
        return None
    try:
        return record.read(path)
    except UserError as error:
        log.warning(f"{error} It is passed over.")
        return None


def _listed(changes: list[Difference]) -> str:
    shown = [f"{change.what} ({change.how})" for change in changes[:_MOST_DIFFERENCES_SHOWN]]
    more = len(changes) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")
