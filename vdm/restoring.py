"""Finds the checkpoint that a user names, and fits its arrays to a model."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from etils import epath
from flax import serialization, traverse_util
from ml_collections import ConfigDict

from vdm.config.keys import Key
from vdm.config.loading import ConfigLike, differences, resolve
from vdm.config.overrides import Overrides
from vdm.errors import UserError
from vdm.logs import log
from vdm.pretrained import original
from vdm.tasks.task import Variables
from vdm.training import checkpoints
from vdm.training.checkpoints import Arrays, arrays_of
from vdm.training.record import code_hashes
from vdm.training.state import TrainState

MODEL_KEYS = ("task", "model.")
_MEANT_TO_CHANGE = ("training.num_steps_train", "ckpt_restore_dir")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One saved state. Only ours have the fields after `read`."""

    location: str
    read: Callable[[], Arrays]
    config: Mapping[str, Any] | None = None
    run_dir: Path | None = None
    data_fingerprint: str | None = None
    code: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def config_with(
        self, config: ConfigLike | None, overrides: Overrides, trust_code: bool
    ) -> ConfigDict:
        """The checkpoint's config, with `config` and `overrides` laid over it."""
        if config is None and self.config is None:
            raise UserError(
                f"{self.location} is from google-research/vdm, and holds no config. Name the one "
                "that it was trained with, such as --config=cifar10 (config='cifar10' in Python)."
            )
        return resolve(config, overrides, stored=self.config, trust_code=trust_code)

    def state(self, shapes: TrainState) -> TrainState:
        """The whole state, which must match `shapes` array for array."""
        return _filled(shapes, self._matching(self.read(), arrays_of(shapes), strict=True))

    def variables(self, shapes: Variables, weights: str) -> tuple[Variables, int]:
        """The model with its raw or averaged weights, and the step."""
        stored = self.read()
        prefix = ("params",) if weights == "raw" else ("emas", weights)
        chosen = {
            ("params", *path[len(prefix) :]): x
            for path, x in stored.items()
            if path[: len(prefix)] == prefix
        }
        chosen |= {path: x for path, x in stored.items() if path[0] in ("frozen", "stats")}
        matching = self._matching(chosen, arrays_of(shapes), strict=True)
        return _filled(shapes, matching), int(stored["step",])

    def partial_state(self, shapes: TrainState, fresh: Callable[[], TrainState]) -> TrainState:
        """The arrays whose names match, and those of a `fresh` state for the rest."""
        wanted = arrays_of(shapes)
        matching = self._matching(self.read(), wanted, strict=False)
        return _filled(shapes if len(matching) == len(wanted) else fresh(), matching)

    def require_unseen(self, validation_size: int, data_fingerprint: str) -> None:
        """Refuses a validation split that holds examples these weights were trained on.

        A smaller split is a part of a larger one, so only a larger one can.
        """
        if self.config is None:
            if validation_size:
                log.warning("The checkpoint may have been trained on the validation examples.")
            return
        held_out = self.config["data"]["validation_size"]
        if validation_size > held_out and data_fingerprint == self.data_fingerprint:
            raise UserError(
                f"data.validation_size is {validation_size}, but {self.location} held out "
                f"{held_out} examples and was trained on the others. Set it to {held_out}."
            )

    def changes(
        self,
        config: ConfigDict,
        schema: Mapping[str, Key],
        prefixes: tuple[str, ...] = ("",),
        data_fingerprint: str | None = None,
    ) -> list[str]:
        """Logs and lists what is different now, among the keys that begin with `prefixes`.

        Keys such as `gamma_min`, and the user's code, change what the weights mean without changing
        a shape.
        """
        if self.config is None:
            return []
        changed = differences(self.config, config.to_dict(), schema)
        for name, digest in code_hashes(config, schema).items():
            if self.code.get(name, digest) != digest:
                changed.setdefault(name, f"the file that {name} names was edited")
        found = [
            text
            for name, text in changed.items()
            if name.startswith(prefixes) and name not in _MEANT_TO_CHANGE
        ]
        if data_fingerprint not in (None, self.data_fingerprint):
            found.append("the data is different")
        if found:
            log.warning(f"Since the checkpoint was saved: {'; '.join(found)}.")
        return found

    def _matching(self, stored: Arrays, wanted: Arrays, strict: bool) -> Arrays:
        shared = [path for path in wanted if path in stored]
        problems = [
            f"{'/'.join(path)} is {stored[path].shape} there and {wanted[path].shape} here"
            for path in shared
            if stored[path].shape != wanted[path].shape
        ]
        unshared = {"checkpoint": stored.keys() - wanted, "model": wanted.keys() - stored}
        gaps = [f"{_some(paths)} only in the {where}" for where, paths in unshared.items() if paths]
        shares_weights = any(path[0] == "params" for path in shared)
        if problems or (gaps and (strict or not shares_weights)):
            raise UserError(
                f"The checkpoint {self.location} is of another shape than the config's model: "
                f"{'; '.join(problems[:1] + gaps)}. {self._mend()}"
            )
        if gaps:
            log.warning(f"{self.location} is restored in part: {'; '.join(gaps)}.")
        return {path: stored[path].astype(wanted[path].dtype, copy=False) for path in shared}

    def _mend(self) -> str:
        if self.config is not None:
            return "With --checkpoint, and no --config or model overrides, it uses its own config."
        return (
            "Set model.sm_n_embd, model.sm_n_layer, model.with_attention and model.gamma_type to "
            "the values that it was trained with."
        )


