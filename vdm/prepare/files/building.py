"""Decodes every image once, in threads, into an entry of the cache, and reads columns from that."""

import abc
import array
import collections
import concurrent.futures
import contextlib
import dataclasses
import io
import itertools
import json
import math
import pkgutil
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vdm.data import signatures
from vdm.data.columns import TEXT, Lazy
from vdm.data.source import Columns
from vdm.data.stored import Appending, Draft, Stored, Summary
from vdm.errors import UserError
from vdm.io.logs import log, progress
from vdm.prepare.conversion import PAGE, Target
from vdm.prepare.entries import (
    Entry,
    Found,
    Ignored,
    Opener,
    Outcome,
    Reading,
    Row,
    Sidecar,
    Skipped,
    Unusable,
    page_name,
)
from vdm.prepare.files import indexing
from vdm.prepare.files.catalog import Catalog
from vdm.prepare.files.findings import Findings
from vdm.prepare.splitting import Splitting
from vdm.runtime import machine

PIXELS, SIZES, _DATABASE = "pixels.bin", "sizes.npy", "examples.sqlite"
_THREADS = min(32, len(machine.cores()))
# A thread gets this many images at a time, or as many as make this many bytes.
_CHUNK, _CHUNK_BYTES = 32, 2**23
# Fewer TIFFs than this are stacks that hold a whole data set, and not one subject each.
_FEWEST_KEPT_WHOLE = 20

# What an opener has yielded is complete once its context has closed.
_Opening = Callable[[], contextlib.AbstractContextManager[Opener]]
# The function in this package that an address's first word stands for. Each is imported on use,
# since some are slow to import.
_FETCHERS = {
    "file": "loose:read_file",
    "span": "archives:fetch_span",
    "zip": "archives:fetch_from_zip",
    "array": "arrays:fetch",
    "parquet": "parquet:fetch",
    "tfds": "tfds:fetch",
}


@dataclasses.dataclass(frozen=True)
class Builder(abc.ABC):
    """All that decides what an entry of the cache holds, the files aside. Its repr names that."""

    reading: Reading
    splitting: Splitting
    max_damaged: float

    @abc.abstractmethod
    def write(self, parts: Sequence[Found], draft: Draft, most_bytes: float) -> Summary:
        """Writes the entry's files, and returns their summary."""

    @abc.abstractmethod
    def columns(
        self, stored: Stored, table: "Table", split: str, slots: np.ndarray
    ) -> dict[str, Any]:
        """Returns a split's own fields, beside its names, labels and captions."""

    def splits(self, stored: Stored) -> dict[str, Columns]:
        summary, table = stored.summary, Table(stored.database(_DATABASE))
        by_slot = stored.array(indexing.SIGNATURES)
        splits: dict[str, Any] = {}
        for split in summary["fingerprints"]:
            slots, _, keys, labels = stored.array(f"{split}.npy").T
            fields = self.columns(stored, table, split, slots) | {
                "names": table.texts("name", slots),
                "groups": keys,
                "signatures": Lazy(by_slot.__getitem__, slots, by_slot.shape[1:], by_slot.dtype),
            }
            if summary["classes"]:
                fields["labels"] = labels
            if summary["captioned"]:
                fields["captions"] = table.texts("caption", slots)
            if summary["with_several_captions"]:  # Each is a JSON list, or empty.
                fields["other_captions"] = table.texts("other_captions", slots)
            splits[split] = fields
        return splits

    @contextlib.contextmanager
    def catalog_in(self, folder: Path) -> Iterator[Catalog]:
        """Opens a catalog in `folder`, of which only the index is kept afterwards."""
        with contextlib.closing(sqlite3.connect(folder / "catalog.sqlite")) as database:
            database.execute("ATTACH ? AS kept", (str(folder / _DATABASE),))
            database.executescript("PRAGMA journal_mode = OFF; PRAGMA main.synchronous = OFF;")
            yield Catalog(database, self.reading, self.splitting)
            database.commit()
        (folder / "catalog.sqlite").unlink()


