"""A saved model, and how its arrays fit a config's."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flax import serialization
from ml_collections import ConfigDict

from vdm.config import rules
from vdm.config.loading import ConfigLike, resolve
from vdm.config.overrides import Overrides
from vdm.errors import UserError
from vdm.logs import log
from vdm.restoring import posthoc
from vdm.runs.checkpoints import Arrays, arrays_of, filled
from vdm.runs.identity import Identity
from vdm.storage import Place, reason
from vdm.tasks.task import Variables
from vdm.training import hosts

MODEL_KEYS = ("task", "model.")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Those of google-research/vdm have no fields after `read`.

    Attributes:
      location: Where the arrays are.
      name: What the user called it. A run's name stays the same while its newest step moves on.
      id: What that name stands for, wherever it is moved to.
      is_whole_run: The name is a run's, without a step.
      only_weights: Of an export, the name of the one set of weights that it holds.
      step_dir: Of a run's checkpoint, its directory.
    """

    location: str
    name: str
    id: str
    read: Callable[[], Arrays]
    config: Mapping[str, Any] | None = None
    data_fingerprint: str | None = None
    code: Mapping[str, str] = dataclasses.field(default_factory=dict)
    run_dir: Place | None = None
    is_whole_run: bool = False
    only_weights: str | None = None
    step_dir: Place | None = None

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

    def variables(self, shapes: Variables, weights: str) -> tuple[Variables, int]:
        """The model with its raw or averaged weights, and the step, on every host."""

        def read() -> dict[str, Any]:
            try:
                stored, step = self.model(weights)
            except UserError:
                raise
            except (OSError, ValueError) as error:  # as when a live run deletes it just now
                raise UserError(f"Can't read {self.location}: {reason(error)}.") from error
            variables = filled(shapes, self.matching(stored, arrays_of(shapes), strict=True))
            return {"variables": serialization.to_state_dict(variables), "step": step}

        found = hosts.from_leader(read)
        return serialization.from_state_dict(shapes, found["variables"]), found["step"]

    def model(self, weights: str) -> tuple[Arrays, int]:
        """The arrays of the model with those weights, and the step."""
        stored = self.read()
        if weights == rules.POSTHOC:
            raise UserError(
                "Only --mode=eval chooses a width. Name the one that it prints, as in "
                "weights=posthoc_0.05."
            )
        if (width := rules.posthoc_width(weights)) and weights != self.only_weights:
            weights = f"{rules.POSTHOC}_{width!r}"
            if not any(path[:2] == ("emas", weights) for path in stored):
                stored = self.with_posthoc([width]).read()
        raw = self.only_weights or "raw"
        prefixes = {path[1]: path[:2] for path in stored if path[0] == "emas"} | {raw: ("params",)}
        if not any(path[0] == "params" for path in stored):
            prefixes[weights] = ("params",)  # a model without parameters has no averages either
        if weights not in prefixes:
            raise UserError(
                f"{self.location} has no weights {weights!r}, only {', '.join(prefixes)}."
            )
        prefix = prefixes[weights]
        chosen = {
            ("params", *path[len(prefix) :]): x
            for path, x in stored.items()
            if path[: len(prefix)] == prefix
        }
        chosen |= {path: x for path, x in stored.items() if path[0] in ("frozen", "stats")}
        return chosen, int(stored["step",])

    def with_posthoc(self, widths: Sequence[float]) -> "Checkpoint":
        """The same checkpoint, as if it had tracked these averages too."""

        @functools.cache
        def read() -> Arrays:
            if self.step_dir is None:
                raise UserError(f"{self.location} is no run, so no average can be rebuilt from it.")
            stored = self.read()
            return stored | posthoc.averages(self.step_dir, stored, widths)

        return dataclasses.replace(self, read=read)

    def require_unseen(self, validation_size: int, data_fingerprint: str) -> None:
        """Refuses a validation split that holds examples these weights were trained on.

        A smaller split is a part of a larger one, so only a larger one can.
        """
        if self.config is None or self.data_fingerprint is None:
            if validation_size:
                log.warning("The checkpoint may have been trained on the validation examples.")
            return
        held_out = self.config["data"]["validation_size"]
        if validation_size > held_out and data_fingerprint == self.data_fingerprint:
            raise UserError(
                f"data.validation_size is {validation_size}, but {self.location} held out "
                f"{held_out} examples and was trained on the others. Set it to {held_out}."
            )

    def changes(self, identity: Identity, prefixes: tuple[str, ...] = ("",)) -> list[str]:
        """Logs and lists what is different now, among the keys that begin with `prefixes`.

        Keys such as `gamma_min`, and the user's code, change what the weights mean without changing
        a shape.
        """
        if self.config is None:
            return []
        fingerprint = self.data_fingerprint or identity.data_fingerprint  # unknown for an import
        found = [
            str(change)
            for change in identity.differences(self.config, self.code, fingerprint)
            if change.key.startswith(prefixes) or not change.key
        ]
        if found:
            log.warning(f"Since the checkpoint was saved: {'; '.join(found)}.")
        return found

    def matching(self, stored: Arrays, wanted: Arrays, strict: bool) -> Arrays:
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


def _some(paths: set[tuple[str, ...]]) -> str:
    """Names one of the arrays, a weight where there is one."""
    example = "/".join(min(paths, key=lambda path: (path[0] != "params", path)))
    return f"{example} and {len(paths) - 1} more are" if len(paths) > 1 else f"{example} is"
