"""From a config file, a checkpoint's config and overrides to one checked `ConfigDict`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from flax import traverse_util
from ml_collections import ConfigDict

from vdm import plugins, storage
from vdm.config import keys, precedence, rules
from vdm.config.keys import Key
from vdm.config.overrides import Overrides
from vdm.config.recipes import RECIPES
from vdm.config.schema import COMMON_KEYS
from vdm.errors import UserError, suggestion
from vdm.tasks import find_task
from vdm.tasks.task import Task

# A config itself, the path of its file, or the name of a shipped recipe.
ConfigLike: TypeAlias = ConfigDict | Mapping[str, Any] | str | os.PathLike[str]


class _TakingDottedNames(ConfigDict):
    """So that a file can write `config.sweep.grid = {"optimizer.learning_rate": …}`."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, keys.nested(value) if isinstance(value, dict) else value)


def default_config(task: str = "variational") -> ConfigDict:
    """Every key of `task` at its default: what a config file starts from."""
    return resolve({"task": task})


def load_config(config: str | os.PathLike[str], *, trust_code: bool = False) -> ConfigDict:
    """The checked config of a file or of a shipped recipe, with every key present.

    A `config.json` is data, so it may name the user's Python files only with `trust_code`.
    """
    return resolve(config, trust_code=trust_code)


def resolve(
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
    overrides, stored = overrides or {}, stored or {}
    given, is_json = _as_config_dict(config), _is_json(config)
    if is_json:
        _require_trust("sweep", given.to_dict().get("sweep"), trust_code)
    if task is None:
        name = overrides.get("task") or given.get("task") or stored.get("task")
        name = keys.checked("task", COMMON_KEYS["task"], name or COMMON_KEYS["task"].default)
        if "task" not in overrides and (is_json or "task" not in given):
            _require_trust("task", name, trust_code)
        if "task" not in overrides:
            precedence.require_same_task(stored.get("task", name), name)
        task = find_task(name)
    schema = keys_of(task)

    overridden = ConfigDict(type_safe=False)
    for name, text in overrides.items():
        _override(given, schema, name, text)
        _override(overridden, schema, name, text)
    chosen, explicit = flatten(given.to_dict(), schema), flatten(overridden.to_dict(), schema)
    values = {name: key.default for name, key in schema.items()} | flatten(stored, schema)
    if stored and not is_partial(config):
        chosen = precedence.beside_checkpoint(chosen, explicit, values, schema, for_training)
    for name, value in chosen.items():
        if schema[name].is_filled and not value and name not in overrides:
            continue
        # One argument can be overridden without repeating the others.
        is_merged = isinstance(value, dict) and (
            name in _parents(overrides) or schema[name].members
        )
        values[name] = values[name] | value if is_merged else value
    for name, key in schema.items():
        values[name] = keys.checked(name, key, values[name])
        if key.is_part and name not in (explicit if is_json else chosen):
            _require_trust(name, values[name], trust_code)
    # Not type-safe: a file may assign 1e4 to a whole number, and is checked here afterwards.
    resolved = ConfigDict(traverse_util.unflatten_dict(values, sep="."), type_safe=False)
    resolved.sweep = _TakingDottedNames(resolved.sweep.to_dict(), type_safe=False)
    rules.check(resolved)
    return resolved


def is_partial(config: ConfigLike | None) -> bool:
    """Says whether a config from Python holds just the keys that its author means to set."""
    if isinstance(config, str | os.PathLike):
        return False
    given = flatten(_as_config_dict(config).to_dict(), COMMON_KEYS, skip_unknown=True)
    return given.keys() != COMMON_KEYS.keys()


def names_in(config: ConfigLike) -> set[str]:
    """Returns the dotted name of each entry, and of each group or dict that holds one."""
    names = traverse_util.flatten_dict(_as_config_dict(config).to_dict(), sep=".")
    return {*names, *_parents(names)}


def keys_of(task: type[Task]) -> dict[str, Key]:
    return COMMON_KEYS | dict(task.keys)


def config_name(config: str | os.PathLike[str]) -> str:
    return Path(_split_argument(str(config))[0]).stem


def _is_json(config: ConfigLike | None) -> bool:
    return isinstance(config, str | os.PathLike) and _split_argument(str(config))[0].endswith(
        ".json"
    )


def _as_config_dict(config: ConfigLike | None) -> ConfigDict:
    if isinstance(config, str | os.PathLike):
        return _read_file(str(config))
    if isinstance(config, ConfigDict):
        config = config.to_dict()
    return ConfigDict(config or {}, type_safe=False, allow_dotted_keys=True)


def _read_file(name: str) -> ConfigDict:
    if _is_json(name):
        return _read_stored(name)
    name, arguments = _split_argument(name)
    path = _find_file(name)
    module = plugins.import_file(path)
    if not hasattr(module, "get_config"):
        raise UserError(f"{path} has no function get_config().")
    try:
        config = module.get_config(*arguments)
    except Exception as error:
        raise plugins.failure_in(path, error) from error
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"get_config() in {path} must return the config, but returned {config!r}.")
    # A ConfigDict is kept as it is, so that its references follow the overrides.
    return config if isinstance(config, ConfigDict) else _as_config_dict(config)


