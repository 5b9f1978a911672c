"""What an adapter takes from its base: some keys, and like a student all of its weights."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from vdm.config import keys, plugins
from vdm.config.keys import Values
from vdm.config.schema import COMMON_KEYS
from vdm.data import held_out
from vdm.data.source import Source
from vdm.errors import UserError
from vdm.io.logs import log
from vdm.plan.setup import Setup
from vdm.prepare import build_source
from vdm.runs import adapter_files
from vdm.runs.checkpoints import arrays_of
from vdm.runs.identity import Identity
from vdm.runs.models import MODEL_KEYS, Checkpoint
from vdm.runs.weights import IN_PLACE, Load
from vdm.tasks.common import adapters, lora, styledrop

# Keys of `model` that leave what the base's weights mean as it is.
_FREE = (
    *(name.removeprefix("model.") for name in adapters.SHAPE_KEYS),
    *("dropout", "sm_pdrop", "condition_drop", "label_smoothing", "objective"),
    *("objective_args", "error", "error_args", "huber_delta", "cache_latents", "autoencoder"),
    *("text_encoder", "image_encoder"),  # These are known by their output.
)
_NO_PICTURES = ("arrays", "series", "shapes", "text", "text8")
_OF_A_STUDENT = ("task", "teacher", "teacher_sample")
_OTHER_MODEL = {
    adapters.BASE: "An adapter needs its base's model, but {}. Give the base as --checkpoint, "
    "without a --config, and its keys are used.",
    "teacher": "A student has its teacher's model, but {}. Leave that key out.",
}


def inherited(values: Values, base: Checkpoint, explicit: Collection[str]) -> dict[str, Any]:
    """Returns the changes to a base's own config that serves for its adapter.

    It keeps the shape of the base's pictures, and leaves out what was meant for the base's data.
    """
    is_adapter = any(map(values.get, adapters.RANKS))
    if base.config is None or adapters.is_in(base.config) or not is_adapter:
        return {}
    changes = {
        "data.validation_size": 0,
        "data.eval_path": "",
        "training.eval_shuffled": False,
        "training.freeze": (),
        "training.init_weights": "auto",
    }
    if not values["model.lora_rank"]:  # A style comes from a picture or a few.
        changes["data.validation_share"] = 0.0
    if values["data.dataset"] == "files":
        changes |= {"data.test_share": 0.0, **_shape_keys(base)}
    stored = keys.flatten(base.config, COMMON_KEYS, skip_unknown=True)
    return {
        name: value
        for name, value in changes.items()
        if name not in explicit and json.dumps(values[name]) == json.dumps(stored.get(name))
    }


def on_base(
    setup: Setup, source: Checkpoint, weights: str, identity: Identity
) -> tuple[tuple[Load, ...], np.ndarray]:
    """Returns the loads of the base and of any saved adapter, and that adapter's record."""
    config, base = setup.config, as_frozen(source, weights, identity, adapters.BASE)
    if (shape := _shape_keys(source)) and shape != _of_source(setup.task.source):
        flags = " ".join(f"--config.{key}={value}" for key, value in shape.items())
        raise UserError(f"The base was trained on pictures of another shape. Set {flags}.")
    own = (source.config or {}).get("model", {}).get("autoencoder")
    if own != config.model.get("autoencoder"):
        log.warning(f"model.autoencoder is ignored: an adapter uses its base's copy of {own}.")
    if adapters.is_in(source.config):
        log.info(f"The adapter of {source.location} trains on")
        base = Load(source, weights)
    log.info(f"Only an adapter trains, on {source.location}")
    if not config.training.init_adapter:
        return (base,), held_out.EMPTY
    saved, record = _saved(setup, base)
    return (base, saved), record


def as_frozen(source: Checkpoint, weights: str, identity: Identity, role: str) -> Load:
    """Returns the load of a whole model, whose parameters become `frozen[role]`."""
    for change in identity.differences(source.config or {}, source.code, identity.data_fingerprint):
        name = change.key.removeprefix("model.")
        is_free = name in _FREE or (role == "teacher" and name in _OF_A_STUDENT)
        if change.key.startswith(MODEL_KEYS) and not is_free:
            raise UserError(_OTHER_MODEL[role].format(change))
    return Load(source, weights, {**IN_PLACE, ("params",): ("frozen", role)})


def require_no_second_adapter(config: ConfigDict, continued: Checkpoint) -> None:
    stored = (continued.config or {}).get("training", {}).get("init_adapter", "")
    if config.training.init_adapter != stored:
        raise UserError("That run has an adapter. With training.init_adapter, name its base.")


def _saved(setup: Setup, base: Load) -> tuple[Load, np.ndarray]:
    name, model = setup.config.training.init_adapter, setup.config.model
    under = unflatten_dict(base.stored())["frozen"]
    saved, record = adapter_files.read(name, under[adapters.BASE], "training.init_adapter")
    if lora.is_one(saved):
        key, (pair, *_) = "lora_rank", lora.factors_of(saved).values()
    else:
        key, pair = "adapter_rank", saved
    if (rank := pair["down"].shape[-1]) != model.get(key):
        raise UserError(f"{name} has rank {rank}. Set model.{key} to that.")
    if (is_shared := styledrop.is_shared(saved)) != model.get("adapter_shared", False):
        raise UserError(f"To train {name} on, set model.adapter_shared={is_shared}.")
    own = setup.trainer.train_step.variable_shapes.params[adapters.OWN]
    if model.lora_rank and (odd := lora.factors_of(saved).keys() ^ lora.factors_of(own)):
        raise UserError(
            f"To train {name} on, set model.lora_layers as it had them. They differ in "
            f"{'/'.join(min(odd))}."
        )
    arrays = arrays_of({"step": 0, "params": {adapters.OWN: saved}})
    source = Checkpoint(name, name, name, lambda: arrays)
    load = Load(source, "raw", {("params",): ("params",)})
    return load, held_out.EMPTY if record is None else record


def _shape_keys(base: Checkpoint) -> dict[str, int]:
    """Is empty if that would run the user's code, and for other data than pictures."""
    dataset = base.config["data"]["dataset"] if base.config else ""
    if base.config is None or dataset in _NO_PICTURES or plugins.is_user_code(dataset):
        return {}
    stored = keys.flatten({"data": base.config["data"]}, COMMON_KEYS, skip_unknown=True)
    return _of_source(build_source(keys.frozen(COMMON_KEYS, stored).data))


def _of_source(source: Source) -> dict[str, int]:
    names = ("data.image_size", "data.image_width", "data.channels", "data.levels")
    return dict(zip(names, (*source.image_shape, source.levels), strict=True))
