"""Lays documents end to end in one file, and decides which of them are held out."""

import array
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from vdm.data import signatures
from vdm.data.text import END
from vdm.io.logs import Progress, log
from vdm.prepare.splitting import SPLITS
from vdm.prepare.text.documents import Document

_BYTES_AT_ONCE, _NO_SPLIT = 2**20, -1
_LARGEST_DOCUMENT = 4  # One that is held out whole is at most so many times the share.


class Spool:
    """Writes the file. Each document belongs to the split that it is added to, for now."""

    def __init__(self, file: Path, bar: Progress) -> None:
        self._path, self._file, self._bar = file, file.open("wb", buffering=_BYTES_AT_ONCE), bar
        self._stops, self._hashes, self._splits = (array.array(kind) for kind in "qqb")

    def add(self, documents: Iterable[Document], split: str) -> int:
        """Returns how many of them were empty."""
        empty, stop = 0, self._file.tell()
        for document in documents:
            content, start = hashlib.sha256(), stop
            for piece in document:
                # JSON can hold half a character.
                content.update(data := piece.encode(errors="replace"))
                stop += self._file.write(data)
                self._bar.advance(len(data))
            if stop == start:
                empty += 1
                continue
            stop += self._file.write(END)
            self._stops.append(stop)
            self._hashes.append(signatures.digest(content.digest()))
            self._splits.append(SPLITS.index(split))
        return empty

    def finish(self) -> "Spans":
        self._file.close()
        stops, hashes = np.array(self._stops, np.int64), np.array(self._hashes, np.int64)
        return Spans(self._path, np.append(0, stops), hashes, np.array(self._splits, np.int8))


@dataclasses.dataclass
class Spans:
    """The documents in `file`. Number i lies between `edges` i and i + 1.

    Attributes:
      offsets: A document that has been cut is several spans. By its first byte in the file, this
        has where each of those begins in its document.
    """

    file: Path
    edges: np.ndarray
    hashes: np.ndarray
    splits: np.ndarray
    offsets: dict[int, int] = dataclasses.field(default_factory=dict)

    def of(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == SPLITS.index(split))

    def size(self, split: str) -> int:
        return int(np.diff(self.edges)[self.of(split)].sum())

    def bytes_of_text(self, split: str) -> int:
        """Each span's size counts an end, unless it stops within its document."""
        inner = [edge for edge, offset in self.offsets.items() if offset]
        return self.size(split) - int(np.sum(~np.isin(self.edges[self.of(split) + 1], inner)))

    def drop_copies(self) -> None:
        """Takes out each held-out document that training has too, however short it is.

        Validation also loses those of the test split. The parts of a cut document share its hash,
        and so are left to the search for passages.
        """
        is_whole = ~np.isin(self.edges[:-1], list(self.offsets))
        for split, others in (("test", ["train"]), ("validation", ["train", "test"])):
            own, known = self.of(split), np.concatenate([self.hashes[self.of(x)] for x in others])
            self.splits[own[is_whole[own] & np.isin(self.hashes[own], known)]] = _NO_SPLIT

    def hold_out(self, split: str, wanted: int, share: float) -> None:
        """Moves about `wanted` bytes out of the training split, as whole documents if it can.

        Those with the least hashes go, and so copies go together.
        """
        own, largest = self.of("train"), _LARGEST_DOCUMENT * share * self.size("train")
        sizes = np.diff(self.edges)[own]
        is_small = sizes <= min(largest, sizes.sum() / 3)
        order = np.flatnonzero(is_small)[np.argsort(self.hashes[own[is_small]], kind="stable")]
        if (last := np.cumsum(sizes[order]).searchsorted(wanted)) < len(order):
            chosen = is_small & (self.hashes[own] <= self.hashes[own[order[last]]])
            if not chosen.all():
                self.splits[own[chosen]] = SPLITS.index(split)
                return
        log.info(f"There are too few documents, so the {split} split is the end of the longest.")
        self.cut(own[sizes.argmax()], int(min(wanted, sizes.max() // 2)), split)

    def cut(self, number: int, tail: int, split: str) -> None:
        """Moves the last `tail` bytes of a span into the split, from the start of a character."""
        start, stop = self.edges[number : number + 2].tolist()
        with self.file.open("rb") as file:
            file.seek(stop - tail)
            edge = stop - tail + next((i for i, x in enumerate(file.read(4)) if _is_first(x)), 0)
        if start < edge < stop - 1:
            self.offsets[edge] = self.offsets.setdefault(start, 0) + edge - start
            self.edges = np.insert(self.edges, number + 1, edge)
            self.hashes = np.insert(self.hashes, number + 1, self.hashes[number])
            self.splits = np.insert(self.splits, number + 1, SPLITS.index(split))

    def records(self, numbers: np.ndarray) -> np.ndarray:
        """Returns each one's document's hash, and its start and stop in that, or 0 for a whole."""
        rows = np.column_stack([self.hashes[numbers], np.zeros((len(numbers), 2), np.int64)])
        for edge, offset in self.offsets.items():
            number = self.edges.searchsorted(edge)
            rows[numbers == number, 1:] = offset, offset + self.edges[number + 1] - edge
        return rows

    def text(self, split: str) -> Iterator[bytes]:
        """Yields a split in pieces of whole characters, with an end after each span."""
        own = self.of(split)
        is_last = np.diff(own, append=-1) != 1
        runs = zip(self.edges[own[np.roll(is_last, 1)]], self.edges[own[is_last] + 1], strict=True)
        with self.file.open("rb") as file:
            for start, stop in runs:
                while start < stop:
                    file.seek(start)
                    piece = file.read(min(stop - start, _BYTES_AT_ONCE + 1))
                    piece = piece[: break_in(piece, _BYTES_AT_ONCE)]
                    start += len(piece)
                    yield piece + END if start == stop and not piece.endswith(END) else piece


def break_in(text: bytes, most: int, start: int = 0) -> int:
    """Returns where a piece of at most so many bytes ends: before a space, or a character."""
    stop = start + most
    if len(text) <= stop:
        return len(text)
    if (space := text.rfind(b" ", start + 1, stop)) > 0:
        return space
    return next(i for i in range(stop, start, -1) if _is_first(text[i]))


def _is_first(byte: int) -> bool:
    return byte & 0xC0 != 0x80
