"""Fields of a split that stay on disk until some of their rows are asked for."""

import dataclasses
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

TEXT = np.dtype(object)


@dataclasses.dataclass(frozen=True)
class Lazy:
    """Indexed as an array is. `fetch` is given the slots of the rows that are wanted."""

    fetch: Callable[[np.ndarray], np.ndarray]
    slots: np.ndarray
    row_shape: tuple[int, ...] = ()
    dtype: np.dtype = TEXT
    fingerprint: str | None = None  # of every row

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.fetch(self.slots[rows])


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
