"""The compressed file, which docs/formats.md describes."""

import hashlib
import io
import json
import re
import struct
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from vdm.config import keys
from vdm.config.schema import COMMON_KEYS
from vdm.errors import UserError
from vdm.io import storage
from vdm.legacy import compressed as legacy
from vdm.tools.compression import folders
from vdm.tools.compression.fitted import KNOTS, LARGEST_ERROR
from vdm.tools.compression.folders import ImageHeader
from vdm.tools.compression.stream import Stream

FORMAT_VERSION = 3
_MAGIC = b"\x89VDM"
_START = struct.Struct("<4sHI")  # the magic, the version and the header's length
_CHECKSUM_BYTES, _LONGEST_HEADER = 16, 2**27


class Maker(NamedTuple):
    """What a decoder must share with the encoder. `described` names the weights and the machine.

    Attributes:
      weights: A hash of the model's arrays.
      behaviour: A few rounded figures of the schedule and of the network's output.
      arithmetic: The network's `fingerprint` of that output.
    """

    weights: str
    behaviour: list[float]
    arithmetic: str
    described: list[str]


class Archive(NamedTuple):
    maker: Maker
    timesteps: int
    layouts: list[ImageHeader]
    pixels_hash: str
    stream: Stream
    middles: list[list[int]]  # Those of `Rounding`.
    errors: list[int]  # Those of `calibrate`, or none if the chain is the model's own.
    version: int = FORMAT_VERSION

    @property
    def source(self) -> tuple[str, int] | None:
        """Returns the name and the step of the weights that it was made with."""
        found = re.fullmatch(r"(\S+) of step (\d+)", self.maker.described[0])
        return (found[1], int(found[2])) if found else None


def to_bytes(archive: Archive) -> bytes:
    words, *plan = archive.stream
    entries = [*archive[:4], plan, archive.middles, *archive.errors]
    fields = json.dumps(entries, separators=(",", ":"))
    header = zlib.compress(fields.encode(), 9, wbits=-15)
    body = _START.pack(_MAGIC, FORMAT_VERSION, len(header)) + header + words.astype("<u4").tobytes()
    return body + _checksum(body)


def read(path: storage.AnyPath) -> Archive:
    """Reads a compressed file.

    A local file is checked before it is loaded, since a wrong one may be larger than memory.
    """
    if isinstance(path, Path):
        with path.open("rb") as file:
            _require_sound(file, str(path))
    return from_bytes(path.read_bytes(), str(path))


def _require_sound(file: IO[bytes], name: str) -> None:
    if file.read(len(_MAGIC)) != _MAGIC:
        raise UserError(f"{name} isn't a file that --mode=compress wrote, or its start is damaged.")
    size, digest = file.seek(0, io.SEEK_END) - _CHECKSUM_BYTES, hashlib.sha256()
    file.seek(0)
    for start in range(0, size, 2**24):
        digest.update(file.read(min(2**24, size - start)))
    if size < _START.size or digest.digest()[:_CHECKSUM_BYTES] != file.read():
        raise UserError(f"{name} is damaged or cut short: its checksum doesn't match.")


def from_bytes(data: bytes, name: str) -> Archive:
    _require_sound(io.BytesIO(data), name)
    body = data[:-_CHECKSUM_BYTES]
    _, version, length = _START.unpack_from(body)
    storage.require_readable(name, version, FORMAT_VERSION)
    try:
        header, stack = body[_START.size : _START.size + length], body[_START.size + length :]
        return _parsed(header, stack, version)
    except (ValueError, TypeError, IndexError, RecursionError, zlib.error) as error:
        raise UserError(f"{name} is damaged: its header is invalid ({error}).") from error


def _parsed(header: bytes, stack: bytes, version: int) -> Archive:
    fields = json.loads(zlib.decompressobj(wbits=-15).decompress(header, _LONGEST_HEADER))
    if legacy.is_old(version):
        fields = legacy.upgraded_header(fields)
    maker, timesteps, layouts, pixels_hash, plan, middles, *errors = fields
    untouched, primer_bytes, batches = plan
    is_in_range = (type(x) is int and abs(x) <= LARGEST_ERROR for x in errors)
    _require(all(is_in_range) and len(errors) in (0, KNOTS), "calibration")
    is_place = (type(call) is type(index) is int and index >= 0 for call, index in middles)
    _require(type(middles) is list and all(is_place), "rounding")
    maker, layouts = Maker(*maker), [ImageHeader(*layout) for layout in layouts]
    stream = Stream(np.frombuffer(stack, "<u4"), untouched, primer_bytes, batches)
    keys.checked("T", COMMON_KEYS["compress.timesteps"], timesteps)

    sizes = [timesteps, batches[0], *batches, *(size for layout in layouts for size in layout[1:])]
    _require(
        all(type(x) is int and x > 0 for x in [*sizes, untouched + 1, primer_bytes + 1]), "sizes"
    )
    _require(all(x.channels <= 4 and x.bits in (8, 16) for x in layouts), "kinds of image")
    _require(
        all(type(x) is float for x in maker.behaviour)
        and list(map(type, maker.described)) == [str, str],
        "model",
    )
    _require(stream.words[-1] != 0, "stack")
    names = [layout.name for layout in layouts]
    _require(all(type(name) is str and folders.is_safe(name) for name in names), "names")
    _require(bool(names) and not folders.clashes(names), "names")
    return Archive(maker, timesteps, layouts, pixels_hash, stream, middles, errors, version)


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"impossible {what}")


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:_CHECKSUM_BYTES]
