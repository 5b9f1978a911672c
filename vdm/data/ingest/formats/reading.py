"""Reads whatever a path holds, by its content."""

import collections
import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vdm.data.ingest import kinds
from vdm.data.ingest.entries import Entry, Found, Note, Reading, Skipped
from vdm.data.ingest.formats import (
    archives,
    arrays,
    cifar,
    folders,
    idx,
    imagenet,
    loose,
    npy,
    tables,
)
from vdm.data.ingest.formats.folders import File
from vdm.data.ingest.formats.urls import Downloader
from vdm.errors import UserError

_TEXT_ENDINGS = (".csv", ".tsv", ".txt", ".jsonl")
_MOST_NESTING, _A_FEW = 2, 10
_WHAT_IS_READ = (
    "It can be a folder of images, zip or tar archives, .npy, .npz, Parquet, idx or CIFAR files, "
    "or a table of file names or URLs."
)


@dataclasses.dataclass(frozen=True)
class Reader:
    reading: Reading
    downloader: Downloader
    scratch: Path

    def read(self, path: Path, depth: int = 0) -> Found:
        """A folder holds one kind of data, its commonest. Files of other kinds are reported."""
        if table := lone_table(path):
            yield from self._table(table)
            return
        kind = _commonest_kind(path)
        if kind in kinds.WAYS_OUT:
            raise UserError(f"Can't use {path}: {kinds.refusal(kind)}")
        if kind == "image":
            yield from self._images(path, with_tables=True)
            return
        chosen = []
        for file, found in _with_kinds(path):
            if found == kind:
                chosen.append(file)
            elif isinstance(found, OSError):
                yield Skipped(file.name, found.strerror or "it can't be read")
            elif found:
                yield loose.other_kind(file.name, found, kind)
            elif file.path.name.lower() in loose.TABLES:
                if kind != "NumPy":
                    raise UserError(
                        f"{file.name} describes image files, but lies among {kind} files. Unpack "
                        "those beside it, or move it away."
                    )
                records = tables.records(file.path.open("rb"), file.name, self.reading)
                yield from loose.rows_of(file.name, records, path)
            else:
                yield Note(file.path.suffix.lower() or file.path.name, "ignored")
        yield from self._containers(kind, chosen, path.is_file(), depth)

    def _containers(self, kind: str, files: list[File], is_alone: bool, depth: int) -> Found:
        if kind == "NumPy":
            found, name = imagenet.unflattened([a for file in files for a in npy.arrays_in(file)])
            if name:
                yield Note(name, "name")
            yield from arrays.read(found, self.reading)
        elif kind == "idx":
            yield from arrays.read(list(map(idx.array_in, files)), self.reading)
        elif kind == "CIFAR":
            yield from itertools.chain.from_iterable(map(cifar.read, files))
        elif kind == "Parquet":
            yield from itertools.chain.from_iterable(map(self._parquet, files))
        elif (inside := _commonest_inside(files[0].path)) == "image":
            for file in files:
                if name := imagenet.name_of_archive(file.name):
                    yield Note(name, "name")
                yield from archives.read(file, self.reading, "" if is_alone else f"{file.name}/")
        elif inside in kinds.WAYS_OUT:
            raise UserError(f"Can't use {files[0].path}: {kinds.refusal(inside)}")
        else:
            yield from self._unpacked(files, is_alone, depth)

    def _images(self, path: Path, with_tables: bool) -> Found:
        root = path if path.is_dir() else path.parent
        for file, kind in _with_kinds(path):
            if isinstance(kind, OSError):
                yield Skipped(file.name, kind.strerror or "it can't be read")
            elif kind == "image" or kind in kinds.WAYS_OUT or with_tables:
                read = functools.partial(loose.read_file, file.path)
                size, address = file.path.stat().st_size, ("file", str(file.path))
                yield from loose.found_in(
                    loose.Member(file.name, kind, size, read, address), self.reading, root
                )

    def _table(self, path: Path) -> Found:
        records = tables.records(path.open("rb"), path.name, self.reading)
        if lists_urls(path, self.reading):
            yield from self.downloader.read(records)
        else:
            yield from loose.rows_of(path.name, records, path.parent)
            yield from self._images(path.parent, with_tables=False)

    def _parquet(self, file: File) -> Found:
        from vdm.data.ingest.formats import parquet  # pyarrow is slow to import

        if parquet.has_images(file):
            return parquet.read(file, self.reading)
        if not _are_urls(parquet.records(file, self.reading)):
            raise UserError(f"{file.name} holds no images or URLs. Save a list of files as CSV.")
        return self.downloader.read(parquet.records(file, self.reading))

    def _unpacked(self, files: list[File], is_alone: bool, depth: int) -> Found:
        if depth == _MOST_NESTING:
            raise UserError(f"{files[0].name} is an archive inside others. Unpack those first.")
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            for file in files:
                yield from archives.unpack(file.path, Path(folder, "" if is_alone else file.name))
            for found in self.read(Path(folder), depth + 1):
                yield found._replace(address=None) if isinstance(found, Entry) else found


def lone_table(path: Path) -> Path | None:
    """The table that `path` is, or is all that it holds."""
    found = [file.path for file in itertools.islice(folders.files_in(path), 2)]
    is_text = len(found) == 1 and found[0].suffix.lower() in _TEXT_ENDINGS
    return found[0] if is_text and kinds.of_file(found[0]) is None else None


def lists_urls(table: Path, reading: Reading) -> bool:
    return _are_urls(tables.records(table.open("rb"), table.name, reading))


def _are_urls(records: tables.TableRecords) -> bool:
    return any(tables.is_url(record.image) for record in itertools.islice(records, 20))


def _with_kinds(path: Path) -> Iterator[tuple[File, str | OSError | None]]:
    for file in folders.files_in(path):
        try:
            # Opening a pipe or a device would wait for ever.
            kind = (
                kinds.of_file(file.path) if file.path.is_file() or not file.path.exists() else None
            )
        except (FileNotFoundError, PermissionError) as error:
            yield file, error
        else:
            yield file, kind


def _commonest_kind(path: Path) -> str:
    counts, sizes = collections.Counter[str](), collections.Counter[str]()
    others: list[str] = []
    for file, kind in _with_kinds(path):
        if isinstance(kind, str):
            counts[kind] += 1
            sizes[kind] += file.path.stat().st_size
        elif len(others) < 3:
            others.append(file.name + (f" ({kind.strerror})" if kind else ""))
    if not counts:
        holds = f"only files such as {', '.join(others)}" if others else "no files"
        what = f"holds {holds}" if path.is_dir() else "is of no known format"
        raise UserError(f"{path} {what}. {_WHAT_IS_READ}")
    commonest = max(counts, key=lambda kind: (counts[kind], sizes[kind]))
    largest = max(sizes, key=sizes.__getitem__)
    if counts[commonest] <= _A_FEW and sizes[largest] > 10 * sizes[commonest]:
        raise UserError(
            f"{path} holds a few {commonest} files, and much larger {largest} ones. Name those "
            "that are the data in data.path, as a file or a pattern."
        )
    return commonest


def _commonest_inside(archive: Path) -> str:
    found = archives.first_kinds(archive)
    return max(found, key=found.count, default="image")
