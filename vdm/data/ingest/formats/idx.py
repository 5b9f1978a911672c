"""MNIST's idx format, gzipped or not: two zeros, the type, the sizes, then big-endian values."""

import contextlib
import gzip
import math
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from vdm.data.ingest import kinds
from vdm.data.ingest.formats.array_files import Array
from vdm.data.ingest.formats.folders import File
from vdm.errors import UserError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def array_in(file: File) -> Array:
    with file.path.open("rb") as raw:
        is_gzip = raw.read(2) == b"\x1f\x8b"

    @contextlib.contextmanager
    def opened(offset: int) -> Iterator[IO[bytes]]:
        try:
            stream: Any
            with gzip.open(file.path) if is_gzip else file.path.open("rb") as stream:
                stream.seek(offset)
                yield stream
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{file.name} is cut off or damaged ({error}).") from error

    with opened(0) as stream:
        head = stream.read(20)
    if (
        len(head) < 4
        or head[:2] != b"\0\0"
        or head[2] not in _TYPES
        or len(head) < (offset := 4 + 4 * head[3])
    ):
        raise UserError(f"{file.name} is cut off, or isn't an idx file.")
    shape, dtype = tuple(np.frombuffer(head[4:offset], ">u4").tolist()), np.dtype(_TYPES[head[2]])
    if is_gzip:
        kinds.require_modest_expansion(file.path, math.prod(shape) * dtype.itemsize)
    place = None if is_gzip else (file.path, offset)
    return Array(file.name, file.path.name, shape, dtype, lambda: opened(offset), place)
