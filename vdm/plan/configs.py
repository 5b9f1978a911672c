"""From a recipe or a file, a checkpoint and overrides to one checked config."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flax import traverse_util
from ml_collections import ConfigDict

from vdm.config import files, keys, plugins, rules
from vdm.config.files import ConfigLike, Overrides
from vdm.config.keys import Key, Values, flatten
from vdm.config.schema import COMMON_KEYS
from vdm.errors import UserError
from vdm.io.logs import log
from vdm.legacy.configs import as_originally
from vdm.tasks import STUDENTS, TASK_NAMES, find_task, keys_of, size_keys
from vdm.tasks.common import adapters
from vdm.tasks.task import Task
from vdm.training.optimizer import find_optimizer

if TYPE_CHECKING:
    from vdm.runs.models import Checkpoint

# The keys of `data` that describe the weights, whichever files are read.
_SHAPE = (
    *("data.image_size", "data.image_width", "data.channels", "data.levels", "data.resolution"),
    *("data.spatial_dims", "data.crop", "data.degrade", "data.degrade_args"),
    *("data.static_columns", "data.transforms"),
)


@dataclasses.dataclass(frozen=True)
class Request:
    """What a user asks for, before any choice is made. The command line and Python both make one.

    Attributes:
      explicit: The keys that the user set by name, and not through a file.
      file: The config's own file, if the user wrote one.
    """

    config: ConfigDict
    task: type[Task]
    explicit: frozenset[str] = frozenset()
    trust_code: bool = False
    file: Path | None = None

    @classmethod
    def of(cls, config: ConfigLike, task: type[Task] | None, trust_code: bool) -> "Request":
        """Returns the request of a config from Python, whose `task` may be given as a class."""
        read = read_config(config, task=task, trust_code=trust_code)
        if task:
            read.task = f"<{task.__name__}>"
        explicit = frozenset(_names_in(config) if _is_partial(config) else ())
        return cls(
            read, task or find_task(read.task), explicit, trust_code, files.users_file(config)
        )

    @property
    def schema(self) -> dict[str, Key]:
        return keys_of(self.task)

    @property
    def values(self) -> Values:
        return flatten(self.config.to_dict(), self.schema)

    def over(self, checkpoint: "Checkpoint", for_training: bool) -> "Request":
        """Returns this request with the checkpoint's own model."""
        values = self.values
        overrides: Overrides = {name: str(values[name]) for name in self.explicit & values.keys()}
        task = self.task if self.config.task.startswith("<") else None
        options = {"task": task, "trust_code": self.trust_code, "for_training": for_training}
        config = with_checkpoint(checkpoint, self.config, overrides, **options)
        return dataclasses.replace(self, config=config)


def default_config(task: str = "variational") -> ConfigDict:
    """Returns every key of `task` at its default, which is what a config file starts from."""
    return read_config({"task": task})


def load_config(config: str | os.PathLike[str], *, trust_code: bool = False) -> ConfigDict:
    """Returns the checked config of a file or of a shipped recipe, with every key present.

    A `config.json` is data, so it may name the user's Python files only with `trust_code`.
    """
    return read_config(config, trust_code=trust_code)


