"""A run's account of itself: `run.json` from its first attempt, and `config.json` from its last."""

import dataclasses
import datetime
import platform
import shutil
import subprocess
import sys
import uuid
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import vdm
from vdm import storage
from vdm.errors import UserError
from vdm.runs import checkpoints
from vdm.runs.identity import Difference, Identity, Origin
from vdm.storage import Place
from vdm.training import devices

FORMAT_VERSION = 1
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


@dataclasses.dataclass(frozen=True)
class Record:
    run_dir: Place
    config: Mapping[str, Any]
    id: str
    started: datetime.datetime
    code: Mapping[str, str]
    data_fingerprint: str
    origin: Origin | None
    started_from: str | None
    is_fresh: bool

    def differences(self, identity: Identity, with_origin: bool = True) -> list[Difference]:
        found = identity.differences(self.config, self.code, self.data_fingerprint)
        return found + (identity.origin_differences(self.origin) if with_origin else [])

    def newest_step(self) -> int:
        return max(checkpoints.saved_steps(self.run_dir / "checkpoints"), default=0)


def read(run_dir: Place) -> Record | None:
    """None where there is no run, or one that was killed before it had written both files."""
    try:
        facts, config = (storage.read_json(run_dir / name) for name in ("run.json", "config.json"))
        storage.require_readable(run_dir, facts["format_version"], FORMAT_VERSION)
        started = datetime.datetime.fromisoformat(facts["started"])
        origin = facts["origin"] and Origin(**facts["origin"])
        plain = ("id", "code", "data_fingerprint", "started_from", "is_fresh")
        fields = {name: facts[name] for name in plain}
        return Record(run_dir, config, started=started, origin=origin, **fields)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UserError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{run_dir} has a damaged run.json or config.json ({error!r}).") from error


def create(
    run_dir: Place,
    identity: Identity,
    started_from: str | None,
    is_fresh: bool,
    more: Mapping[str, Any],
) -> str:
    """Returns the new run's id."""
    versions = {"vdm": vdm.__version__, "python": platform.python_version()}
    facts = {
        "format_version": FORMAT_VERSION,
        "id": (run_id := uuid.uuid4().hex),
        "started": datetime.datetime.now().astimezone().isoformat(),
        "command": sys.argv,
        "versions": versions | {name: metadata.version(name) for name in _LIBRARIES},
        "git_commit": _git_commit(),
        "devices": devices.describe(),
        "data_fingerprint": identity.data_fingerprint,
        "code": identity.code,
        "origin": identity.origin and identity.origin._asdict(),
        "started_from": started_from,
        "is_fresh": is_fresh,
        **more,
    }
    storage.write_json(run_dir / "run.json", facts)
    write_config(run_dir, identity.config)
    return run_id


def write_config(run_dir: Place, config: Mapping[str, Any]) -> None:
    storage.write_json(run_dir / "config.json", config)


def _git_commit() -> str | None:
    """The checkout's commit, with `-dirty` after uncommitted changes. A wheel has none."""
    checkout = Path(vdm.__file__).parents[1]
    if not ((checkout / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return (
        subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    )
