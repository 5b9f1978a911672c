"""The trials that a config's `sweep` keys stand for."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from vdm.config import keys
from vdm.config.keys import Key
from vdm.config.layering import flatten
from vdm.config.overrides import Overrides
from vdm.config.schema import COMMON_KEYS
from vdm.errors import UserError
from vdm.runs import code
from vdm.runs.identity import deciding
from vdm.tasks import find_task, keys_of

Setting = dict[str, Any]  # values by key
_SEED = "training.seed"
_SPACES = ("grid", "choice", "uniform", "log_uniform")
# A run knows these by what they lead to, which a plan doesn't read.
_SOURCES = (
    *("data.path", "data.eval_path", "data.caption", "data.caption_column", "data.label_column"),
    *("training.init_from", "ckpt_restore_dir"),
)
_LATER = ("exp_name", "data.split_on_prepared", "model.sm_norm_groups")
_DIGITS = 3  # of a drawn number, so that a run's name gives all of it


@dataclasses.dataclass(frozen=True)
class Trial:
    """`setting` has no seed, and `overrides` has. `id` is the same wherever the run would be."""

    setting: Setting
    overrides: Overrides
    config: ConfigDict
    id: str
    id_in_format_1: str


def plan(config: ConfigDict, with_overrides: Callable[[Overrides], ConfigDict]) -> list[Trial]:
    """Every setting with its first seed, then with its second, and so on.

    `with_overrides` reads the config again, so that its derived values follow.
    """
    sweep, trials = config.sweep, dict[str, Trial]()
    settings = _settings(sweep, keys_of(find_task(config.task)))
    for seed, setting in itertools.product(sweep.seeds or [None], settings):
        values = setting | ({} if seed is None else {_SEED: seed})
        overrides: Overrides = {name: str(value) for name, value in values.items()}
        trial = _trial(setting, overrides, with_overrides(overrides))
        if (twin := trials.setdefault(trial.id, trial)).setting != setting:
            key = next(name for name in setting if setting[name] != twin.setting[name])
            raise UserError(
                f"The sweep's trials with {key} at {twin.setting[key]!r} and at {setting[key]!r} "
                "would be one run, since that leaves each step's weights as they are. Train once, "
                "and compare with --mode=eval or --mode=sample."
            )
    return list(trials.values())


def _trial(setting: Setting, overrides: Overrides, config: ConfigDict) -> Trial:
    for name in config.sweep:
        config.sweep[name] = COMMON_KEYS[f"sweep.{name}"].default
    task = find_task(config.task)
    schema, values = keys_of(task), config.to_dict()
    hashes = {
        k: x for k, x in code.hashes(values, schema, task).items() if schema[k].changes_weights
    }
    # Keys that came later count only where they are set, so that stored trials keep their ids.
    decided = {
        name: x
        for name, x in deciding(values, schema).items()
        if not (name in _LATER and x == schema[name].default)
    }
    if decided.get("model.text_length") == 0:
        decided["model.text_length"] = 32  # This was the default of stored trials.

    def hashed(keys: Mapping[str, Any]) -> str:
        facts = [keys, hashes, [config[name] for name in _SOURCES]]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

    unnamed = {name: x for name, x in decided.items() if name != "exp_name"}
    return Trial(setting, overrides, config, hashed(decided), hashed(unnamed))


def _settings(sweep: ConfigDict, schema: Mapping[str, Key]) -> list[Setting]:
    spaces = {kind: traverse_util.flatten_dict(sweep[kind].to_dict(), sep=".") for kind in _SPACES}
    names = [name for space in spaces.values() for name in space] + [_SEED] * bool(sweep.seeds)
    if not names:
        raise UserError(
            "The config has nothing to sweep. Give it sweep.seeds, or values as in "
            "--config.sweep.grid.optimizer.learning_rate=1e-3,3e-3."
        )
    for name in names:
        flatten(keys.nested({name: None}), schema)  # refuses a key that doesn't exist
        if name.startswith("sweep.") or names.count(name) > 1:
            raise UserError(f"The sweep names {name} twice, or it is one of the sweep's own keys.")
    grid = {name: _listed(name, x, schema) for name, x in spaces["grid"].items()}
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [point | draw for draw in _draws(sweep, spaces, schema) for point in points]


def _draws(
    sweep: ConfigDict, spaces: Mapping[str, Any], schema: Mapping[str, Key]
) -> list[Setting]:
    """More draws leave the earlier ones as they are."""
    from scipy import stats
    from sklearn.model_selection import ParameterSampler

    laws: dict[str, Any] = {}
    for kind in ("uniform", "log_uniform"):
        for name, ends in spaces[kind].items():
            least = 0 if kind == "log_uniform" else None
            ends = keys.checked(f"sweep.{kind}.{name}", Key((), "", above=least), ends)
            if len(ends) != 2 or ends[0] >= ends[1]:
                raise UserError(f"sweep.{kind}.{name} must be a least and a most, not {ends}.")
            even = stats.uniform(ends[0], ends[1] - ends[0])
            laws[name] = even if kind == "uniform" else stats.loguniform(*ends)
    choices = {name: _listed(name, x, schema) for name, x in spaces["choice"].items()}
    laws |= {name: stats.randint(0, len(values)) for name, values in choices.items()}

    def value(name: str, drawn: float) -> Any:
        if name in choices:
            return choices[name][int(drawn)]
        if name in schema and type(schema[name].default) is int:
            return round(drawn)
        ends = spaces["uniform"].get(name) or spaces["log_uniform"][name]
        more = max(0, int(np.log10(max(map(abs, ends)) / (ends[1] - ends[0]))))  # a narrow range
        return float(np.clip(float(f"{drawn:.{_DIGITS + more}g}"), *ends))

    drawn = ParameterSampler(laws, sweep.draws, random_state=sweep.draw_seed) if laws else [{}]
    return [{name: value(name, x) for name, x in one.items()} for one in drawn]


def _listed(name: str, values: Any, schema: Mapping[str, Key]) -> list[Any]:
    if isinstance(values, str):  # `adamw,soap` on the command line
        texts = [text.strip() for text in values.split(",")]
        values = [
            keys.parse(schema[name], x) if name in schema else keys.parse_literal(x) for x in texts
        ]
    listed = list(values) if isinstance(values, tuple | list) else [values]
    if not listed:
        raise UserError(f"The sweep gives {name} no value.")
    return listed
