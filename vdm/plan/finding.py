"""Finds the runs that a command means: the one that it resumes, and the one that it starts from."""

import contextlib
import dataclasses
import functools
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vdm.config import keys, rules
from vdm.config.files import is_recipe, read
from vdm.config.keys import Key, Values
from vdm.errors import UserError
from vdm.io import storage
from vdm.io.logs import log
from vdm.io.storage import AnyPath
from vdm.legacy import configs as legacy
from vdm.plan.naming import STAMP_LENGTH
from vdm.runs import checkpoints, record
from vdm.runs.identity import Change, Identity, Origin
from vdm.runs.locating import find_checkpoint, find_on_process_0
from vdm.runs.models import Checkpoint
from vdm.runs.plan import Choice
from vdm.runs.record import Record
from vdm.runtime import hosts
from vdm.tasks import STUDENTS
from vdm.tasks.common import adapters

# The ways to name a starting point.
BRANCH, RESTORE, FINE_TUNE = "--checkpoint", "ckpt_restore_dir", "training.init_from"
DISTIL = "model.teacher"
_STEPS = "training.num_steps_train"
_OVERWRITTEN = ("config.json", "metrics.jsonl", "checkpoints", "frozen")
_MOST_DIFFERENCES_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class InDirectory:
    """A destination in which the run is in this very directory."""

    path: AnyPath
    workdir: None = None
    fresh: bool = False
    launch_id: str = ""

    @property
    def folder(self) -> AnyPath:
        """The folder that the user named."""
        return self.path

    @property
    def beside(self) -> AnyPath:
        """The folder that holds other runs."""
        return self.path.parent

    def candidates(self) -> list[Record]:
        return list(filter(None, [record.read(self.path)]))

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
                f"directory, where the argument checkpoint can carry this one on."
                f"{_after_a_correction(found, identity, changes)}"
            )
        return Choice(found)

    def make(self) -> AnyPath:
        return self.path

    def note_made(self) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class InWorkdir:
    """The run is any in the workdir with the same identity, or else a new one called `name`.

    Attributes:
      named: A run to carry on in place, if nothing about it has changed and it has no such branch.
      launch_id: A launcher's id for a `--fresh` command. Only the runs that it made count.
      on_made: Is called once the run exists.
      overridden: The keys that the command line sets.
      passed_over: The labels of runs that can't be this one, such as a sweep's other trials.
    """

    workdir: AnyPath
    name: Path
    fresh: bool = False
    named: AnyPath | None = None
    launch_id: str = ""
    on_made: Callable[[], None] | None = None
    overridden: frozenset[str] = frozenset()
    passed_over: frozenset[str] = frozenset()

    @property
    def folder(self) -> AnyPath:
        return self.workdir

    beside = folder

    def candidates(self) -> list[Record]:
        """Returns the runs that may be resumed, the newest first."""
        if self.fresh and not self.launch_id:
            return []
        found = record.runs_in(
            self.workdir, only=lambda x: x.name[STAMP_LENGTH:] not in self.passed_over
        )
        runs = sorted(found, key=lambda run: run.started, reverse=True)
        return [run for run in runs if self.launch_id in ("", run.facts.get("launch_id"))]

    def choose(self, identity: Identity) -> Choice:
        last_step = identity.config["training"]["num_steps_train"]
        matches: list[tuple[Record, int]] = []
        nearest: list[tuple[Record, list[Change]]] = []
        for run in self.candidates():
            if changes := run.differences(identity):
                nearest.append((run, changes))
            elif (step := run.newest_step()) > last_step:
                how = f"is {last_step}, and that run is at step {step}"
                nearest.append((run, [Change("", "training.num_steps_train", how)]))
            else:
                matches.append((run, step))
        if matches:
            return Choice(_meant(matches, last_step))
        if self.fresh:
            return Choice(None, "--fresh was given")
        named = self.named and record.read(self.named)
        if named and not named.differences(identity, with_origin=False):
            return Choice(named)
        if identity.origin and identity.origin.how == BRANCH:
            return Choice(None, f"branches from {identity.origin.name}")
        if not nearest:
            return Choice(None, f"there is no earlier one in {self.workdir}")
        run, changes = min(nearest, key=lambda pair: len(pair[1]))
        advice = _after_a_correction(run, identity, changes)
        warning = advice and f"{run.run_dir} isn't resumed, since its data is different.{advice}"
        warning = warning or self._about_a_changed_recipe(nearest)
        return Choice(None, f"differs from {run.run_dir} in {_listed(changes)}", warning)

    def _about_a_changed_recipe(self, others: list[tuple[Record, list[Change]]]) -> str:
        """Returns advice for the newest unfinished run that differs in a key which neither command
        set. Its config file has changed since, as a recipe may with a release."""
        for run, changes in others:
            if run.run_dir.parent.name != self.name.parent.name or not run.newest_step():
                continue
            flags = " ".join(run.facts.get("command", ()))
            names = {change.key for change in changes if change.what == change.key}
            unasked = (x not in self.overridden and f"config.{x}" not in flags for x in names)
            if any(unasked) and not run.is_finished():
                resuming = (f"--checkpoint={run.run_dir}", f"--workdir={self.workdir}")
                return (
                    f"{run.run_dir} is unfinished, at step {run.newest_step():,}. It isn't "
                    f"resumed, since the config {self.name.parent.name} has changed after it "
                    f"began. To resume it as it was, run `python main.py {shlex.join(resuming)}`."
                )
        return ""

    def make(self) -> AnyPath:
        if (self.workdir / "run.json").is_file():
            raise UserError(
                f"--workdir is {self.workdir}, which is itself a run, and not this command's. Name "
                "the folder that runs go into."
            )
        return storage.new_dir(self.workdir / self.name)

    def note_made(self) -> None:
        if self.on_made:
            self.on_made()


