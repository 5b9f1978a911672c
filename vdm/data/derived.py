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
    choices: np.ndarray | None = None,
) -> Lazy:
    """Returns a column that stands beside the split's others.

    Args:
      made_by: All that the numbers depend on beside the split, such as a hash of the weights.
      compute: Is given indices into the split, always equally many.
      choices: How many alternatives each example has. The indices then count those, in turn.
    """
    from vdm.data.ingest.cache import cache_folder

    key = ascii((_VERSION, what, split.fingerprint, spec.shape, str(spec.dtype), made_by)).encode()
    name = hashlib.sha256(key + split.rows.tobytes()).hexdigest()[:24]
    counts = np.ones(len(split), int) if choices is None else choices
    path, shape = cache_folder(data.cache_dir, "encoded") / name, (int(counts.sum()), *spec.shape)
    with filelock.FileLock(path.with_suffix(".lock")):
        size = math.prod(shape) * spec.dtype.itemsize
        if data.ignore_cache or not files.is_intact(path):
            log.info(f"Encoding {shape[0]:,} {what}, once, into {path} ({size / 1e9:.2g} GB)")
            _write(path, shape[0], spec.dtype, compute)
        mapped = np.asarray(np.memmap(path, spec.dtype, "r", shape=shape))
    slots, by_row = np.zeros((2, split.rows.max() + 1), int)
    slots[split.rows], by_row[split.rows] = np.cumsum(counts) - counts, counts
    return Lazy(mapped.__getitem__, slots, spec.shape, spec.dtype, choices=by_row)


def _write(path: Path, count: int, dtype: Any, compute: Callable[[np.ndarray], np.ndarray]) -> None:
    try:
        with (
            files.atomic(path, is_locked=True) as partial,
            partial.open("wb") as file,
            progress("Encoding", count, "examples") as bar,
        ):
            for start in range(0, count, _ROWS_AT_ONCE):
                indices = np.minimum(np.arange(start, start + _ROWS_AT_ONCE), count - 1)
                rows = np.asarray(compute(indices), dtype)[: count - start]
                file.write(rows.tobytes())
                bar.advance(len(rows))
        files.record_checksum(path)
    except OSError as error:
        raise MachineError(f"Couldn't write {path}: {error}. data.cache_dir moves it.") from error
