"""Exports: one set of weights in `model.safetensors`, and `config.json`. See docs/formats.md."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from vdm import storage
from vdm.errors import UserError
from vdm.restoring.checkpoint import Checkpoint
from vdm.runs import checkpoints
from vdm.runs.checkpoints import Arrays
from vdm.storage import Place
from vdm.tasks.task import Variables

FORMAT_VERSION = 1
FILES = _WEIGHTS, _CONFIG = ("model.safetensors", "config.json")


def write(
    folder: Place, variables: Variables, step: int, config: Mapping[str, Any], source: Checkpoint
) -> None:
    arrays = checkpoints.arrays_of(variables)
    if slashed := [part for path in arrays for part in path if "/" in part]:
        raise UserError(f"The model has a part named {slashed[0]}. An export allows no / in names.")
    # safetensors scrambles an array that isn't contiguous.
    tensors = {"/".join(path): np.array(x, order="C") for path, x in arrays.items()}
    facts = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "weights": config["weights"],
        "data_fingerprint": source.data_fingerprint,
        "code": source.code,
        "sha256": _digest(tensors),
    }
    storage.write_json(folder / _CONFIG, config)
    storage.write(folder / _WEIGHTS, safetensors.numpy.save(tensors, {"vdm": json.dumps(facts)}))


def find(path: Place) -> Checkpoint | None:
    """The export that `path` is the folder of, or the weights of."""
    folder = path.parent if path.name == _WEIGHTS else path
    if not (folder / _WEIGHTS).is_file():
        return None
    data = (folder / _WEIGHTS).read_bytes()
    try:
        tensors = safetensors.numpy.load(data)
        facts = metadata(data, "vdm")
        config = storage.read_json(folder / _CONFIG)
    except FileNotFoundError as error:
        raise UserError(f"The export {folder} has no {_CONFIG}.") from error
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise UserError(f"{folder} is cut off, or isn't an export of vdm ({error!r}).") from error
    storage.require_readable(folder, facts["format_version"], FORMAT_VERSION)
    if _digest(tensors) != facts["sha256"]:
        raise UserError(f"The export {folder} is damaged: its weights have changed.")

    def read() -> Arrays:
        return {("step",): facts["step"], **{tuple(n.split("/")): x for n, x in tensors.items()}}

    return Checkpoint(
        location=str(folder),
        name=str(folder),
        id=facts["sha256"],
        read=read,
        config=config,
        data_fingerprint=facts["data_fingerprint"],
        code=facts["code"],
        only_weights=facts["weights"],
    )


def metadata(data: bytes, entry: str) -> Any:
    """The library reads it from files alone. The format begins with the header's length."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return json.loads(header["__metadata__"][entry])


def _digest(tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, x in sorted(tensors.items()):
        digest.update(name.encode() + x.tobytes())
    return digest.hexdigest()