class Table:
    """A cache's table of examples, for any thread."""

    def __init__(self, connection: Callable[[], sqlite3.Connection]) -> None:
        self._connection, self._lock = connection, threading.Lock()

    def rows(self, fields: str, slots: np.ndarray) -> list[Any]:
        query = f"SELECT {fields} FROM examples WHERE slot = ?"
        with self._lock:
            database = self._connection()
            return [database.execute(query, (slot,)).fetchone() for slot in slots.tolist()]

    def texts(self, field: str, slots: np.ndarray) -> Lazy:
        def fetch(some: np.ndarray) -> np.ndarray:
            return np.array([text or "" for (text,) in self.rows(field, some)], TEXT)

        return Lazy(fetch, slots)


@dataclasses.dataclass(frozen=True)
class ImageBuilder(Builder):
    target: Target

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.target.shape

    def as_rows(self, image: np.ndarray) -> np.ndarray:
        return image

    def write(self, parts: Sequence[Found], draft: Draft, most_bytes: float) -> Summary:
        """Past `most_bytes` on a disk, no pixels are kept, and the data will be streamed."""
        findings, folder = Findings(self.max_damaged), draft.folder
        row_bytes = math.prod(self.row_shape) * self.target.dtype.itemsize
        with (
            self.catalog_in(folder) as catalog,
            draft.open_rows(PIXELS, row_bytes) as file,
            progress("Preparing", None, "images") as bar,
        ):
            room = math.inf if draft.is_in_bucket else most_bytes
            pixels, pages = _Pixels(file, room), list[int]()
            found = usable(parts, self.target.opener, catalog, findings, pixels.fitting_a_chunk)
            for _, entry, (prepared, signature) in found:
                if PAGE in prepared.events:
                    pages.append(pixels.count)
                # An address is one machine's, and serves only for streaming.
                kept = entry._replace(address=None) if draft.is_in_bucket else entry
                catalog.add_image(pixels.count, kept, signature)
                pixels.add(entry, self.as_rows(prepared.image).tobytes(), prepared.image.shape)
                findings.see(prepared)
                bar.advance(1)
            if not self.splitting.split_by:
                _part_few_stacks(catalog.signatures()[:, signatures.GROUP], pages, findings)
            np.save(folder / SIZES, np.reshape(pixels.sizes, (-1, 2)))
            summary = indexing.write_index(catalog, catalog.described(), folder, findings)
        summary |= {"slots": pixels.count, "is_streamed": pixels.is_streamed}
        return summary | findings.summary()

    def columns(
        self, stored: Stored, table: Table, split: str, slots: np.ndarray
    ) -> dict[str, Any]:
        summary, shape, dtype = stored.summary, self.target.shape, self.target.dtype
        fingerprint = summary["fingerprints"][split]
        if not summary["is_streamed"]:
            return {"images": stored.column(PIXELS, slots, dtype, shape, fingerprint=fingerprint)}
        if split == "train":
            size = summary["slots"] * math.prod(shape) * dtype.itemsize
            log.info(f"The prepared data would take {size / 1e9:.3g} GB, so it is streamed.")
        fetch = StreamedImages(table, self.target)
        return {"images": Lazy(fetch, slots, shape, dtype, fingerprint)}


def _part_few_stacks(groups: np.ndarray, pages: list[int], findings: Findings) -> None:
    """Takes the pages of TIFFs out of their `groups`, if there are too few files to split by."""
    files = np.sum(groups == 0) + len(np.unique(groups[groups != 0]))
    if pages and files < _FEWEST_KEPT_WHOLE:
        groups[pages] = 0
        findings.tell(
            f"There are fewer than {_FEWEST_KEPT_WHOLE} files, so a TIFF's pages are split one by "
            "one. data.split_by=file would keep them on one side."
        )


def usable(
    parts: Sequence[Found],
    opening: _Opening,
    catalog: Catalog,
    findings: Findings,
    chunk_length: Callable[[], int] = lambda: _CHUNK,
) -> Iterator[tuple[int, Entry, Any]]:
    """Yields each example with its part, and what an opener makes of it. All else is noted."""
    positions = itertools.count()
    for part, found in enumerate(parts):
        entries = _entries_only(zip(found, positions, strict=False), part, catalog, findings)
        for file, (page, outcome) in _decoded(_chunks(entries, chunk_length), opening):
            address = file.address and (page or 0, *file.address)
            entry = file._replace(name=page_name(file.name, page), address=address)
            if isinstance(outcome, Ignored):
                findings.add(outcome)
            elif isinstance(outcome, Unusable):
                findings.skip(Skipped(entry.name, str(outcome)))
                catalog.add_unusable(part, file.name)
            else:
                yield part, entry, outcome