def read_config(
    config: ConfigLike | None,
    overrides: Overrides | None = None,
    *,
    stored: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    task: type[Task] | None = None,
    for_training: bool = False,
) -> ConfigDict:
    """Lays the defaults, a checkpoint's `stored` config, `config` and `overrides` over each other.

    What describes the checkpoint's weights gives way only to an override, or to a partial config.

    Args:
      trust_code: Allow the user's code to run where only `stored` or a `config.json` names it.
      task: The task whose keys apply, in place of the one that the config names.
      for_training: Training goes on from `stored`, so only its model is kept.
    """
    overrides, stored, given = overrides or {}, stored or {}, files.read(config)
    trust_given = trust_code or not files.is_json(config)
    for group in ("sweep", "eval"):  # Their grids may name the user's code.
        require_trust(group, given.to_dict().get(group), trust_given)
    require_trust("eval", stored.get("eval"), trust_code)
    is_whole = not _is_partial(config)
    if task is None and not stored and (stored := _of_teacher(given, overrides, is_whole)):
        is_whole = False
    if task is None:
        name = overrides.get("task") or given.get("task") or stored.get("task")
        name = keys.checked("task", COMMON_KEYS["task"], name or COMMON_KEYS["task"].default)
        if "task" not in overrides:
            require_trust("task", name, trust_given if "task" in given else trust_code)
            _require_same_task(stored.get("task", name), name)
        task = find_task(name)
        if "task" in overrides and given.get("task", name) in TASK_NAMES.keys() - {name}:
            _drop_other_tasks_keys(given, find_task(given.task), task)
    resolved = _layered(
        *(keys_of(task), given, overrides, stored),
        is_whole=is_whole,
        for_training=for_training,
        trust_given=trust_given,
        trust_stored=trust_code,
    )
    # The user's own optimiser is needed only to train, and is checked then.
    if not plugins.is_user_code(resolved.optimizer.name):
        find_optimizer(resolved)
    return resolved


def _of_teacher(given: ConfigDict, overrides: Overrides, is_whole: bool) -> dict[str, Any]:
    """Returns what a new student inherits, and takes out of `given` what would hide that."""
    if (task := overrides.get("task") or given.get("task")) not in STUDENTS.values():
        return {}
    schema = keys_of(find_task(task))
    own = flatten(given.to_dict(), schema, skip_unknown=True)
    teacher = overrides.get("model.teacher") or own.get("model.teacher")
    sample = own.get("model.teacher_sample", {})
    if not teacher or sample.keys() >= {"steps", "sampler", "grid"}:
        return {}  # The latter is a student's own config, which needs its teacher's no more.
    from vdm.plan import distilling  # It is slow to import.

    unset = {n for n, x in own.items() if is_whole and _is_default(x, schema[n])}
    inherited = distilling.teachers_config(teacher, own.keys() - unset | overrides.keys())
    inherited["model"]["teacher_sample"] |= sample
    unset |= own.keys() & {"task", "model.teacher_sample"}
    with given.unlocked():
        for group, _, leaf in (name.rpartition(".") for name in unset):
            del (given[group] if group else given)[leaf]
    return inherited


def _is_default(value: Any, key: Key) -> bool:
    return value in (key.default, {name: x.default for name, x in key.members.items()})


def _drop_other_tasks_keys(given: ConfigDict, own: type[Task], task: type[Task]) -> None:
    """A config's model means nothing to a task with other keys, but its data and training do."""
    names = flatten(given.to_dict(), keys_of(own)).keys() & keys.declared(own.keys).keys()
    if names <= keys.declared(task.keys).keys():
        return
    log.warning(f"The config's keys for task={given.task} are left out, its model's among them.")
    with given.unlocked():
        for name in names - COMMON_KEYS.keys():
            del given[name]
        if chosen := given.get("training", {}).get("choose"):
            given.training.choose = tuple(x for x in chosen if x not in size_keys(own))


def _drop_other_optimizers_args(given: ConfigDict, overrides: Overrides) -> None:
    """A config's own arguments for its optimiser mean nothing to one that replaces it."""
    own, shared = given.get("optimizer", {}), COMMON_KEYS["optimizer.args"].members
    if "name" not in own or overrides.get("optimizer.name", own["name"]) == own["name"]:
        return
    for name in sorted({*own.get("args", ())} - shared.keys()):
        log.warning(f"The config's optimizer.args.{name} is for {own['name']}, and is left out.")
        with given.unlocked():
            del given[f"optimizer.args.{name}"]


def with_checkpoint(
    checkpoint: "Checkpoint", config: ConfigLike | None, overrides: Overrides, **options: Any
) -> ConfigDict:
    """Returns the checkpoint's config under `config` and `overrides`."""
    if config is None and checkpoint.config is None:
        raise UserError(
            f"{checkpoint.location} is from google-research/vdm, and holds no config. Name the one "
            "that it was trained with, such as --config=cifar10 (config='cifar10' in Python)."
        )
    stored = {name: x for name, x in (checkpoint.config or {}).items() if name != "note"}
    resolved = read_config(config, overrides, stored=stored, **options)
    if checkpoint.config is None and resolved.get("model", {}).get("sm_norm_groups") == 0:
        resolved.model.update(as_originally(resolved.model.to_dict()))
    return resolved


