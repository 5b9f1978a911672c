"""A task's frozen parts, such as an autoencoder: each is another task's trained model.

`model.NAME` is a checkpoint, or a recipe whose newest finished run in the workdir is meant.
`model.NAME_args` holds that model's own `model` keys, so that a stored run needs it no more.
"""

import functools
import json
import shlex
from typing import Any

from ml_collections import ConfigDict

from vdm import storage
from vdm.config.keys import Key, checked
from vdm.config.loading import keys_of, resolve
from vdm.config.recipes import is_recipe
from vdm.errors import UserError
from vdm.logs import log
from vdm.restoring.checkpoint import Checkpoint
from vdm.restoring.locating import find_checkpoint, find_on_leader
from vdm.runs import finding
from vdm.runs.checkpoints import arrays_of, filled
from vdm.runs.identity import Identity
from vdm.storage import Place
from vdm.tasks import adapters
from vdm.tasks.task import Task, Tree, Variables
from vdm.training import hosts


def describe(
    config: ConfigDict, task: type[Task], workdir: Place | None = None, may_resume: bool = False
) -> None:
    """Fills in each part's architecture. A recipe that has no run yet gives its own, and a run that
    will be resumed gives that of its copy."""
    model = config.get("model")

    def architecture(part: str) -> str:
        stored = _earlier_run(config, task, workdir) if may_resume and workdir else None
        stored = stored or _base_config(config, workdir)
        if stored and stored["model"].get(f"{part}_args"):
            return json.dumps(stored["model"][f"{part}_args"])
        return _architecture(part, model[part], workdir)

    for part in task.frozen_parts:
        if model[part] and not model[f"{part}_args"]:
            text = hosts.from_leader(functools.partial(architecture, part))
            model[f"{part}_args"] = checked(f"model.{part}_args", Key({}, ""), json.loads(text))


def load(config: ConfigDict, task: Task, blank: Tree, workdir: Place) -> Tree:
    """`blank`, which is a new model's `frozen`, with each part's weights."""
    frozen = blank
    for part in (part for part in task.frozen_parts if config.model[part]):
        name, expected = config.model[part], config.model[f"{part}_args"].to_dict()
        found = _find(part, name, workdir)
        if found is None:
            raise _untrained(config, part, workdir)
        actual = _of_task(part, name, found.config)
        if odd := [
            key
            for key in sorted(expected.keys() & actual)
            if json.dumps(expected[key]) != json.dumps(actual[key])
        ]:
            raise UserError(
                f"{found.location} has model.{odd[0]}={actual.get(odd[0])}, but model.{part}_args "
                f"has {expected[odd[0]]}. Name that run in model.{part}, and leave those empty."
            )
        shapes = Variables(blank[part])
        stored, _ = found.model(found.only_weights or "ema")
        params = {path: x for path, x in stored.items() if path[0] == "params"}
        params |= {("params", *path): x for path, x in stored.items() if path[0] == "stats"}
        weights = filled(shapes, found.matching(params, arrays_of(shapes), strict=True)).params
        frozen = {**frozen, part: weights}
        log.info(f"The {part} is copied from {found.location}")
    return frozen


def beside(config: ConfigDict, part: str, owner: Checkpoint, workdir: str | None) -> Checkpoint:
    """A part that `owner` doesn't hold among its arrays, but that its export has as a folder."""
    name, run_dir = config.model[part], owner.run_dir
    where = storage.place(workdir or (run_dir.parent.parent if run_dir else "runs"))

    def locate() -> str | None:
        is_unchanged = name == (owner.config or {}).get("model", {}).get(part)
        copy = storage.place(owner.location) / part
        found = (
            find_checkpoint(copy) if is_unchanged and copy.is_dir() else _find(part, name, where)
        )
        if found:
            _of_task(part, name, found.config)
        return found.location if found else None

    if location := hosts.from_leader(locate):
        return find_on_leader(location)
    raise _untrained(config, part, where)


def _untrained(config: ConfigDict, part: str, workdir: Place) -> UserError:
    name = config.model[part]
    flags = [f"--config={name}", f"--workdir={workdir}"]
    usual, ours = resolve(name).data.to_dict(), config.data.to_dict()
    if usual["dataset"] == ours["dataset"]:
        flags += [f"--config.data.{key}={x}" for key, x in ours.items() if x != usual.get(key, x)]
    return UserError(
        f"model.{part} is the recipe {name}, which has no finished run in {workdir}. Train it "
        f"first:\n  {shlex.join(['python', 'main.py', *flags])}"
    )


def _earlier_run(config: ConfigDict, task: type[Task], workdir: Place) -> Any:
    """The config of the newest one that differs only in what the program fills in."""
    schema = keys_of(task)
    ours, known = Identity(config.to_dict(), schema, {}, None), schema.keys()
    for run in sorted(finding.runs_in(workdir), key=lambda run: run.started, reverse=True):
        changed = [change.key for change in ours.differences(run.config, {}, None)]
        if all(key in known and schema[key].is_filled for key in changed):
            return run.config
    return None


def _base_config(config: ConfigDict, workdir: Place | None) -> Any:
    """An adapter uses its base's copy of each part."""
    if not (adapters.is_in(config.to_dict()) and (name := config.training.init_from)):
        return None
    base = newest_run(name, workdir) if is_recipe(name) else find_checkpoint(name)
    return base.config if base else None


def _architecture(part: str, name: str, workdir: Place | None) -> str:
    found = _find(part, name, workdir)
    return json.dumps(_of_task(part, name, found.config if found else resolve(name).to_dict()))


def _find(part: str, name: str, workdir: Place | None) -> Checkpoint | None:
    if not is_recipe(name):
        try:
            return find_checkpoint(name)
        except UserError as error:
            raise UserError(f"model.{part} names no recipe and no checkpoint. {error}") from error
    return newest_run(name, workdir)


def newest_run(name: str, workdir: Place | None) -> Checkpoint | None:
    """Of the recipe `name`'s finished runs."""

    def is_derived(config: Any) -> bool:
        """What starts from such a run is filed beside it."""
        has_other_adapter = adapters.is_in(config) != adapters.is_in(resolve(name).to_dict())
        return has_other_adapter or config["training"].get("init_from") == name

    finished = [
        run
        for run in (finding.runs_in(workdir) if workdir else ())
        if name in (run.run_dir.name, run.run_dir.parent.name)
        and not is_derived(run.config)
        and run.newest_step() == run.config["training"]["num_steps_train"] > 0
    ]
    return find_checkpoint(max(finished, key=lambda run: run.started).run_dir) if finished else None


def _of_task(part: str, name: str, config: Any) -> dict[str, Any]:
    if (task := config["task"] if config else "variational") != part:
        raise UserError(f"model.{part} is {name}, whose task is {task} and not {part}.")
    return dict(config["model"])