def find_checkpoint(name: "Checkpoint | str | os.PathLike[str]") -> Checkpoint:
    """A run (its newest step), `RUN@STEP`, a step's directory, or google-research/vdm's files."""
    if isinstance(name, Checkpoint):
        return name
    name = os.path.expanduser(name)
    if "://" not in name:
        run, at, step = name.rpartition("@")
        if at and not os.path.exists(name) and os.path.isdir(run):
            return _ours(_step_dir(Path(run), step))
        if (Path(name) / "state").is_dir():
            return _ours(Path(name))
        if (Path(name) / "run.json").exists() or checkpoints.saved_steps(_steps_dir(Path(name))):
            return _ours(_step_dir(Path(name), None))
    elif not name.startswith("gs://"):
        raise UserError(f"The checkpoint {name} must be a local path or begin with gs://.")
    if file := original.find(epath.Path(name)):
        return Checkpoint(str(file), functools.partial(original.read_arrays, file))
    raise UserError(f"There is no checkpoint at {name}.{_runs_below(Path(name))}")


def _ours(step_dir: Path) -> Checkpoint:
    step_dir = step_dir.absolute()
    metadata = checkpoints.read_metadata(step_dir)
    run_dir = step_dir.parent.parent
    return Checkpoint(
        str(step_dir),
        functools.partial(checkpoints.read_arrays, step_dir),
        metadata["config"],
        run_dir if (run_dir / "run.json").exists() else None,
        metadata["data_fingerprint"],
        metadata["code"],
    )


def _steps_dir(path: Path) -> Path:
    return path / "checkpoints" if (path / "checkpoints").is_dir() else path


def _step_dir(run: Path, step: str | None) -> Path:
    steps = [str(saved) for saved in checkpoints.saved_steps(_steps_dir(run))]
    if not steps:
        raise UserError(f"{run} has saved no checkpoint yet.")
    if step is not None and step not in steps:
        raise UserError(f"{run} has no checkpoint {step!r}. Its steps are {', '.join(steps)}.")
    return _steps_dir(run) / (step or steps[-1])


def _runs_below(path: Path) -> str:
    runs = [
        file.parent for pattern in ("*/run.json", "*/*/run.json") for file in path.glob(pattern)
    ]
    if not runs:
        return " Name a run's directory, or google-research/vdm's checkpoints-0."
    return f" Name one run in it, such as the newest: {max(runs, key=lambda run: run.name)}"


def _filled(target: Any, arrays: Arrays) -> Any:
    """`target` with the arrays at these paths replaced."""
    tree = serialization.to_state_dict(target)
    merged = traverse_util.flatten_dict(tree, keep_empty_nodes=True) | arrays
    return serialization.from_state_dict(target, traverse_util.unflatten_dict(merged))


def _some(paths: set[tuple[str, ...]]) -> str:
    """Names one of the arrays, a weight where there is one."""
    example = "/".join(min(paths, key=lambda path: (path[0] != "params", path)))
    return f"{example} and {len(paths) - 1} more are" if len(paths) > 1 else f"{example} is"
