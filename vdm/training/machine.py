"""What can be known about the machine, and set up for it, before JAX starts."""

import ctypes
from pathlib import Path

# The device file that each kind of accelerator's driver makes, and the extra that lets JAX use it.
_ACCELERATORS = (
    ("an NVIDIA GPU", "nvidia[0-9]*", "cuda"),
    ("a TPU", "accel[0-9]*", "tpu"),
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # glibc's
_LARGEST_KEPT_BYTES = 2**30


def accelerators(device_files: Path = Path("/dev")) -> list[tuple[str, str]]:
    """Each kind that is there, and its extra."""
    return [(kind, extra) for kind, files, extra in _ACCELERATORS if any(device_files.glob(files))]


def keep_freed_memory() -> None:
    """On a CPU, XLA asks for its scratch space anew in each call. glibc would map fresh pages each
    time, which costs up to a third of a step. Only its first arena can hold so large a block."""
    if not accelerators() and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT_BYTES - 1)
