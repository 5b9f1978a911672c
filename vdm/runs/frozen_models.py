"""The frozen models that a task is built on, such as an autoencoder. Another run trained each.

`model.NAME` is a checkpoint, or a recipe whose finished run in the workdir is meant.
`model.NAME_args` holds that model's own `model` keys, so that a stored run needs it no more.
"""

import contextlib
import functools
import hashlib
import json
import shlex
from typing import Any

from ml_collections import ConfigDict

from vdm.config.files import is_recipe, read
from vdm.config.keys import Key, checked
from vdm.config.layering import require_trust
from vdm.errors import UserError
from vdm.io import storage
from vdm.io.logs import log
from vdm.io.storage import AnyPath
from vdm.runs import checkpoints, finding, record
from vdm.runs.checkpoints import arrays_of, filled
from vdm.runs.identity import Identity
from vdm.runs.locating import find_checkpoint, find_on_process_0
from vdm.runs.models import Checkpoint
from vdm.runtime import hosts
from vdm.tasks import TASKS, keys_of
from vdm.tasks.common import adapters
from vdm.tasks.task import Task, Tree, Variables


def describe(
    config: ConfigDict,
    task: type[Task],
    trust_code: bool,
    destination: finding.Destination | None = None,
) -> None:
    """Fills in each part's architecture. A recipe that has no run yet gives its own, and a run that
    will be resumed gives that of its copy."""
    model, workdir = config.get("model"), destination.beside if destination else None

    def architecture(part: str) -> str:
        stored = _earlier_run(config, task, destination) if destination else None
        stored = stored or _copys_config(config, part, workdir)
        if stored and stored["model"].get(f"{part}_args"):
            return json.dumps(stored["model"][f"{part}_args"])
        return _architecture(config, part, workdir)

    for part in task.frozen_parts:
        if model[part] and not model[f"{part}_args"]:
            text = hosts.from_process_0(functools.partial(architecture, part))
            require_trust(f"model.{part}_args.network", json.loads(text).get("network"), trust_code)
            model[f"{part}_args"] = checked(f"model.{part}_args", Key({}, ""), json.loads(text))


def load(
    config: ConfigDict, task: Task, blank: Tree, workdir: AnyPath, start: Checkpoint | None
) -> tuple[Tree, dict[str, Checkpoint]]:
    """Returns `blank`, a new model's `frozen`, with each part's weights, and where those are from.

    Weights from `start` keep their own copy of a part, unless the config names another.
    """
    frozen, sources = blank, {}
    for part in (part for part in task.frozen_parts if config.model[part]):
        name, expected = config.model[part], config.model[f"{part}_args"].to_dict()
        if start and has_copy(start, config, part):
            stored, shapes = start.read(), Variables({}, {part: blank[part]})
            copy = {path: x for path, x in stored.items() if path[:2] == ("frozen", part)}
            frozen = frozen | filled(shapes, start.matching(copy, arrays_of(shapes), True)).frozen
            continue
        found = _find(config, part, workdir)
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
        frozen, sources[part] = {**frozen, part: weights}, found
        log.info(f"The {part} is copied from {found.location}")
    return frozen, sources


def has_copy(source: Checkpoint, config: ConfigDict, part: str) -> bool:
    return (source.config or {}).get("model", {}).get(part) == config.model[part]


def beside(config: ConfigDict, part: str, owner: Checkpoint, workdir: str | None) -> Checkpoint:
    """Returns a part that `owner` doesn't hold among its arrays, but as a folder of its own."""
    name, run_dir = config.model[part], owner.run_dir
    where = storage.as_path(workdir or (run_dir.parent.parent if run_dir else "runs"))

    def locate() -> str | None:
        own_dir = run_dir if has_copy(owner, config, part) else None
        found = _in_export(config, part, owner) or pinned(config, part, own_dir, where)
        if found:
            _of_task(part, name, found.config)
        return found.location if found else None

    if location := hosts.from_process_0(locate):
        return find_on_process_0(location)
    raise _untrained(config, part, where)


def pinned(
    config: ConfigDict, part: str, run_dir: AnyPath | None, where: AnyPath
) -> Checkpoint | None:
    """Returns the run's copy of a part, which is made when its name first means a finished run."""
    if run_dir is None:
        return _find(config, part, where)
    folder = run_dir / part / hashlib.sha256(ascii(config.model[part]).encode()).hexdigest()[:8]
    if checkpoints.saved_steps(folder):
        return find_checkpoint(folder)
    found = _find(config, part, where)
    run = found and found.run_dir and record.read(found.run_dir)
    if found and found.step_dir and run and run.is_finished():
        _of_task(part, config.model[part], found.config)
        try:
            checkpoints.copy(found.step_dir, folder / found.step_dir.name)
        except OSError as error:  # The run may be someone else's.
            log.warning(f"Couldn't copy the {part} into {run_dir}: {storage.reason(error)}.")
        else:
            log.info(f"{run_dir} keeps a copy of {found.location} as its {part}")
    return found


