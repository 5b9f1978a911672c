"""What a config's values stand for: a task, its data, and what trains it."""

import dataclasses
import functools
import json
import math
from typing import Any

from ml_collections import FrozenConfigDict

from vdm.config import keys, rules
from vdm.config.keys import Values
from vdm.data.dataset import Dataset
from vdm.data.source import Source
from vdm.data.windows import SCORED
from vdm.errors import UserError, redacted
from vdm.evaluation.evaluator import sample_evaluators
from vdm.io.logs import log
from vdm.io.storage import AnyPath
from vdm.plan import frozen_models
from vdm.plan.configs import Request
from vdm.prepare import add_reader, build_source, load_dataset
from vdm.runs import code
from vdm.runs.identity import Identity
from vdm.runtime import hosts, memory
from vdm.tasks import build_task, ready
from vdm.tasks.protocols import raw_spec
from vdm.tasks.task import Task
from vdm.training.loop import Trainer

_POSTHOC_STEPS = 20  # From this many checkpoints, an EMA of any width can be rebuilt.


class Builder:
    """Builds the parts for any values of one request. The same data is read only once."""

    def __init__(self, request: Request, task: Task | None = None) -> None:
        """A `task` that the user has built serves for the first values that are asked for."""
        self.request, self._given_task = request, task
        self._setups: dict[str, Setup] = {}
        self._sources: dict[str, tuple[Source, Values]] = {}
        self._datasets: dict[tuple[int, str], Dataset] = {}

    def share(self, other: "Builder") -> None:
        """Uses whatever another builder of the same task has built and read."""
        self._setups, self._sources = other._setups, other._sources
        self._datasets = other._datasets

    @property
    def has_read_data(self) -> bool:
        return bool(self._datasets)

    def setup(self, values: Values, workdir: AnyPath | None = None) -> "Setup":
        """A frozen model that is named by its recipe means the finished run in `workdir`."""
        request, schema = self.request, self.request.schema
        source, found = self.source(values)
        values = {**values, **found, "training.keep_every": keep_every(values)}
        whole = keys.frozen(schema, values, is_whole=True)
        values |= frozen_models.architectures(whole, request.task, request.trust_code, workdir)
        if (key := _as_text(values)) not in self._setups:
            config = keys.frozen(schema, values)
            rules.check(config)
            task, self._given_task = self._given_task, None
            task = ready(task) if task else build_task(config, request.task, source)
            _require_one_size(config, task)
            sample_evaluators(config, task)  # This refuses a figure that the task can't give.
            values |= getattr(task, "found", {})
            self._setups[key] = Setup(self, values, task)
        return self._setups[key]

    def source(self, values: Values) -> tuple[Source, Values]:
        """Returns the source, and what its files' headers say of the keys that were left open."""
        data = {name: x for name, x in values.items() if name.startswith("data.")}
        if (key := _as_text(data)) not in self._sources:
            config = keys.frozen(self.request.schema, data).data
            if self._given_task:
                source = self._given_task.source
                add_reader(source, config)
            else:
                source = build_source(config)
            found = dict(source.found)
            self._sources[key] = self._sources[_as_text(data | found)] = source, found
        return self._sources[key]

    def dataset(self, setup: "Setup") -> Dataset:
        source, spec, data = setup.task.source, raw_spec(setup.task), setup.config.data
        setup.require_room_on_host()
        if (key := (id(source), repr(sorted(spec.items())))) not in self._datasets:
            dataset = load_dataset(source, spec, data.validation_size, data.validation_share)
            counts = ", ".join(f"{len(split):,} {name}" for name, split in dataset.splits.items())
            log.info(f"Data: {source.description} ({counts})")
            for name, reason in dataset.ignored.items():
                log.warning(f"Not used: {name} of {source.description}, since {reason}.")
            self._datasets[key] = dataset
        return self._datasets[key]


@dataclasses.dataclass
class Setup:
    """One config with its task. Its data is read, and its step traced, when they are needed."""

    builder: Builder
    values: Values
    task: Task

    @functools.cached_property
    def config(self) -> FrozenConfigDict:
        """Has only the keys of the parts that it names."""
        return keys.frozen(self.builder.request.schema, self.values)

    @functools.cached_property
    def whole_config(self) -> FrozenConfigDict:
        return keys.frozen(self.builder.request.schema, self.values, is_whole=True)

    @functools.cached_property
    def trainer(self) -> Trainer:
        return Trainer(self.config, self.task)

    @functools.cached_property
    def dataset(self) -> Dataset:
        return self.builder.dataset(self)

    @functools.cached_property
    def identity(self) -> Identity:
        """Reads the data. Its config is the one that a run stores."""
        data, schema = self.dataset, self.builder.request.schema
        values = {**self.values, **self.task.source.found}
        config = keys.frozen(schema, values, is_whole=True).to_dict()
        hashes = code.hashes(config, schema, type(self.task))
        fingerprints = (data.fingerprint, data.sampled_fingerprint)
        identity = Identity(redacted(config), schema, hashes, *fingerprints)
        identity.require_same_on_all_hosts()
        return identity

    def require_room_on_host(self) -> None:
        room = hosts.count() * memory.host_bytes()
        whose = "this machine has" if hosts.count() == 1 else "the hosts have"
        memory.require_room_for_keys(
            self.config, getattr(self.task.source, "image_shape", (0,)), room, whose
        )


def _require_one_size(config: FrozenConfigDict, task: Task) -> None:
    if task.source.has_whole_pictures and SCORED not in raw_spec(task):
        raise UserError(
            f"The task {config.task} takes pictures of one size, and not windows of them. Set the "
            "size that they are brought to, as in --config.data.image_size=32, and no data.crop."
        )


def keep_every(values: Values) -> int:
    """A run with power averages keeps the checkpoints from which other widths are rebuilt."""
    if values["training.keep_every"] or not values["optimizer.power_emas"]:
        return values["training.keep_every"]
    steps, between_saves = values["training.num_steps_train"], values["training.steps_per_save"]
    return math.ceil(steps / between_saves / _POSTHOC_STEPS) * between_saves


def _as_text(values: Any) -> str:
    return json.dumps(values, sort_keys=True)
