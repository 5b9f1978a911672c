"""Small operations on local files."""

import contextlib
import hashlib
import json
import math
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vdm.errors import redacted


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vdm"


@contextlib.contextmanager
def atomic(path: Path, is_locked: bool = False) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` only if the block succeeds.

    Under a lock it is always the same one, so that what a killed attempt left is written over.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # With the name's end alone, since a whole one may be as long as is allowed.
    temporary = path.with_name(
        f".{'partial' if is_locked else uuid.uuid4().hex[:12]}.{path.name[-32:]}"
    )
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def stays_inside(name: str) -> bool:
    """Says whether a name from elsewhere leads to a place below the folder that it is joined to."""
    return ".." not in Path(name).parts and not Path(name).is_absolute()


def flush_to_disk(path: Path) -> None:
    """Makes the file outlast a power cut. On a mounted bucket, this is what uploads it."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def measure(path: Path) -> dict[str, int]:
    """Returns a file's size and CRC-32, which tell damage at the speed of a disk."""
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}


def measure_bytes(data: bytes) -> dict[str, int]:
    return {"bytes": len(data), "crc32": zlib.crc32(data)}


def record_checksum(path: Path) -> None:
    """Writes a cached file's checksum beside it."""
    path.with_suffix(".crc").write_text(json.dumps(measure(path)))


def is_intact(path: Path) -> bool:
    """Says whether a cached file is there, and is as `record_checksum` found it."""
    try:
        return path.with_suffix(".crc").read_bytes() == json.dumps(measure(path)).encode()
    except FileNotFoundError:
        return False


def with_checksum(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `content` as it may be stored, with a `checksum` of all its other entries."""
    stored = redacted({name: x for name, x in content.items() if name != "checksum"})
    return stored | {"checksum": _json_digest(stored)}


def verified(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `content` without its checksum, or raises `ValueError`. Format 1 has none."""
    rest = {name: x for name, x in dict(content).items() if name != "checksum"}
    is_unchecked = "checksum" not in content and content.get("format_version", 1) == 1
    if not is_unchecked and content.get("checksum") != _json_digest(rest):
        raise ValueError("its checksum doesn't match")
    return rest


def _json_digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(_finite(content), sort_keys=True).encode()).hexdigest()[:32]


def json_line(row: Mapping[str, Any]) -> str:
    """Returns one line of strict JSON, in which a number that isn't finite is null."""
    return json.dumps(_finite(redacted(row)), allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