def _read_stored(name: str) -> ConfigDict:
    """The `config.json` of a run or of an export."""
    try:
        return ConfigDict(storage.read_json(storage.place(name)), type_safe=False)
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise UserError(f"Can't read the config {name}: {storage.reason(error)}.") from error


def _split_argument(name: str) -> tuple[str, tuple[str, ...]]:
    """ml_collections passes the `text` of `file.py:text` to `get_config`."""
    file, colon, text = name.partition(".py:")
    return (file + ".py", (text,)) if colon else (name, ())


def _find_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.suffix == ".py" and path.is_file():
        return path
    recipes = {file.stem: file for file in sorted(RECIPES.glob("*.py"))}
    # `configs/cifar10.py` and the original's `vdm/configs/cifar10.py` work from any directory.
    spellings = (path.stem, f"configs/{path.stem}.py", f"vdm/configs/{path.stem}.py")
    if path.stem in recipes and path.as_posix() in spellings:
        return recipes[path.stem]
    raise UserError(
        f"There is no config {name}.{suggestion(path.stem, recipes)} Give the path of a .py file, "
        f"or one of {', '.join(recipes)}."
    )


def _override(config: ConfigDict, schema: Mapping[str, Key], name: str, text: str | None) -> None:
    key = schema.get(name)
    if key is None and not any(_is_free(schema.get(parent)) for parent in _parents([name])):
        raise _unknown_key(name, schema)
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


def flatten(
    tree: Mapping[str, Any], schema: Mapping[str, Key], prefix: str = "", skip_unknown: bool = False
) -> dict[str, Any]:
    """The values by the schema's names. A free dict of arguments stays one value."""
    values = {}
    for part, value in tree.items():
        name = f"{prefix}{part}"
        if name in schema:
            values[name] = value
        elif isinstance(value, Mapping):
            values |= flatten(value, schema, f"{name}.", skip_unknown)
        elif not skip_unknown:
            raise _unknown_key(name, schema)
    return values


def _parents(names: Mapping[str, Any] | list[str]) -> set[str]:
    return {name.rsplit(".", cut)[0] for name in names for cut in range(1, name.count(".") + 1)}


def _is_free(key: Key | None) -> bool:
    return key is not None and isinstance(key.default, dict)


def _unknown_key(name: str, schema: Mapping[str, Key]) -> UserError:
    if members := [key for key in schema if key.startswith(f"{name}.")]:
        return UserError(f"{name} is a group of config keys. Set one of them, like {members[0]}.")
    leaf = name.rpartition(".")[2]
    # The right name in the wrong group is a likelier slip than a similar name in the right one.
    known = [*schema, *(f"{group}.{part}" for group in schema for part in schema[group].members)]
    same_leaf = [key for key in known if key.rpartition(".")[2] == leaf]
    hint = f" Did you mean {' or '.join(same_leaf)}?" if same_leaf else suggestion(name, known)
    return UserError(f"There is no config key {name}.{hint or ' docs/config.md lists them.'}")


def _require_trust(name: str, value: Any, trust_code: bool) -> None:
    if ".py:" in str(value) and not trust_code:
        raise UserError(
            f"The stored config's {name} is {value}, and loading it would run that code. If you "
            "trust it, add --trust_code (trust_code=True in Python), or name it yourself in an "
            "override or in a Python config."
        )
