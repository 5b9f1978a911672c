"""What the processes of one job tell each other. Every host must make the same calls in one order.

Process 0 alone touches files, so the hosts need no shared disk.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from vdm.errors import UserError
from vdm.io import storage

_Result = TypeVar("_Result")
# Each size compiles once, and a large piece passes through a device's memory.
_SMALL_PIECE, _LARGE_PIECE = 2**16, 2**26


def count() -> int:
    return jax.process_count()


def is_process_0() -> bool:
    return jax.process_index() == 0


def part(size: int) -> slice:
    """This host's examples among those of a global batch."""
    share = size // count()
    return slice(jax.process_index() * share, (jax.process_index() + 1) * share)


def maximum(numbers: Sequence[int]) -> list[int]:
    """Returns the largest of each of these 32-bit numbers over all hosts."""
    if count() == 1:
        return list(map(int, numbers))
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()


def barrier() -> None:
    maximum([0])


def fetch(tree: Any) -> Any:
    """Arrays that are spread over all hosts' devices, whole and in NumPy."""
    if count() == 1:
        return jax.device_get(tree)
    # One by one: several collectives in flight can deadlock on the CPU.
    jax.block_until_ready(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


def broadcast(value: _Result) -> _Result:
    """Returns process 0's `value` bit for bit: dicts and lists of arrays, numbers, text, None."""
    if count() == 1:
        return value
    data = serialization.msgpack_serialize({"value": value}) if is_process_0() else b""
    pieces, rest = maximum(divmod(len(data), _LARGE_PIECE))
    size = pieces * _LARGE_PIECE + rest
    length = _SMALL_PIECE if size < 64 * _SMALL_PIECE else _LARGE_PIECE
    received = []
    for start in range(0, size, length):
        piece = np.frombuffer(data[start : start + length].ljust(length, b"\0"), np.uint32)
        received.append(multihost_utils.broadcast_one_to_all(piece).tobytes())
    return serialization.msgpack_restore(b"".join(received)[:size])["value"]


def from_process_0(function: Callable[[], _Result]) -> _Result:
    """Calls `function` in process 0, and gives every host its result or its `UserError`."""
    outcome: dict[str, Any] = {}
    if is_process_0():
        try:
            outcome["result"] = function()
        except UserError as error:
            broadcast({"mistake": str(error)})
            raise
    outcome = broadcast(outcome)
    if "mistake" in outcome:
        raise UserError(outcome["mistake"])
    return outcome["result"]


def writable_dir(name: storage.AnyPathLike, flag: str) -> storage.AnyPath:
    """Returns the folder, once process 0 has shown that it can write there."""
    return storage.as_path(from_process_0(lambda: str(storage.writable_dir(name, flag))))
