"""One array in a file, whose values are read a piece at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

import numpy as np

from vdm.errors import UserError

_BYTES_PER_READ = 2**22


@dataclasses.dataclass(frozen=True)
class Array:
    """A header, and then values in C order. They are read a few megabytes at a time.

    Attributes:
      name: Of its file, with its `key` if the file has several.
      open: Gives the stream of its values.
      place: Its file and the offset of its values, if they aren't compressed.
    """

    name: str
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    place: tuple[Path, int] | None = None

    @property
    def file(self) -> str:
        return self.name.removesuffix(f":{self.key}")

    def chunks(self) -> Iterator[np.ndarray]:
        count, *shape = self.shape
        size = math.prod(shape) * self.dtype.itemsize
        with self.open() as stream:
            for start in range(0, count, rows := max(1, _BYTES_PER_READ // max(1, size))):
                data = stream.read(wanted := size * min(rows, count - start))
                if len(data) < wanted:
                    raise UserError(f"{self.name} is cut off: it should have {count:,} rows.")
                yield np.frombuffer(data, self.dtype).reshape(-1, *shape)
            stream.read(1)  # A checksum is tested at the end.

    def whole(self) -> np.ndarray:
        return np.concatenate(list(self.chunks()))
