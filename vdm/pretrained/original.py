"""google-research/vdm's checkpoints: `checkpoints-0/ckpt-N.flax`, in Flax's msgpack."""

import re
from typing import Any

import numpy as np
from etils import epath
from flax import serialization, traverse_util

from vdm.errors import UserError

_FILE_NAME = re.compile(r"ckpt-(\d+)\.flax")


def find(path: epath.Path) -> epath.Path | None:
    """The file that `path` is, or the newest in it or in its `checkpoints-0`."""
    if not path.is_dir():
        return next((p for p in (path, epath.Path(f"{path}.flax")) if _is_checkpoint(p)), None)
    folder = path / "checkpoints-0" if (path / "checkpoints-0").is_dir() else path
    numbered = {int(m[1]): p for p in folder.iterdir() if (m := _FILE_NAME.fullmatch(p.name))}
    return numbered[max(numbered)] if numbered else None


def read_arrays(file: epath.Path) -> dict[tuple[str, ...], Any]:
    """The file's arrays, by their paths in our state."""
    try:
        stored = serialization.msgpack_restore(file.read_bytes())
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


def _is_checkpoint(path: epath.Path) -> bool:
    return path.suffix == ".flax" and path.exists()


def _without_clipping(opt_state: dict[str, Any]) -> dict[str, Any]:
    """With `gradient_clip_norm`, AdamW is the second link of a chain whose first has no state."""
    return opt_state if opt_state["0"] else opt_state["1"]