Destination = InDirectory | InWorkdir


def open_values(
    values: Values,
    schema: Mapping[str, Key],
    runs: Sequence[Record],
    to_choose: Collection[str],
    explicit: Collection[str],
) -> list[dict[str, Any]]:
    """Returns what each of the runs that may be this one has for the keys that are left open.

    Those are the keys that the program fills in, and those that a budget chooses.
    """
    ours = Identity(keys.frozen(schema, values, is_whole=True).to_dict(), schema, {}, None)
    unfilled = [name for name, x in values.items() if schema[name].is_filled and not x]
    found = []
    for run in runs:
        stored = keys.flatten(run.config, schema, skip_unknown=True)
        theirs = {name: stored[name] for name in unfilled if stored.get(name)}
        if chosen := [name for name in stored.get("training.chosen", ()) if name in to_choose]:
            theirs |= {name: stored[name] for name in (*chosen, "training.chosen")}
        theirs |= legacy.kept_on_resuming(stored, explicit)
        changed = {change.key for change in ours.differences(run.config, run.code, None)}
        if changed | {*to_choose} <= theirs.keys() and theirs not in found:
            found.append(theirs)
    return found


@dataclasses.dataclass
class StartingPoint:
    """The checkpoint that a run starts from, and how it was named. It may be gone by now."""

    how: str
    name: str
    config: ConfigDict
    workdir: AnyPath | None
    given: Checkpoint | None = None

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        if not self._is_recipe:
            return self.given or find_checkpoint(self.name)
        if found := run_of_recipe(self.name, self.config, self.workdir):
            return found
        raise UserError(
            f"{self.how} is the recipe {self.name}, which has no finished run in {self.workdir}. "
            f"Train it first, with --config={self.name} and its data."
        )

    def origin(self) -> Origin:
        saved = Path(self.config.training.init_adapter)
        adapter = f"+{storage.digest(saved)}" if saved.is_file() else ""
        if self._is_recipe:  # As with a frozen model, only --fresh looks anew.
            return Origin(self.how, self.name, self.name + adapter)
        try:
            return Origin(self.how, self.checkpoint.name, self.checkpoint.id + adapter)
        except UserError:
            # Resuming doesn't need it. Starting does, and then says what is wrong.
            name = self.name if "://" in self.name else str(storage.as_path(self.name))
            return Origin(self.how, name, None)

    @property
    def _is_recipe(self) -> bool:
        return self.how == FINE_TUNE and is_recipe(self.name)


def starting_point(
    config: ConfigDict, checkpoint: Checkpoint | None, workdir: AnyPath | None
) -> StartingPoint | None:
    if checkpoint:
        return StartingPoint(BRANCH, checkpoint.name, config, workdir, checkpoint)
    if config.ckpt_restore_dir not in ("None", ""):
        return StartingPoint(RESTORE, config.ckpt_restore_dir, config, workdir)
    if config.training.init_from:
        return StartingPoint(FINE_TUNE, config.training.init_from, config, workdir)
    if config.task in STUDENTS.values():
        return StartingPoint(DISTIL, config.model.teacher, config, workdir)
    return None


