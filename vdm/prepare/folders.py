"""The one listing of a folder: its files, or those that a pattern matches."""

import glob
import hashlib
import os
import posixpath
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from vdm.data.cache import CACHE_MARK
from vdm.errors import UserError
from vdm.io import storage
from vdm.prepare import kinds
from vdm.prepare.entries import Ignored, printable

_OUTPUT_MARKS = (
    {CACHE_MARK},
    {"run.json", "config.json"},
    {"preview.json", "examples.npz"},
    {"preview.json", "preview.png"},
    {"samples.jsonl", "00000.png"},
    {"samples.jsonl", "00000.txt"},
)

_NO_FILE = "it is a link to a folder, or no plain file"

_Listing = Iterator[tuple[str, str] | Ignored]
_SYSTEM_NAMES = (
    *(".ds_store", "__macosx", "icon\r", "@eadir"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin"),
)
_USUAL_FOLDERS = (
    *(("input", "target"), ("inputs", "targets"), ("input", "output"), ("input", "gt")),
    *(("lr", "hr"), ("lq", "gt"), ("noisy", "clean"), ("blur", "sharp"), ("source", "target")),
)
# Benchmarks put these into the names of a pair's two files, as in 0001x4.png or img_1_SRF_4_LR.png.
_SIDES = "lr|lrbi|hr|lq|hq|gt|noisy|clean|blur|sharp|input|target|rain|norain|real|mean"
_MARKS = re.compile(rf"(?<![a-z])(?:{_SIDES})(?![a-z])|x[2-8][mdw]?$", re.IGNORECASE)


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
        yield from _walk(str(path), "", (), is_data=True)
    elif path.exists():
        yield printable(path.name), str(path)
    elif matches := _matching(str(path)) or _in_braces(str(path), key):
        root = os.path.commonpath([os.path.dirname(match) for match in matches])
        for match in matches:
            name = printable(os.path.relpath(match, root))
            yield from hidden(name) if is_hidden(name) else [(name, match)]
    else:
        raise UserError(f"{key} is {path}, which doesn't exist and matches no file.")


def _matching(pattern: str) -> list[str]:
    return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))


def _in_braces(pattern: str, key: str) -> list[str]:
    """Each name that `{00..09}` or `{a,b}` stands for must exist, or a lost shard would pass."""
    import bracex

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


def _walk(folder: str, prefix: str, above: tuple[str, ...], is_data: bool) -> _Listing:
    """Data may link to other folders, and passes over our own results and the system's files."""
    real = os.path.realpath(folder)
    if above and not is_data and os.path.islink(folder):
        yield Ignored(prefix[:-1], _NO_FILE)
        return
    if real in above:
        yield Ignored(prefix[:-1], "it is a link to a folder that it lies in")
        return
    try:
        with os.scandir(folder) as found:
            # A folder's name ends in a slash, which saves a look at each file later.
            names = sorted(f"{x.name}/" if _is_folder(x) else x.name for x in found)
    except OSError as error:
        raise UserError(f"Can't list {folder}: {error.strerror}.") from error
    if above and is_data and any(all(x in names for x in marks) for marks in _OUTPUT_MARKS):
        yield Ignored(prefix[:-1], "vdm wrote this folder. To read it, name it in data.path")
        return
    for name in names:
        shown = prefix + (printable(name) if is_data else name)
        if is_hidden(name) and is_data:
            yield from hidden(shown)
        elif is_hidden(name.removesuffix("/")) and not is_data:
            yield Ignored(shown.removesuffix("/"), "it is hidden, or the system's")
        elif name.endswith("/"):
            yield from _walk(f"{folder}/{name[:-1]}", shown, (*above, real), is_data)
        else:
            yield shown, f"{folder}/{name}"


def outside_outputs(names: Collection[str]) -> list[str]:
    """Returns the relative paths that aren't in a folder that vdm wrote, as `listing` does."""
    known, marks = set(names), set().union(*_OUTPUT_MARKS)
    marked = {posixpath.dirname(name) for name in names if posixpath.basename(name) in marks}
    outputs = tuple(
        f"{folder}/"
        for folder in marked
        if any(all(f"{folder}/{name}" in known for name in each) for each in _OUTPUT_MARKS)
    )
    return [name for name in names if not name.startswith(outputs)]


def images_in(path: Path, key: str) -> Iterator[File | Ignored]:
    """Yields the images that are given beside the data, and all else that lies among them."""
    if not path.exists():
        raise UserError(f"{key} is {path}, which doesn't exist.")
    found = _walk(str(path), "", (), is_data=False) if path.is_dir() else [(path.name, str(path))]
    for item in sorted(found, key=lambda item: item[0].split("/")):
        name, location = item
        if isinstance(item, Ignored):
            yield item
        elif not os.path.isfile(location):
            yield Ignored(name, _NO_FILE)
        elif not is_image(Path(location)):
            yield Ignored(name, "it is no image that can be read")
        else:
            yield File(name, Path(location))


def is_image(file: Path) -> bool:
    """Whether it is an image. One that can't be opened counts, so that reading it says why."""

    try:
        return kinds.of_file(file) == "image"
    except zipfile.BadZipFile:
        return False
    except OSError:
        return True


def is_hidden(name: str) -> bool:
    """Says whether a path is, or is inside, something that a file manager doesn't show."""
    return _is_systems(name) or any(map(_has_a_dot, name.split("/")))


def hidden(name: str) -> Iterator[Ignored]:
    """Reports a hidden path, unless an operating system made it and so nobody meant it as data."""
    parts = name.rstrip("/").split("/")
    if not _is_systems(name):
        first = list(map(_has_a_dot, parts)).index(True)
        yield Ignored("/".join(parts[: first + 1]), "it is hidden, as its name begins with a dot")


def _has_a_dot(part: str) -> bool:
    return part.startswith(".") and part not in (".", "..")


def _is_systems(name: str) -> bool:
    return name.endswith(":Zone.Identifier") or any(
        part.startswith("._") or part.lower() in _SYSTEM_NAMES for part in name.split("/")
    )


def without_marks(name: str) -> str:
    file, _, split = name.rpartition(" ")
    return re.sub(r"[\W_]+", " ", _MARKS.sub("", file)).strip() + f" {split}"


def require_no_pairs(path: Path, way_out: str = "") -> None:
    """Refuses a folder that looks like one of inputs and targets.

    Read as one data set, inputs and targets would be mixed, and pairs torn across the splits.
    """
    for folder in (path, *(path / name for name in ("train", "training"))):
        by_name = {name.lower(): folder / name for name in storage.names_in(folder)}
        for names in _USUAL_FOLDERS:
            if not by_name.keys() >= {*names}:
                continue
            inputs, targets = (by_name[name] for name in names)
            if _stems(inputs) & _stems(targets):
                raise UserError(
                    f"{inputs} and {targets} have files of the same names, and so look like pairs. "
                    f"Use --config=pairs --config.data.path={targets} "
                    f"--config.data.input_path={inputs}.{way_out}"
                )


def _stems(folder: Path) -> set[str]:
    return {without_marks(name.partition(".")[0] + " ") for name in storage.names_in(folder)}
