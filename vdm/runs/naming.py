"""Names a run's directory: `<config name>/<YYYYmmdd-HHMMSS>-<key=value>-…`."""

import hashlib
import re
import time
from pathlib import Path

from vdm.config.overrides import Overrides
from vdm.config.schema import COMMON_KEYS
from vdm.errors import redacted

# File systems allow 255 bytes, but nobody reads that far in TensorBoard's list of runs.
_LONGEST_NAME = 120
_LONGEST_VALUE = 32
_FIRST_GROUPS = ("model.", "optimizer.")
_HASH_LENGTH, STAMP_LENGTH = 8, 15


def run_name(config_name: str, overrides: Overrides, exp_name: str) -> Path:
    """Returns a relative path of two safe parts.

    A hash stands for whatever had to be cut or replaced.
    """
    folder = _safe(config_name)[:_LONGEST_NAME].strip(".") or "config"
    return Path(folder, time.strftime("%Y%m%d-%H%M%S") + label(overrides, exp_name))


def label(overrides: Overrides, exp_name: str) -> str:
    """Returns the part of a run's name that follows its time."""
    overrides, exp_name = redacted(({k: x for k, x in overrides.items() if k != "note"}, exp_name))
    leaves = [key.rpartition(".")[2] for key in overrides]
    parts = [] if exp_name == COMMON_KEYS["exp_name"].default else [("", exp_name)]
    for key in sorted(overrides.keys() - {"exp_name"}, key=_rank):
        leaf = key.rpartition(".")[2]
        value = overrides[key]
        parts.append(
            (f"{leaf if leaves.count(leaf) == 1 else key}=", "True" if value is None else value)
        )

    name = ""
    for prefix, value in parts:
        # The end of a long path says more than its start.
        shown = value[-_LONGEST_VALUE:] if prefix else value[: 2 * _LONGEST_VALUE]
        longer = f"{name}-{_safe(prefix + shown)}"
        if len(longer) > _LONGEST_NAME - STAMP_LENGTH - _HASH_LENGTH - 1:
            break
        name = longer
    if name != "-".join(["", *map("".join, parts)]) or name.endswith("."):
        name += "-" + hashlib.sha256(ascii(parts).encode()).hexdigest()[:_HASH_LENGTH]
    return name


def _rank(key: str) -> tuple[int, str]:
    groups = [key.startswith(group) for group in _FIRST_GROUPS]
    return (groups.index(True) if any(groups) else len(groups)), key


def _safe(text: str) -> str:
    """Replaces the characters that a shell, a file system or TensorBoard would need quoted."""
    return re.sub(r"[^A-Za-z0-9_.=+-]+|\.{2,}", "_", text)
