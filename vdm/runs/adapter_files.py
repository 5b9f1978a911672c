"""An adapter alone, in a safetensors file that names its base. See docs/formats.md."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from vdm.config.schema import COMMON_KEYS
from vdm.data import held_out
from vdm.errors import MachineError, UserError
from vdm.io import storage
from vdm.io.storage import AnyPath
from vdm.runs import exports, record
from vdm.runs.checkpoints import Arrays, arrays_of
from vdm.runs.locating import find_checkpoint
from vdm.runs.models import Checkpoint
from vdm.runtime import hosts
from vdm.tasks.common import adapters, lora
from vdm.tasks.task import Tree, Variables, digest

FORMAT_VERSION = 3
FILE = "adapter.safetensors"
_OF_A_LORA = (
    *("model.lora_rank", "model.lora_layers"),
    *("training.init_adapter", "optimizer.learning_rate"),
)


def content(checkpoint: Checkpoint) -> bytes:
    tensors, facts = _of_checkpoint(checkpoint)
    return safetensors.numpy.save(
        tensors, {"vdm_adapter": json.dumps(storage.with_checksum(facts))}
    )


def write(folder: AnyPath, checkpoint: Checkpoint) -> str:
    """Returns the file's path."""
    data = content(checkpoint)
    try:
        if not storage.holds(folder / FILE, data):
            storage.write(folder / FILE, data)
    except OSError as error:
        raise MachineError(f"Couldn't write {folder / FILE}: {storage.reason(error)}.") from error
    return str(folder / FILE)


def read(name: str, base: Tree, key: str) -> tuple[Tree, np.ndarray | None]:
    """Returns the adapter and its own training record, from a file, a run or an export.

    `base` must be what it was trained on.
    """
    path = storage.as_path(name)
    if path.is_file() and path.name not in exports.FILES:
        tensors, facts = _of_file(path)
    else:
        try:
            tensors, facts = _of_checkpoint(find_checkpoint(name))
        except UserError as error:
            raise UserError(f"{key} names no adapter. {error}") from error
    if facts["base_sha256"] != digest(base):
        raise UserError(
            f"{key} is {name}, which was trained on other weights than these: on those of "
            f"{facts['base']}. Use it with that checkpoint, and its EMA unless "
            "training.init_weights named others."
        )
    return unflatten_dict(tensors, sep="/"), exports.unpacked(facts)


def for_sampling(config: ConfigDict, variables: Variables) -> Tree:
    """Returns what `frozen` needs besides, to sample with the adapters of `sample.adapter`."""
    base, names = adapters.base_of(variables), config.sample.adapter
    loaded = hosts.from_process_0(
        lambda: {name: read(name, base, "sample.adapter")[0] for name in names}
    )
    return {adapters.LOADED: [loaded[name] for name in names]}


def merged(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a LoRA's checkpoint as that of a plain model, and any other as it is."""
    if not adapters.is_lora(checkpoint.config):
        return checkpoint

    @functools.cache
    def read() -> Arrays:
        variables, step = _variables(checkpoint)
        params = lora.merged(variables.frozen.pop(adapters.BASE), [variables.params[adapters.OWN]])
        arrays = arrays_of(jax.device_get(variables.replace(params=params)))
        averages = {("emas", "ema", *p[1:]): x for p, x in arrays.items() if p[0] == "params"}
        return {("step",): step, **arrays, **averages}

    config, trained = (
        x and without_lora(x) for x in (checkpoint.config, checkpoint.trained_config)
    )
    return dataclasses.replace(checkpoint, read=read, config=config, trained_config=trained)


def without_lora(config: Mapping[str, Any]) -> dict[str, Any]:
    """The factors' learning rate goes too, since it would ruin the whole weights."""
    plain = dict(config)
    for group, name in (key.split(".") for key in _OF_A_LORA):
        plain[group] = {**plain[group], name: COMMON_KEYS[f"{group}.{name}"].default}
    return plain


def _variables(checkpoint: Checkpoint) -> tuple[Variables, int]:
    """An adapter's averages are copies of its raw weights."""
    arrays, step = checkpoint.model(checkpoint.only_weights or "raw")
    return Variables(**{"params": {}} | unflatten_dict(arrays)), step


def _of_checkpoint(checkpoint: Checkpoint) -> tuple[Tree, dict[str, Any]]:
    if not adapters.is_in(checkpoint.config):
        beside = storage.as_path(checkpoint.location) / FILE  # An export has merged its LoRA.
        if checkpoint.only_weights and beside.is_file():
            return _of_file(beside)
        raise UserError(f"{checkpoint.location} has no adapter.")
    variables, step = _variables(checkpoint)
    tensors, base = (
        flatten_dict(variables.params[adapters.OWN], sep="/"),
        adapters.base_of(variables),
    )
    run = checkpoint.run_dir and record.read(checkpoint.run_dir)
    named = {name: np.array(x, order="C") for name, x in tensors.items()}
    trained_on = checkpoint.read_record()
    return named, {
        "format_version": FORMAT_VERSION,
        "step": step,
        "base": (run and run.started_from) or checkpoint.location,
        "base_sha256": digest(base),
        "sha256": digest(named),
        "trained_on": None if trained_on is None else exports.packed(held_out.own_rows(trained_on)),
    }


def _of_file(path: AnyPath) -> tuple[Tree, dict[str, Any]]:
    try:
        data = path.read_bytes()
        tensors = safetensors.numpy.load(data)
        facts = storage.checked(path, exports.metadata(data, "vdm_adapter"), FORMAT_VERSION)
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Can't read the adapter {path}: {storage.reason(error)}.") from error
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged or cut off, or isn't an adapter of vdm ({error!r})."
        ) from error
    if digest(tensors) != facts["sha256"]:
        raise UserError(f"The adapter {path} is damaged: its weights have changed.")
    return tensors, facts
