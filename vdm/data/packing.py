"""Packs examples of different sizes end to end, so that little of a batch is padding.

A pack is what one device takes at a time. Every pack has equally many examples, and so the first
axis stays the example's: a pack of n examples folds its rows into [n, rows, …].
"""

import dataclasses
import heapq
import math
from collections.abc import Mapping

import jax
import numpy as np

from vdm.data.source import Columns

# A packed batch also has each example's first row in its pack, and its place before packing.
STARTS, PLACES = "pack_starts", "pack_places"


@dataclasses.dataclass(frozen=True)
class Packing:
    """How examples of different sizes share a batch's rows.

    Each example has `sizes` real rows of its `fields`. It is padded to whole blocks of rows.
    """

    fields: tuple[str, ...]
    block: int

    def arrange(self, sizes: np.ndarray, packs: int) -> tuple[np.ndarray, int]:
        """Returns the examples in an order whose `packs` consecutive parts are about equally full,
        and the rows for each example that the fullest needs."""
        lengths, room = self._lengths(sizes), len(sizes) // packs
        members: list[list[int]] = [[] for _ in range(packs)]
        # The largest first, each into the emptiest pack that has room (Graham 1969).
        emptiest = [(0, pack) for pack in range(packs)]
        for example in np.argsort(-lengths, kind="stable").tolist():
            load, pack = heapq.heappop(emptiest)
            members[pack].append(example)
            if len(members[pack]) < room:
                heapq.heappush(emptiest, (load + int(lengths[example]), pack))
        return np.concatenate(members), self.rounded(lengths[members].sum(1).max() / room, room)

    def rounded(self, rows: float, room: int) -> int:
        """Rounds `rows` up, so that a pack of `room` examples has whole blocks."""
        unit = self.block // math.gcd(self.block, room)
        return math.ceil(rows / unit) * unit

    def pack(self, batch: Columns, places: np.ndarray, room: int, rows: int) -> Columns:
        """Returns the batch with its examples' rows laid end to end.

        `batch` is in the order that `arrange` gave, and `places` is that order.
        """
        sizes = batch["sizes"]
        lengths = self._lengths(sizes).reshape(-1, room)
        starts = (lengths.cumsum(axis=1) - lengths).ravel()
        offsets = starts + np.arange(len(sizes)) // room * room * rows
        packed = {STARTS: starts.astype(np.int32), PLACES: places.astype(np.int32)}
        for name in self.fields:
            flat = np.zeros((len(sizes) * rows, *batch[name].shape[2:]), batch[name].dtype)
            for example, size, offset in zip(batch[name], sizes, offsets, strict=True):
                flat[offset : offset + size] = example[:size]
            packed[name] = flat.reshape(len(sizes), rows, *flat.shape[1:])
        return {**batch, **packed}

    def spec(
        self, padded: Mapping[str, jax.ShapeDtypeStruct], rows: int
    ) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes of one example's share of a pack."""
        number = jax.ShapeDtypeStruct((), np.int32)
        packed = {
            name: jax.ShapeDtypeStruct((rows, *padded[name].shape[1:]), padded[name].dtype)
            for name in self.fields
        }
        return {**padded, **packed, STARTS: number, PLACES: number}

    def _lengths(self, sizes: np.ndarray) -> np.ndarray:
        return -(-sizes.astype(int) // self.block) * self.block
