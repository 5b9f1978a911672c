"""A run's account of itself: `config.json` and `run.json`."""

import datetime
import hashlib
import json
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

import vdm
from vdm import files, plugins
from vdm.config.keys import Key
from vdm.config.loading import differences
from vdm.errors import UserError
from vdm.training import devices

FORMAT_VERSION = 1
_OVERWRITTEN = ("config.json", "metrics.jsonl", "checkpoints")
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


def write(run_dir: Path, config: ConfigDict, **facts: Any) -> None:
    """`config.json` follows the newest attempt, and `run.json` keeps to the first."""
    files.write_json(run_dir / "config.json", config.to_dict())
    if (run_dir / "run.json").exists():
        return
    versions = {"vdm": vdm.__version__, "python": platform.python_version()}
    record = {
        "format_version": FORMAT_VERSION,
        "started": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": sys.argv,
        "versions": versions | {name: metadata.version(name) for name in _LIBRARIES},
        "git_commit": _git_commit(),
        "devices": devices.describe(),
        **facts,
    }
    files.write_json(run_dir / "run.json", record)


def require_same_run(
    run_dir: Path, config: ConfigDict, schema: Mapping[str, Key], data_fingerprint: str
) -> None:
    """Refuses to carry on in a directory whose run had other settings or other data."""
    if not (run_dir / "run.json").exists():
        if taken := [name for name in _OVERWRITTEN if (run_dir / name).exists()]:
            raise UserError(f"{run_dir} isn't a run, but has a {taken[0]}. Use a new directory.")
        return
    changes = differences(_read(run_dir / "config.json"), config.to_dict(), schema)
    if not config.optimizer.lr_decay:
        changes.pop("training.num_steps_train", None)
    if _read(run_dir / "run.json")["data_fingerprint"] != data_fingerprint:
        changes["data"] = "the data's fingerprint differs"
    if changes:
        raise UserError(
            f"{run_dir} holds another run: {'; '.join(changes.values())}. Train in a new directory."
        )


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _git_commit() -> str | None:
    """The checkout's commit, with `-dirty` after uncommitted changes. A wheel has none."""
    checkout = Path(vdm.__file__).parents[1]
    if not ((checkout / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return (
        subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    )


def code_hashes(config: ConfigDict, schema: Mapping[str, Key]) -> dict[str, str]:
    """The SHA-256 of each of the user's files that the config names, by key."""
    return {
        name: hashlib.sha256(plugins.split(value)[0].read_bytes()).hexdigest()
        for name, value in traverse_util.flatten_dict(config.to_dict(), sep=".").items()
        if name in schema and schema[name].is_part and plugins.is_user_code(value)
    }