def first_weights(config: ConfigDict, workdir: AnyPath | None) -> Checkpoint | None:
    """Returns the checkpoint that the config itself starts from, if it has one that is there."""
    if start := starting_point(config, None, workdir):
        # Resuming doesn't need it, and a new run says what is wrong when it loads the weights.
        with contextlib.suppress(UserError):
            return start.checkpoint
    return None


def run_of_recipe(name: str, user: ConfigDict, workdir: AnyPath | None) -> Checkpoint | None:
    """Returns a finished run: on the user's data if there is one, the longest, then the newest.

    So a short trial never takes the place of a trained model.
    """

    def merit(run: Record) -> tuple[Any, ...]:
        is_on_its_data = run.config["data"]["path"] == user.data.path
        return is_on_its_data, run.config["training"]["num_steps_train"], run.started

    def is_derived(config: Any) -> bool:
        """Whether a run only started from the recipe's run, and is therefore filed beside it."""
        has_other_adapter = adapters.is_in(config) != adapters.is_in(read(name).to_dict())
        return has_other_adapter or config["training"].get("init_from") == name

    def is_named(path: AnyPath) -> bool:
        return name in (path.name, path.parent.name)

    finished = [
        run
        for run in (record.runs_in(workdir, only=is_named) if workdir else ())
        if is_named(run.run_dir) and not is_derived(run.config) and run.is_finished()
    ]
    return find_checkpoint(max(finished, key=merit).run_dir) if finished else None


def before_a_decay(identity: Identity, destination: Destination) -> tuple[Record, int] | None:
    """Returns the run that differs only in its length, and its last step that this one shares.

    Up to its decay, a warmup-stable-decay run doesn't depend on its length (Hägele et al. 2024).
    """
    if destination.fresh or rules.decay_start(identity.config) is None:
        return None
    found = [
        (run, _last_shared(run.run_dir, run.config, identity.config))
        for run in destination.candidates()
        if [change.key for change in run.differences(identity)] == [_STEPS]
    ]
    return max((pair for pair in found if pair[1]), key=lambda pair: pair[1], default=None)


def last_before_its_decay(
    named: Checkpoint, config: Mapping[str, Any], is_open: bool
) -> Checkpoint:
    """Returns the checkpoint that a whole run's name means for a run of another length.

    `is_open` says that a budget has yet to decide that length.
    """
    stored, run_dir = named.config, named.run_dir
    if not (named.is_whole_run and stored and run_dir):
        return named
    is_wsd = None not in map(rules.decay_start, (stored, config))
    ours, theirs = config["training"], stored["training"]
    has_its_steps = ours["num_steps_train"] == theirs["num_steps_train"]
    if not is_wsd or (ours["budget"] == theirs.get("budget", "") and (has_its_steps or is_open)):
        return named
    configs = (stored,) if is_open else (stored, config)
    if not (step := hosts.from_process_0(lambda: _last_shared(run_dir, *configs))):
        return named
    log.info(f"Going on from step {step:,}, the last checkpoint before the learning rate's decay")
    return find_on_process_0(f"{run_dir}@{step}")


def _last_shared(run_dir: AnyPath, *configs: Mapping[str, Any]) -> int:
    limit = min(rules.decay_start(config) or 0 for config in configs)
    return max(
        (x for x in checkpoints.saved_steps(run_dir / "checkpoints") if x <= limit), default=0
    )


def _meant(matches: list[tuple[Record, int]], last_step: int) -> Record:
    """Returns the newest run of this very length.

    Or else the furthest, so that extending passes over a short trial; but none from before a
    --fresh. Of a run and its copy, the further.
    """
    if same := [m for m in matches if m[0].config["training"]["num_steps_train"] == last_step]:
        return max(same, key=lambda match: (match[0].started, match[1]))[0]
    fresh = [run.started for run, _ in matches if run.is_fresh]
    since = [(run, step) for run, step in matches if not fresh or run.started >= max(fresh)]
    return max(since, key=lambda match: (match[1], match[0].started))[0]


def _after_a_correction(run: Record, identity: Identity, changes: list[Change]) -> str:
    filled = {name for name, key in identity.schema.items() if key.is_filled}
    others = [change.what for change in changes if change.key not in filled]
    return (
        legacy.advice_on_other_data(run.config, str(run.run_dir)) if others == ["the data"] else ""
    )


def _listed(changes: list[Change]) -> str:
    shown = [f"{change.what} ({change.how})" for change in changes[:_MOST_DIFFERENCES_SHOWN]]
    more = len(changes) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")
