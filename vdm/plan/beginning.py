"""What a new run begins with: new weights, another run's state, or some weights to fine-tune."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from vdm.config.schema import COMMON_KEYS
from vdm.data import held_out
from vdm.errors import UserError
from vdm.evaluation.evaluator import choose_split
from vdm.io.logs import log
from vdm.io.storage import AnyPath
from vdm.plan import adapting, finding, frozen_models
from vdm.plan.finding import BRANCH, DISTIL, FINE_TUNE, Destination, StartingPoint
from vdm.plan.setup import Setup
from vdm.runs import adapter_files, ancestry
from vdm.runs.checkpoints import require_not_past
from vdm.runs.identity import Identity
from vdm.runs.locating import find_checkpoint
from vdm.runs.models import MODEL_KEYS, Checkpoint
from vdm.runs.plan import Beginning
from vdm.runs.record import Record
from vdm.runs.weights import Load, Path, within
from vdm.tasks import STUDENTS
from vdm.tasks.common import adapters

_SET_THE_STEPS = "Set training.num_steps_train for fewer."


def beginning(
    setup: Setup, identity: Identity, start: StartingPoint | None, destination: Destination
) -> Beginning:
    """Returns what to load, with the record of all that it was trained on. Process 0 calls it."""
    if shared := finding.before_a_decay(identity, destination):
        found = _extending(setup, *shared)
    elif start is None:
        if adapters.is_in(identity.config):
            raise UserError("An adapter needs a base. Name it in training.init_from.")
        found = _with_parts(setup, Beginning((), held_out.EMPTY, {}), None, destination.beside)
    else:
        found = _from_weights(setup, identity, start, destination.beside)
    record = held_out.merged(held_out.record_of(setup.dataset), found.trained_on)
    _require_held_out(setup, record)
    sources = {"started_from": None, "parts": {}, **found.sources}
    return dataclasses.replace(found, trained_on=record, sources=sources)


def record_of(setup: Setup, source: Checkpoint) -> np.ndarray:
    return ancestry.training_record(source, setup.config.data, setup.dataset)


def _from_weights(
    setup: Setup, identity: Identity, start: StartingPoint, workdir: AnyPath
) -> Beginning:
    config, source = setup.config, _read_once(start.checkpoint)
    weights = config.training.init_weights
    weights = (source.only_weights or "ema") if weights == "auto" else weights
    is_adapter = adapters.is_in(identity.config)
    is_base = is_adapter and not adapters.is_in(source.config)
    record = held_out.in_role(record_of(setup, source), held_out.BASE if is_base else held_out.OWN)
    found = Beginning((), record, {"started_from": source.location})

    if is_base or (is_adapter and start.how == FINE_TUNE):
        loads, own_record = adapting.on_base(setup, source, weights, identity)
        return dataclasses.replace(
            found, loads=loads, trained_on=held_out.merged(record, own_record)
        )
    if start.how == DISTIL:
        taught = adapting.as_frozen(adapter_files.merged(source), weights, identity, "teacher")
        return dataclasses.replace(found, loads=(taught,))
    if start.how == FINE_TUNE:
        source = adapter_files.merged(source)
        source.changes(dataclasses.replace(identity, data_fingerprint=None), MODEL_KEYS)
        steps = config.training.num_steps_train
        if steps == COMMON_KEYS["training.num_steps_train"].default:
            log.warning(f"Fine-tuning takes the default {steps:,} steps. {_SET_THE_STEPS}")
        found = _with_parts(setup, found, source, workdir)
        tuned = Load(source, weights, fit="any")
        tuned = dataclasses.replace(tuned, spared=_not_inherited(setup, tuned, found.loads))
        return dataclasses.replace(found, loads=(*found.loads, tuned))
    adapting.require_no_second_adapter(config, source)
    found = _continuing(setup, found, source, is_strict=start.how == BRANCH)
    source.changes(identity)
    return _with_parts(setup, found, source, workdir)


def _extending(setup: Setup, run: Record, step: int) -> Beginning:
    """The whole state is carried over, as if this run had taken those steps itself."""
    source = _read_once(find_checkpoint(f"{run.run_dir}@{step}"))
    log.info(f"Going on from step {step:,} of {run.run_dir}, before its learning rate's decay")
    sources = {"started_from": run.started_from, "parts": run.facts.get("parts", {})}
    sources["extends"] = source.location
    return Beginning((Load(source, "raw"),), record_of(setup, source), sources, continued=source)


def _continuing(setup: Setup, found: Beginning, source: Checkpoint, is_strict: bool) -> Beginning:
    config, training = setup.config, setup.config.training
    stored: Mapping[str, Any] = source.config or {}
    teachers = ("teacher",) if config.task in STUDENTS.values() else ()
    for part in (*setup.task.frozen_parts, *teachers):
        if (before := stored.get("model", {}).get(part)) and before != config.model[part]:
            raise UserError(
                f"{source.location} holds a copy of {before}, so model.{part} can't change. To "
                "start from its weights with another, name it in training.init_from."
            )
    load = Load(source, source.only_weights or "raw", fit="all" if is_strict else "names")
    if source.only_weights:
        log.warning(
            f"{source.location} holds weights alone, so training starts at step 0. It takes "
            f"{training.num_steps_train:,} steps. {_SET_THE_STEPS}"
        )
        return dataclasses.replace(found, loads=(load,))

    step = int(source.read()["step",])
    if "training.num_steps_train" in training.chosen and step > training.num_steps_train:
        raise UserError(
            f"{source.location} is at step {step:,}, and this run would end at step "
            f"{training.num_steps_train:,}. training.budget and training.num_steps_train are "
            "those of the whole run, with the steps that it has taken. Raise one to train on."
        )
    require_not_past(source.location, step, training.num_steps_train)
    # An optimiser of the user's is the same one wherever its file has moved.
    names = (stored["optimizer"]["name"] if stored else "adamw", config.optimizer.name)
    is_same_optimizer = len({name.rpartition(":")[2] for name in names}) == 1
    anew = ("health",) if is_same_optimizer else ("health", "opt_state")
    return dataclasses.replace(found, loads=(load,), continued=source, anew=anew)


def _with_parts(
    setup: Setup, found: Beginning, start: Checkpoint | None, workdir: AnyPath
) -> Beginning:
    """Adds the frozen models. Weights from `start` keep their own copy of each that is the same."""
    config, loads, records, locations = setup.whole_config, [], [], {}
    for part in setup.task.frozen_parts:
        place = ("frozen", part)
        if not config.model[part]:
            continue
        if start and frozen_models.has_copy(start, config, part):
            loads.append(Load(start, start.only_weights or "raw", {place: place}))
            continue
        source = _read_once(frozen_models.trained(config, part, workdir))
        places: dict[Path, Path] = {("params",): place, ("stats",): (*place, "stats")}
        if "frozen" in setup.trainer.train_step.variable_shapes.frozen[part]:
            places["frozen",] = (*place, "frozen")  # The task wants its frozen models too.
        loads.append(Load(source, source.only_weights or "ema", places))
        locations[part] = source.location
        log.info(f"The {part} is copied from {source.location}")
        if source.data_fingerprint:  # Others' models say nothing of their data.
            records.append(held_out.in_role(record_of(setup, source), held_out.FROZEN_PART))
    return dataclasses.replace(
        found,
        loads=(*found.loads, *loads),
        trained_on=held_out.merged(found.trained_on, *records),
        sources={**found.sources, "parts": locations},
    )


def _not_inherited(setup: Setup, tuned: Load, parts: tuple[Load, ...]) -> list[Path]:
    """The config's frozen models count, and statistics of another's output don't describe them."""
    task = setup.task
    places: list[Path] = [("frozen", part) for part in task.frozen_parts]
    before = within(tuned.stored(), places)
    now = {path: x for load in parts for path, x in load.stored().items()}
    if before.keys() != now.keys() or not all(np.array_equal(before[p], now[p]) for p in now):
        log.warning("A frozen part isn't the one that these weights were trained with.")
        return [*places, ("stats",)]
    return [*places, *(("stats", name) for name in task.refitted_stats)]


def _require_held_out(setup: Setup, record: np.ndarray) -> None:
    data, dataset = setup.config.data, setup.dataset
    unseen = held_out.without(dataset, held_out.seen(dataset, record), quietly=True)
    if data.validation_size and "validation" not in unseen.splits:
        raise UserError(
            f"data.validation_size is {data.validation_size}, but the weights that this run "
            "starts from were trained on all of those examples. Set it to 0, or add examples "
            "that they haven't seen."
        )
    if data.eval_split != "auto":
        choose_split(setup.config, unseen, in_training=True)


def _read_once(source: Checkpoint) -> Checkpoint:
    return dataclasses.replace(source, read=functools.cache(source.read))
