"""A saved model of any format, and how its arrays fit those of a config's model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict

from vdm.config import rules
from vdm.errors import UserError, blamed
from vdm.io.logs import log
from vdm.io.storage import AnyPath, reason
from vdm.runs import posthoc
from vdm.runs.checkpoints import Arrays, arrays_of, filled
from vdm.runs.identity import Identity
from vdm.runtime import hosts
from vdm.tasks.task import Variables

MODEL_KEYS = ("task", "model.")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A step of a run, an export, or another project's weights.

    Those of google-research/vdm have no fields after `read`.

    Attributes:
      location: Where the arrays are.
      name: What the user called it. A run's name stays the same while its newest step moves on.
      id: What that name stands for, wherever it is moved to.
      read: Gives its arrays. Those of a run's step lack the optimiser's state.
      is_whole_run: The name is a run's, without a step.
      only_weights: Of an export, the name of the one set of weights that it holds.
      step_dir: Of a run's checkpoint, its directory.
      read_record: Gives the training record, or None where none is stored.
      trained_config: The config that a checksum or its run vouches for, if `config` is another.
      parts: Of an export, the id of each other export that it holds, by its folder's name.
    """

    location: str
    name: str
    id: str
    read: Callable[[], Arrays]
    config: Mapping[str, Any] | None = None
    data_fingerprint: str | None = None
    code: Mapping[str, str] = dataclasses.field(default_factory=dict)
    run_dir: AnyPath | None = None
    is_whole_run: bool = False
    only_weights: str | None = None
    step_dir: AnyPath | None = None
    read_record: Callable[[], np.ndarray | None] = lambda: None
    trained_config: Mapping[str, Any] | None = None
    parts: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def variables(self, shapes: Variables, weights: str) -> tuple[Variables, int]:
        """Returns the model with its raw or averaged weights, and the step, on every host."""

        def read() -> dict[str, Any]:
            try:
                stored, step = self.model(weights)
            except UserError:
                raise
            except (OSError, ValueError) as error:  # A live run may be deleting it just now.
                raise blamed(error, f"Can't read {self.location}: {reason(error)}.") from error
            variables = filled(shapes, self.matching(stored, arrays_of(shapes), strict=True))
            return {"variables": serialization.to_state_dict(variables), "step": step}

        found = hosts.from_process_0(read)
        return serialization.from_state_dict(shapes, found["variables"]), found["step"]

    def model(self, weights: str) -> tuple[Arrays, int]:
        """Returns the arrays of the model with those weights, and the step."""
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
            prefixes[weights] = ("params",)  # A model without parameters has no averages either.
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
        """Returns the same checkpoint, as if it had tracked these averages too."""

        @functools.cache
        def read() -> Arrays:
            if self.step_dir is None:
                raise UserError(f"{self.location} is no run, so no average can be rebuilt from it.")
            stored = self.read()
            return stored | posthoc.averages(self.step_dir, stored, widths)

        return dataclasses.replace(self, read=read)

    def changes(self, identity: Identity, prefixes: tuple[str, ...] = ("",)) -> list[str]:
        """Logs and lists what is different now, among the keys that begin with `prefixes`.

        Keys such as `gamma_min`, and the user's code, change what the weights mean without changing
        a shape.
        """
        if self.config is None:
            return []
        fingerprint = self.data_fingerprint or identity.data_fingerprint  # An import has none.
        differences = identity.differences(
            self.trained_config or self.config, self.code, fingerprint
        )
        listed = {
            c.key or c.what: str(c) for c in differences if c.key.startswith(prefixes) or not c.key
        }
        found = list((self._edits() | listed).values())
        if found:
            log.warning(f"Since the checkpoint was saved: {'; '.join(found)}.")
        return found

    def _edits(self) -> dict[str, str]:
        """Returns, by key, how the stored config was edited or damaged."""
        if self.trained_config is None:
            return {}
        then, now = (
            flatten_dict(dict(x or {}), sep=".") for x in (self.trained_config, self.config)
        )
        return {
            key: f"{key} was {then.get(key)!r} and is {now.get(key)!r}"
            for key in then | now
            if then.get(key) != now.get(key)
        }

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
            return "With --checkpoint and no overrides of the model's keys, it uses its own."
        return (
            "Set model.sm_n_embd, model.sm_n_layer, model.with_attention and model.gamma_type to "
            "the values that it was trained with."
        )


def _some(paths: set[tuple[str, ...]]) -> str:
    """Names one of the arrays, a weight where there is one."""
    example = "/".join(min(paths, key=lambda path: (path[0] != "params", path)))
    return f"{example} and {len(paths) - 1} more are" if len(paths) > 1 else f"{example} is"
