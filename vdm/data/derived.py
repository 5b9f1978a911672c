"""Fields that an encoder makes of a split, cached on disk: embeddings, latents and features."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from ml_collections import ConfigDict

from vdm.data.columns import Lazy
from vdm.data.dataset import Split
from vdm.errors import MachineError
from vdm.io import files
from vdm.io.logs import log
from vdm.io.progress import progress

# Raise it when the same split and encoder would give other numbers.
_VERSION = 1
_ROWS_AT_ONCE = 32


def cached(
    data: ConfigDict,
    split: Split,
    what: str,
    spec: jax.ShapeDtypeStruct,
    made_by: Any,
    compute: Callable[[np.ndarray], np.ndarray],
) -> Lazy:
    """A column that stands beside the split's others.

    Args:
      made_by: All that the numbers depend on beside the split, such as a hash of the weights.
      compute: Is given indices into the split, always equally many.
    """
    from vdm.data.ingest.cache import cache_folder

    key = ascii((_VERSION, what, split.fingerprint, spec.shape, str(spec.dtype), made_by)).encode()
    name = hashlib.sha256(key + split.rows.tobytes()).hexdigest()[:24]
    path, shape = cache_folder(data.cache_dir, "encoded") / name, (len(split), *spec.shape)
    with filelock.FileLock(path.with_suffix(".lock")):
        size = math.prod(shape) * spec.dtype.itemsize
        if data.ignore_cache or not files.is_intact(path):
            log.info(f"Encoding {len(split):,} {what}, once, into {path} ({size / 1e9:.2g} GB)")
            _write(path, len(split), spec.dtype, compute)
        mapped = np.asarray(np.memmap(path, spec.dtype, "r", shape=shape))
    slots = np.zeros(split.rows.max() + 1, int)
    slots[split.rows] = np.arange(len(split))
    return Lazy(mapped.__getitem__, slots, spec.shape, spec.dtype)


def _write(path: Path, count: int, dtype: Any, compute: Callable[[np.ndarray], np.ndarray]) -> None:
    # One name, under the lock, so that an attempt that was killed leaves nothing for good.
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file, progress("Encoding", count, "examples") as bar:
            for start in range(0, count, _ROWS_AT_ONCE):
                indices = np.minimum(np.arange(start, start + _ROWS_AT_ONCE), count - 1)
                rows = np.asarray(compute(indices), dtype)[: count - start]
                file.write(rows.tobytes())
                bar.advance(len(rows))
        files.flush_to_disk(partial)
        partial.replace(path)
        files.record_checksum(path)
    except OSError as error:
        raise MachineError(f"Couldn't write {path}: {error}. data.cache_dir moves it.") from error
    finally:
        partial.unlink(missing_ok=True)
