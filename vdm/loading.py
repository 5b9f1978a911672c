"""From a recipe or a file, a checkpoint and overrides to one checked config."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from vdm.config import files, keys, layering, plugins, precedence
from vdm.config.files import ConfigLike
from vdm.config.migration import as_originally
from vdm.config.overrides import Overrides
from vdm.config.schema import COMMON_KEYS
from vdm.data.source import Source
from vdm.errors import UserError
from vdm.io.logs import log
from vdm.tasks import TASKS, find_task, keys_of
from vdm.tasks.task import Task
from vdm.training.optimizer import find_optimizer

if TYPE_CHECKING:
    from vdm.runs.finding import Destination
    from vdm.runs.models import Checkpoint


def default_config(task: str = "variational") -> ConfigDict:
    """Returns every key of `task` at its default, which is what a config file starts from."""
    return resolve({"task": task})


def load_config(config: str | os.PathLike[str], *, trust_code: bool = False) -> ConfigDict:
    """Returns the checked config of a file or of a shipped recipe, with every key present.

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
    overrides, stored, given = overrides or {}, stored or {}, files.read(config)
    trust_given = trust_code or not files.is_json(config)
    for group in ("sweep", "eval"):  # Their grids may name the user's code.
        layering.require_trust(group, given.to_dict().get(group), trust_given)
    layering.require_trust("eval", stored.get("eval"), trust_code)
    if task is None:
        name = overrides.get("task") or given.get("task") or stored.get("task")
        name = keys.checked("task", COMMON_KEYS["task"], name or COMMON_KEYS["task"].default)
        if "task" not in overrides:
            layering.require_trust("task", name, trust_given if "task" in given else trust_code)
            precedence.require_same_task(stored.get("task", name), name)
        task = find_task(name)
        if "task" in overrides and given.get("task", name) in TASKS.keys() - {name}:
            _drop_other_tasks_keys(given, TASKS[given.task], task)
    resolved = layering.layered(
        *(keys_of(task), given, overrides, stored),
        is_whole=not layering.is_partial(config),
        for_training=for_training,
        trust_given=trust_given,
        trust_stored=trust_code,
    )
    # The user's own optimiser is needed only to train, and is checked then.
    if not plugins.is_user_code(resolved.optimizer.name):
        find_optimizer(resolved)
    return resolved


def _drop_other_tasks_keys(given: ConfigDict, own: type[Task], task: type[Task]) -> None:
    """A config's model means nothing to a task with other keys, but its data and training do."""
    names = layering.flatten(given.to_dict(), keys_of(own)).keys() & own.keys.keys()
    if names <= task.keys.keys():
        return
    log.warning(f"The config's keys for task={given.task} are left out, its model's among them.")
    with given.unlocked():
        for name in names - COMMON_KEYS.keys():
            del given[name]


def with_checkpoint(
    checkpoint: "Checkpoint", config: ConfigLike | None, overrides: Overrides, **options: Any
) -> ConfigDict:
    """Returns the checkpoint's config under `config` and `overrides`. `options` are `resolve`'s."""
    if config is None and checkpoint.config is None:
        raise UserError(
            f"{checkpoint.location} is from google-research/vdm, and holds no config. Name the one "
            "that it was trained with, such as --config=cifar10 (config='cifar10' in Python)."
        )
    stored = {name: x for name, x in (checkpoint.config or {}).items() if name != "note"}
    resolved = resolve(config, overrides, stored=stored, **options)
    if checkpoint.config is None and resolved.get("model", {}).get("sm_norm_groups") == 0:
        resolved.model.update(as_originally(resolved.model.to_dict()))
    return resolved


@dataclasses.dataclass(frozen=True)
class LoadedConfig:
    """A config that is resolved already. The command line and Python both make one.

    Attributes:
      explicit: The keys that the user set by name, and not through a file.
      file: The config's own file, if the user wrote one.
      source: The source of `config.data`, if it has been built already.
    """

    config: ConfigDict
    task: type[Task]
    explicit: frozenset[str] = frozenset()
    trust_code: bool = False
    file: Path | None = None
    source: Source | None = None

    def for_run(
        self, destination: "Destination | None", checkpoint: "Checkpoint | None" = None
    ) -> "LoadedConfig":
        """Returns a copy with what an adapter inherits from its base, and with the architecture of
        each frozen model. A recipe's name means its finished run beside `destination`."""
        # These import the checkpoint library, for which a mistyped key shouldn't wait.
        from vdm.runs import frozen_models
        from vdm.training import adapter_state

        config = copy.deepcopy(self.config)
        if checkpoint:
            adapter_state.inherit(config, checkpoint, self.explicit)
        frozen_models.describe(config, self.task, self.trust_code, destination)
        return dataclasses.replace(self, config=config)
