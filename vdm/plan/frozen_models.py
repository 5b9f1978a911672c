"""The frozen models that a task is built on, such as an autoencoder. Another run trained each.

`model.NAME` is a checkpoint, or a recipe whose finished run in the workdir is meant.
`model.NAME_args` holds that model's own `model` keys, so that a stored run needs it no more.
"""

import functools
import hashlib
import json
import shlex
from typing import Any

from ml_collections import ConfigDict

from vdm.config.files import is_recipe, read
from vdm.errors import UserError
from vdm.io import storage
from vdm.io.logs import log
from vdm.io.storage import AnyPath
from vdm.plan import finding
from vdm.plan.configs import require_trust
from vdm.runs import adapter_files, checkpoints, record
from vdm.runs.locating import find_checkpoint, find_on_process_0
from vdm.runs.models import Checkpoint
from vdm.runtime import hosts
from vdm.tasks import TASK_NAMES, find_task
from vdm.tasks.common import adapters
from vdm.tasks.task import Task


def architectures(
    config: ConfigDict, task: type[Task], trust_code: bool, workdir: AnyPath | None
) -> dict[str, Any]:
    """Returns the keys that describe each frozen model, where the config leaves them open."""
    found = {}
    for part in task.frozen_parts:
        if config.model[part] and not config.model[f"{part}_args"]:
            text = hosts.from_process_0(functools.partial(_architecture, config, part, workdir))
            own_task, model = json.loads(text)
            found[f"model.{part}_args"] = model
            if f"model.{part}_task" in task.keys:
                found[f"model.{part}_task"] = own_task
    for name, value in found.items():
        require_trust(name, value, trust_code)
    return found


def trained(config: ConfigDict, part: str, workdir: AnyPath) -> Checkpoint:
    """Returns the checkpoint whose weights are copied."""
    found = _find(config, part, workdir)
    if found is None:
        raise _untrained(config, part, workdir)
    expected = config.model[f"{part}_args"].to_dict()
    actual = _of_task(part, config.model[part], found.config)
    for key in sorted(expected.keys() & actual):
        if json.dumps(expected[key], sort_keys=True) != json.dumps(actual[key], sort_keys=True):
            raise UserError(
                f"{found.location} has model.{key}={actual[key]}, but model.{part}_args has "
                f"{expected[key]}. Name that run in model.{part}, and leave those empty."
            )
    return found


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


def _architecture(config: ConfigDict, part: str, workdir: AnyPath | None) -> str:
    """Returns its task and its `model` keys. A recipe that has no run yet gives its own."""
    start = finding.first_weights(config, workdir)
    # An adapter uses its base's copy of each part, whatever its own config names.
    if start and (adapters.is_in(config.to_dict()) or has_copy(start, config, part)):
        model = (start.config or {}).get("model", {})
        if model.get(f"{part}_args"):
            return json.dumps([model.get(f"{part}_task", ""), model[f"{part}_args"]])
    name, found = config.model[part], _find(config, part, workdir)
    stored = found.config if found else read(name).to_dict()
    model = _of_task(part, name, stored)
    return json.dumps([(stored or {}).get("task"), model])


def _find(config: ConfigDict, part: str, workdir: AnyPath | None) -> Checkpoint | None:
    if not is_recipe(name := config.model[part]):
        try:
            return adapter_files.merged(find_checkpoint(name))
        except UserError as error:
            raise UserError(f"model.{part} names no recipe and no checkpoint. {error}") from error
    return finding.run_of_recipe(name, config, workdir)


def _of_task(part: str, name: str, config: Any) -> dict[str, Any]:
    """Returns its `model` keys. A part that is named after a task of ours must be of it."""
    task, model = (config["task"], config.get("model", {})) if config else ("variational", {})
    if part in TASK_NAMES and task != part:
        # A subclass is known by its keys, since its file needn't be run.
        wanted = {key for key in find_task(part).keys if key.startswith("model.")}
        if task in TASK_NAMES or not wanted <= {f"model.{key}" for key in model}:
            raise UserError(f"model.{part} is {name}, whose task is {task} and not {part}.")
    if config is None:
        raise UserError(f"model.{part} is {name}, which holds no config. Export it with its own.")
    return dict(model)
