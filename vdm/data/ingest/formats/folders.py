"""A folder's files, or those that a pattern matches."""

import glob
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import bracex

from vdm.data.ingest import kinds
from vdm.data.ingest.entries import Ignored, printable
from vdm.errors import UserError

# They mark our own results, whose pictures must not become data if they lie inside data.path.
CACHE_MARK = ".vdm-cache"
_OUTPUT_MARKS = (
    {CACHE_MARK},
    {"run.json", "config.json"},
    {"preview.json", "preview.png"},
    {"samples.jsonl", "00000.png"},
)


_Listing = Iterator[tuple[str, str] | Ignored]


class File(NamedTuple):
    name: str  # below data.path
    path: Path


def listing(path: Path, key: str = "data.path") -> Iterator[tuple[str, str]]:
    """Yields the name and the path of each file, in order, holding one folder's names at a time."""
    return (found for found in _everything(path, key) if not isinstance(found, Ignored))


def passed_over(path: Path) -> Iterator[Ignored]:
    """Yields what `listing` leaves out."""
    return (found for found in _everything(path, "data.path") if isinstance(found, Ignored))


def _everything(path: Path, key: str) -> _Listing:
    if path.is_dir():
        yield from _walk(str(path), "", ())
    elif path.exists():
        yield printable(path.name), str(path)
    elif matches := _matching(str(path)) or _in_braces(str(path), key):
        root = os.path.commonpath([os.path.dirname(match) for match in matches])
        for match in matches:
            name = printable(os.path.relpath(match, root))
            yield from kinds.hidden(name) if kinds.is_hidden(name) else [(name, match)]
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
    """Returns a hash that changes when a file is added, removed, renamed or written to."""
    digest = hashlib.sha256()
    for name, file in listing(path, key):
        try:
            status = os.stat(file)
            digest.update(
                f"{name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n".encode()
            )
        except OSError as error:  # Reading reports it, as for a broken link.
            digest.update(f"{name} {error.errno}\n".encode())
    return digest.hexdigest()


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # The entry's own method raises for a link to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> _Listing:
    real = os.path.realpath(folder)
    if real in above:
        yield Ignored(prefix[:-1], "it is a link to a folder that it lies in")
        return
    try:
        with os.scandir(folder) as found:
            # A folder's name ends in a slash, which saves a look at each file later.
            names = sorted(entry.name + "/" * _is_folder(entry) for entry in found)
    except OSError as error:
        raise UserError(f"Can't list {folder}: {error.strerror}.") from error
    if above and any(marks.issubset(filter(marks.__contains__, names)) for marks in _OUTPUT_MARKS):
        yield Ignored(prefix[:-1], "vdm wrote this folder. To read it, name it in data.path")
        return
    for name in names:
        if kinds.is_hidden(name):
            yield from kinds.hidden(prefix + printable(name))
        elif name.endswith("/"):
            yield from _walk(f"{folder}/{name[:-1]}", prefix + printable(name), (*above, real))
        else:
            yield prefix + printable(name), f"{folder}/{name}"
