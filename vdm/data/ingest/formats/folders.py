"""A folder's files, or those that a pattern matches."""

import glob
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import bracex

from vdm.data.ingest import kinds
from vdm.data.ingest.entries import printable
from vdm.errors import UserError

# They mark our own results, whose pictures must not become data if they lie inside data.path.
CACHE_MARK = ".vdm-cache"
_OUTPUT_MARKS = (
    {CACHE_MARK},
    {"run.json", "config.json"},
    {"preview.json", "preview.png"},
    {"samples.jsonl", "00000.png"},
)


class File(NamedTuple):
    name: str  # below data.path
    path: Path


def listing(path: Path, key: str = "data.path") -> Iterator[tuple[str, str]]:
    """The name and the path of each file, in order, holding one folder's names at a time."""
    if path.is_dir():
        yield from _walk(str(path), "", ())
    elif path.exists():
        yield printable(path.name), str(path)
    elif matches := _matching(str(path)) or _in_braces(str(path), key):
        root = os.path.commonpath([os.path.dirname(match) for match in matches])
        named = ((printable(os.path.relpath(match, root)), match) for match in matches)
        yield from (pair for pair in named if not kinds.is_systems(pair[0]))
    else:
        raise UserError(f"{key} is {path}, which doesn't exist and matches no file.")


def _matching(pattern: str) -> list[str]:
    return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))


def _in_braces(pattern: str, key: str) -> list[str]:
    """Each name that `{00..09}` or `{a,b}` stands for must exist, or a lost shard would pass."""
    found: set[str] = set()
    for name in bracex.iexpand(pattern, keep_escapes=True, limit=0):
        matches = [name] if os.path.isfile(name) else _matching(name)
        if not matches and name != pattern:
            raise UserError(f"{key} is {pattern}, but there is no {name}.")
        found.update(matches)
    return sorted(found)


def files_in(path: Path) -> Iterator[File]:
    return (File(name, Path(file)) for name, file in listing(path))


def signature(path: Path, key: str) -> str:
    """It changes when a file is added, removed, renamed or written to."""
    digest = hashlib.sha256()
    for name, file in listing(path, key):
        try:
            status = os.stat(file)
            digest.update(
                f"{name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n".encode()
            )
        except OSError as error:  # such as a broken link, which reading reports
            digest.update(f"{name} {error.errno}\n".encode())
    return digest.hexdigest()


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # The entry's own method raises for a link to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    real = os.path.realpath(folder)
    if real in above:  # a link that leads in a circle
        return
    try:
        with os.scandir(folder) as found:
            # A folder's name ends in a slash, which saves a look at each file later.
            names = sorted(entry.name + "/" * _is_folder(entry) for entry in found)
    except OSError as error:
        raise UserError(f"Can't list {folder}: {error.strerror}.") from error
    if above and any(marks.issubset(filter(marks.__contains__, names)) for marks in _OUTPUT_MARKS):
        return
    for name in names:
        if kinds.is_systems(name):
            continue
        if name.endswith("/"):
            yield from _walk(f"{folder}/{name[:-1]}", prefix + printable(name), (*above, real))
        else:
            yield prefix + printable(name), f"{folder}/{name}"
