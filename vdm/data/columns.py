"""Fields of a split that stay on disk until some of their rows are asked for."""

import dataclasses
import sqlite3
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

TEXT = np.dtype(object)
PIXELS_AT_ONCE = 2**19
# The alternatives of a row that is read anew at random each time. Number 0 is for evaluation.
DRAW_BITS = 30


@dataclasses.dataclass(frozen=True)
class Lazy:
    """A column that is read only when it is indexed, as an array is.

    `fetch` is given the slots of the rows that are wanted.

    Attributes:
      choices: If rows have alternatives, such as several captions, how many slots each has.
    """

    fetch: Callable[[np.ndarray], np.ndarray]
    slots: np.ndarray
    row_shape: tuple[int, ...] = ()
    dtype: np.dtype = TEXT
    fingerprint: str | None = None  # of every row
    choices: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.fetch(self.slots[rows])

    def drawn(self, rows: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Returns one of each row's alternatives, of which indexing gives the first."""
        offsets = 0 if self.choices is None else (uniforms * self.choices[rows]).astype(int)
        return self.fetch(self.slots[rows] + offsets)


def mapped(column: "Values", function: Callable[[np.ndarray], np.ndarray], dtype: Any) -> Lazy:
    """Returns the column with `function` applied to whatever is read of it."""
    if not isinstance(column, Lazy):
        column = Lazy(column.__getitem__, np.arange(len(column)), column.shape[1:])
    fetch = column.fetch
    return dataclasses.replace(column, fetch=lambda x: function(fetch(x)), dtype=np.dtype(dtype))


Values = np.ndarray | Lazy


def in_strips(picture: Values) -> Iterator[tuple[int, np.ndarray]]:
    """Yields a few rows at a time, each with the number of its first."""
    rows = max(1, PIXELS_AT_ONCE // picture.shape[1])
    return ((start, picture[start : start + rows]) for start in range(0, len(picture), rows))


class Table:
    """A cache's table of examples, for any thread."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        address = f"{path.as_uri()}?immutable=1"
        self._database = sqlite3.connect(address, uri=True, check_same_thread=False)

    def rows(self, fields: str, slots: np.ndarray) -> list[Any]:
        query = f"SELECT {fields} FROM examples WHERE slot = ?"
        with self._lock:
            return [self._database.execute(query, (slot,)).fetchone() for slot in slots.tolist()]

    def texts(self, field: str, slots: np.ndarray) -> np.ndarray:
        return np.array([text or "" for (text,) in self.rows(field, slots)], TEXT)
