"""Small operations on local files."""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vdm.errors import UserError


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vdm"


def writable_dir(path: str | os.PathLike[str], flag: str) -> Path:
    """`path` made absolute, once a probe shows that it can be written. Creates nothing."""
    if "://" in str(path):
        raise UserError(f"{flag} is {path}, but results can only be written to a local folder.")
    folder = Path(path).expanduser().absolute()
    try:
        existing = next(p for p in (folder, *folder.parents) if p.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UserError(
            f"Can't write to {folder}: {error.strerror}. Choose another folder with {flag}."
        ) from error
    return folder


def new_dir(path: Path) -> Path:
    """Creates `path`, or `path-2`, `path-3`… if it is taken."""
    candidate, number = path, 1
    while True:
        try:
            candidate.mkdir(parents=True)
        except FileExistsError:
            number += 1
            candidate = path.with_name(f"{path.name}-{number}")
        else:
            return candidate


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def json_line(row: Mapping[str, Any]) -> str:
    """One line of strict JSON, in which a number that isn't finite is null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite, allow_nan=False)
