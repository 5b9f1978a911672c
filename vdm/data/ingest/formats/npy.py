"""NumPy's `.npy` and `.npz`. An array of objects is a pickle, and is refused."""

import contextlib
import functools
import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from vdm.data.ingest import kinds
from vdm.data.ingest.formats.array_files import Array
from vdm.data.ingest.formats.folders import File
from vdm.errors import UserError


def arrays_in(file: File) -> list[Array]:
    with file.path.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
    if not is_zip:
        return [
            _array(
                file.name, Path(file.name).stem, functools.partial(file.path.open, "rb"), file.path
            )
        ]
    with _reading(file.name), zipfile.ZipFile(file.path) as archive:
        kinds.require_modest_expansion(file.path, sum(m.file_size for m in archive.infolist()))
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    return [
        _array(f"{file.name}:{key}", key, functools.partial(_member, file.path, f"{key}.npy"), None)
        for key in keys
    ]


def _array(name: str, key: str, opener: Callable[[], Any], path: Path | None) -> Array:
    with _reading(name), opener() as stream:
        version = np.lib.format.read_magic(stream)
        read_header = getattr(np.lib.format, f"read_array_header_{min(version[0], 2)}_0")
        (shape, is_fortran, dtype), offset = read_header(stream), stream.tell()
    if dtype.hasobject:
        raise UserError(
            f"{name} holds Python objects, which makes it a pickle. {kinds.WAYS_OUT['pickle']}"
        )

    @contextlib.contextmanager
    def values() -> Iterator[IO[bytes]]:
        with _reading(name), opener() as stream:
            stream.seek(offset)
            if is_fortran:  # numpy.save writes a transposed array so, with no image in one piece.
                flat = np.frombuffer(stream.read(), dtype, math.prod(shape))
                yield io.BytesIO(flat.reshape(shape, order="F").tobytes())
            else:
                yield stream

    return Array(
        name, key, shape, dtype, values, (path, offset) if path and not is_fortran else None
    )


@contextlib.contextmanager
def _member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as stream:
        yield stream


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{name} is cut off, or isn't NumPy's ({error}).") from error