class _TakingDottedNames(ConfigDict):
    """So that a file can write `config.sweep.grid = {"optimizer.learning_rate": …}`."""

    def __setitem__(self, key: str, value: Any) -> None:
        value = keys.with_names_whole(value) if key == "arms" else value
        super().__setitem__(key, keys.nested(value) if isinstance(value, dict) else value)


def _layered(
    schema: Mapping[str, Key],
    given: ConfigDict,
    overrides: Overrides,
    stored: Mapping[str, Any],
    *,
    is_whole: bool = False,
    for_training: bool = False,
    trust_given: bool = True,
    trust_stored: bool = True,
) -> ConfigDict:
    """Returns the checked config, with every key of `schema`.

    Args:
      is_whole: `given` sets nearly every key, and so can't change what describes stored weights.
      for_training: Training goes on from `stored`, so only its model is kept.
      trust_given, trust_stored: The user's code may run where only that config names it.
    """
    overridden = ConfigDict(type_safe=False)
    _drop_other_optimizers_args(given, overrides)
    for name, text in overrides.items():
        _override(given, schema, name, text)
        _override(overridden, schema, name, text)
    chosen, explicit = flatten(given.to_dict(), schema), flatten(overridden.to_dict(), schema)
    values = {name: key.default for name, key in schema.items()} | flatten(stored, schema)
    if stored and is_whole:
        chosen = _beside_checkpoint(chosen, explicit, values, schema, for_training)
    for name, value in chosen.items():
        if schema[name].is_filled and not value and name not in overrides:
            continue
        # One argument can be overridden without repeating the others.
        is_merged = isinstance(value, dict) and (
            name in _parents(overrides) or schema[name].members
        )
        values[name] = values[name] | value if is_merged else value
    values["sweep.arms"] = keys.with_names_whole(values["sweep.arms"])
    for name, key in schema.items():
        values[name] = keys.checked(name, key, values[name])
        # A frozen model's architecture is filled in, and may name a network of the user's.
        if (key.is_part or (key.is_filled and _is_free(key))) and name not in explicit:
            require_trust(name, values[name], trust_given if name in chosen else trust_stored)
    _report_unused(schema, values, chosen, overrides)
    # Not type-safe: a file may assign 1e4 to a whole number, and is checked here afterwards.
    resolved = ConfigDict(traverse_util.unflatten_dict(values, sep="."), type_safe=False)
    for group in ("sweep", "eval"):
        resolved[group] = _TakingDottedNames(resolved[group].to_dict(), type_safe=False)
    rules.check(resolved)
    return resolved


def _report_unused(
    schema: Mapping[str, Key],
    values: Mapping[str, Any],
    chosen: Mapping[str, Any],
    overrides: Overrides,
) -> None:
    for name, owner in keys.unused(schema, values).items():
        if name not in chosen or values[name] == schema[name].default:
            continue
        readers = [part for part, own in schema[owner].parts.items() if name in keys.declared(own)]
        message = (
            f"{name} is set, but has no meaning for {owner}={values[owner]}. "
            f"It is for {', '.join(readers)}."
        )
        if schema[owner].refuses_others:
            raise UserError(message)
        if name in overrides:
            log.warning(message)


def _is_partial(config: ConfigLike | None) -> bool:
    """Says whether a config from Python holds just the keys that its author means to set."""
    if isinstance(config, str | os.PathLike):
        return False
    given = flatten(files.read(config).to_dict(), COMMON_KEYS, skip_unknown=True)
    return bool(COMMON_KEYS.keys() - given.keys() - keys.unused(COMMON_KEYS, given).keys())