def pin_if_trained(config: ConfigDict, part: str, run_dir: AnyPath, workdir: AnyPath) -> None:
    """Copies a frozen part into the run, if it exists.

    The part may yet be trained, so its absence is no mistake.
    """
    try:
        if config.model[part]:
            pinned(config, part, run_dir, workdir)
    except UserError as error:
        log.info(f"The run has no copy of its {part} yet. {error}")


def _in_export(config: ConfigDict, part: str, owner: Checkpoint) -> Checkpoint | None:
    folder = storage.as_path(owner.location) / part
    if not (has_copy(owner, config, part) and (part in owner.parts or folder.is_dir())):
        return None
    found = find_checkpoint(folder) if folder.is_dir() else None
    if found is None or owner.parts.get(part, found.id) != found.id:
        raise UserError(
            f"The export {owner.location} isn't whole: its folder {part} is missing, or holds "
            f"another model. Copy it again, or name one in model.{part}."
        )
    return found


def _untrained(config: ConfigDict, part: str, workdir: AnyPath) -> UserError:
    name = config.model[part]
    flags = [f"--config={name}", f"--workdir={workdir}"]
    usual, ours = read(name).data.to_dict(), config.data.to_dict()
    if usual["dataset"] == ours["dataset"]:
        flags += [f"--config.data.{key}={x}" for key, x in ours.items() if x != usual.get(key, x)]
    return UserError(
        f"model.{part} is the recipe {name}, which has no finished run in {workdir}. Train it "
        f"first:\n  {shlex.join(['python', 'main.py', *flags])}"
    )


def _earlier_run(config: ConfigDict, task: type[Task], destination: finding.Destination) -> Any:
    """Returns the config of the newest run that differs only in keys that the program fills in."""
    schema = keys_of(task)
    ours, known = Identity(config.to_dict(), schema, {}, None), schema.keys()
    for run in destination.candidates():
        changed = [change.key for change in ours.differences(run.config, {}, None)]
        if all(key in known and schema[key].is_filled for key in changed):
            return run.config
    return None


def starting_point(config: ConfigDict, workdir: AnyPath | None) -> Checkpoint | None:
    """Returns the checkpoint whose weights the config starts from, if there is one."""
    name = config.training.init_from
    if is_recipe(name):
        return run_of_recipe(name, config, workdir)
    if name or config.ckpt_restore_dir not in ("None", ""):
        # Resuming doesn't need it, and a new run says what is wrong when it loads the weights.
        with contextlib.suppress(UserError):
            return find_checkpoint(name or config.ckpt_restore_dir)
    return None


def _copys_config(config: ConfigDict, part: str, workdir: AnyPath | None) -> Any:
    """An adapter uses its base's copy of each part, whatever its own config names."""
    source = starting_point(config, workdir)
    is_used = source and (adapters.is_in(config.to_dict()) or has_copy(source, config, part))
    return source.config if source and is_used else None


def _architecture(config: ConfigDict, part: str, workdir: AnyPath | None) -> str:
    name, found = config.model[part], _find(config, part, workdir)
    return json.dumps(_of_task(part, name, found.config if found else read(name).to_dict()))


def _find(config: ConfigDict, part: str, workdir: AnyPath | None) -> Checkpoint | None:
    if not is_recipe(name := config.model[part]):
        try:
            return find_checkpoint(name)
        except UserError as error:
            raise UserError(f"model.{part} names no recipe and no checkpoint. {error}") from error
    return run_of_recipe(name, config, workdir)


def run_of_recipe(name: str, user: ConfigDict, workdir: AnyPath | None) -> Checkpoint | None:
    """Returns a finished run: on the user's data if there is one, the longest, then the newest.

    So a short trial never takes the place of a trained model.
    """

    def merit(run: record.Record) -> tuple[Any, ...]:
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
        for run in (finding.runs_in(workdir, only=is_named) if workdir else ())
        if is_named(run.run_dir) and not is_derived(run.config) and run.is_finished()
    ]
    return find_checkpoint(max(finished, key=merit).run_dir) if finished else None


def _of_task(part: str, name: str, config: Any) -> dict[str, Any]:
    task = config["task"] if config else "variational"
    # A subclass is known by its keys, since its file needn't be run.
    wanted = {key.removeprefix("model.") for key in TASKS[part].keys if key.startswith("model.")}
    if task != part and (task in TASKS or not wanted <= config.get("model", {}).keys()):
        raise UserError(f"model.{part} is {name}, whose task is {task} and not {part}.")
    return dict(config["model"])