class _Pixels:
    def __init__(self, file: Appending, most_bytes: float) -> None:
        self.count, self.is_streamed = 0, False
        self._file, self._most_bytes = file, most_bytes
        self._unreachable: str | None = None
        self.sizes, self._bytes, self._largest = array.array("q"), 0, 0

    def fitting_a_chunk(self) -> int:
        """Returns how many images a thread may hold, if they are like the largest so far."""
        return min(_CHUNK, 1 + _CHUNK_BYTES // self._largest) if self._largest else 1

    def add(self, entry: Entry, data: bytes, shape: tuple[int, ...]) -> None:
        self.count += 1
        self.sizes.extend(shape[:2])
        self._bytes, self._largest = self._bytes + len(data), max(self._largest, len(data))
        self._unreachable = self._unreachable or (None if entry.address else entry.name)
        if self._bytes <= self._most_bytes:
            self._file.write(data)
        elif self._unreachable:
            raise UserError(
                f"The data is too large for a cache of {self._most_bytes / 1e9:.3g} GB, and can't "
                f"be streamed, since {self._unreachable} is in a compressed file. Unpack that, "
                "raise data.cache_gb, or set data.cache_dir to a larger disk."
            )
        elif not self.is_streamed:
            assert isinstance(self._file, io.IOBase)  # A bucket always has room.
            self.is_streamed = True
            self._file.truncate(0)


def _entries_only(
    found: Iterable[tuple[Any, int]], part: int, catalog: Catalog, findings: Findings
) -> Iterator[Entry]:
    for item, position in found:
        if isinstance(item, Entry):
            catalog.add_file(part, item.name, position)
            yield item._replace(position=position)
        elif isinstance(item, Row):
            if repeated := catalog.add_row(part, item):
                findings.skip(repeated)
        elif isinstance(item, Sidecar):
            catalog.sidecars.add(part, item, position)
        else:
            findings.add(item)
            if isinstance(item, Skipped):
                catalog.add_unusable(part, item.file)


def _decoded(chunks: Iterable[list[Entry]], opening: _Opening) -> Iterator[tuple[Entry, Outcome]]:
    """Decodes the entries in threads and yields them in order, with few of them in memory."""

    def decode(entry: Entry, examples_in: Opener) -> list[tuple[Entry, Outcome]]:
        try:
            content = entry.content() if callable(entry.content) else entry.content
            return [(entry, found) for found in examples_in(entry.name, content, entry.window)]
        except Unusable as error:
            return [(entry, (None, error.with_traceback(None)))]

    def decode_all(chunk: list[Entry]) -> list[tuple[Entry, Outcome]]:
        with opening() as examples_in:
            return [found for entry in chunk for found in decode(entry, examples_in)]

    under_way: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        for chunk in chunks:
            under_way.append(threads.submit(decode_all, chunk))
            if len(under_way) > _THREADS:
                yield from under_way.popleft().result()
        while under_way:
            yield from under_way.popleft().result()


def _chunks(entries: Iterable[Entry], length: Callable[[], int]) -> Iterator[list[Entry]]:
    chunk, size = [], 0
    for entry in entries:
        chunk.append(entry)
        size += len(entry.content) if isinstance(entry.content, bytes) else 0
        if len(chunk) >= length() or size > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    yield chunk


class StreamedImages:
    """Decodes each batch from the user's files, into the images that a cache would hold."""

    def __init__(self, table: Table, target: Target) -> None:
        self._table, self._target = table, target
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS)

    def __call__(self, slots: np.ndarray) -> np.ndarray:
        rows = self._table.rows("name, address, digest", slots)
        return np.stack(list(self._threads.map(lambda row: self._image(*row), rows)))

    def _image(self, name: str, address: str, digest: int) -> np.ndarray:
        window, page, kind, *arguments = json.loads(address)
        fetch = pkgutil.resolve_name(f"{__package__}.{_FETCHERS[kind]}")
        mend = "Streamed data must stay as it is while a run lasts. Put it back, and run again."
        try:
            content = fetch(*arguments)
            image = self._target.prepare(name, content, window and tuple(window), page).image
        except Exception as error:  # Each format's reader raises its own types.
            raise UserError(f"{name} can no longer be read: {error}. {mend}") from error
        if signatures.digest(image.tobytes()) != digest:
            raise UserError(f"{name} has changed. {mend}")
        return image
