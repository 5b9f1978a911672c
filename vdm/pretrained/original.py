"""google-research/vdm's checkpoints: `checkpoints-0/ckpt-N.flax`, in Flax's msgpack."""

import re
from typing import Any

import numpy as np
from flax import serialization, traverse_util

from vdm.errors import UserError
from vdm.io import storage
from vdm.io.storage import AnyPath

_FILE_NAME = re.compile(r"ckpt-(\d+)\.flax")


def find(path: AnyPath) -> AnyPath | None:
    """Returns the file that `path` is, or the newest in it or in its `checkpoints-0`."""
    if not path.is_dir():
        file = path.parent / f"{path.name.removesuffix('.flax')}.flax"
        return file if file.is_file() else None
    folder = path / "checkpoints-0" if (path / "checkpoints-0").is_dir() else path
    numbered = {int(m[1]): m[0] for m in map(_FILE_NAME.fullmatch, storage.names_in(folder)) if m}
    return folder / numbered[max(numbered)] if numbered else None


def read_arrays(data: bytes, file: AnyPath) -> dict[tuple[str, ...], Any]:
    """Returns the arrays in the file's `data`, by their paths in our state."""
    try:
        stored = serialization.msgpack_restore(data)
        tree = {
            "step": stored["step"],
            "params": stored["params"],
            "emas": {"ema": stored["ema_params"]},
            "opt_state": _without_clipping(stored["opt_state"]),
        }
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{file} is cut off, or isn't a checkpoint of google-research/vdm ({error!r:.100})."
        ) from error
    return {path: np.asarray(x) for path, x in traverse_util.flatten_dict(tree).items()}


def _without_clipping(opt_state: dict[str, Any]) -> dict[str, Any]:
    """With `gradient_clip_norm`, AdamW is the second link of a chain whose first has no state."""
    return opt_state if opt_state["0"] else opt_state["1"]