def _names_in(config: ConfigLike) -> set[str]:
    """Returns the dotted name of each entry, and of each group or dict that holds one."""
    names = traverse_util.flatten_dict(files.read(config).to_dict(), sep=".")
    return {*names, *_parents(names)}


def _override(config: ConfigDict, schema: Mapping[str, Key], name: str, text: str | None) -> None:
    key = schema.get(name)
    if key is None and not any(_is_free(schema.get(parent)) for parent in _parents([name])):
        raise keys.unknown_key(name, schema)
    if text is None:
        if key is not None and not isinstance(key.default, bool):
            raise UserError(f"--config.{name} needs a value: --config.{name}=VALUE.")
        text = "True"
    value = keys.checked(name, key, keys.parse(key, text)) if key else keys.parse_literal(text)
    *groups, leaf = name.split(".")
    with config.unlocked(), config.ignore_type():
        for group in groups:
            if not isinstance(config.get(group), ConfigDict):
                config[group] = ConfigDict(type_safe=False)
            config = config[group]
        config[leaf] = value


def _parents(names: Mapping[str, Any] | list[str]) -> set[str]:
    return {name.rsplit(".", cut)[0] for name in names for cut in range(1, name.count(".") + 1)}


def _is_free(key: Key | None) -> bool:
    return key is not None and isinstance(key.default, dict)


def require_trust(name: str, value: Any, trust_code: bool) -> None:
    if isinstance(value, dict):
        for part, inner in value.items():
            require_trust(f"{name}.{part}", inner, trust_code)
    if ".py:" in str(value) and not trust_code:
        raise UserError(
            f"The stored config's {name} is {value}, and loading it would run that code. If you "
            "trust it, add --trust_code (trust_code=True in Python), or name it yourself in an "
            "override or in a Python config."
        )


def _require_same_task(stored: str, given: str) -> None:
    if given != stored and not (stored.startswith("<") or _is_moved_code(stored, given)):
        raise UserError(
            f"The checkpoint's task is {stored}, and the config's is {given}. Leave the config "
            "out, since the checkpoint brings its own."
        )


def _beside_checkpoint(
    chosen: Values, explicit: Values, stored: Values, schema: Mapping[str, Key], training: bool
) -> dict[str, Any]:
    """Returns the `chosen` values that count. `explicit` are those that overrides set.

    A file sets nearly every key, mostly to values that its user never thought about. So it can't
    change what describes the weights, while an override of that very key can.
    """

    def differs(name: str) -> bool:
        values = (keys.checked(name, schema[name], x[name]) for x in (chosen, stored))
        return len({json.dumps(value, sort_keys=True) for value in values}) > 1

    def names_other(*names: str) -> bool:
        return any(chosen.get(n) and n not in explicit and differs(n) for n in names)

    def is_kept(name: str) -> bool:
        if name == "task" or _is_moved_code(stored[name], chosen[name]):
            return False
        if name.startswith("model."):
            # A recipe may put a new adapter on a base.
            is_base = not any(stored.get(rank) for rank in adapters.RANKS)
            return not (training and is_base and name in adapters.SHAPE_KEYS)
        if training or not name.startswith("data."):
            return schema[name].changes_weights and not training
        if names_other("data.dataset"):
            return False
        if name in _SHAPE or names_other("data.path", "data.eval_path"):
            return name in _SHAPE
        return schema[name].changes_weights or chosen[name] == schema[name].default

    kept = [name for name in chosen if is_kept(name) and differs(name)]
    if unused := [n for n in kept if n not in explicit and (chosen[n] or not schema[n].is_filled)]:
        log.info(
            f"The checkpoint's own {', '.join(unused)} count, and not the config's. To change "
            "one, override that very key."
        )
    counted = {name: value for name, value in chosen.items() if name not in kept}
    return counted | {name: explicit[name] for name in kept if name in explicit}


def _is_moved_code(stored: Any, given: Any) -> bool:
    names = [x for x in (stored, given) if isinstance(x, str) and plugins.is_user_code(x)]
    return len(names) == 2 and plugins.split(stored)[1] == plugins.split(given)[1]
