"""Decodes each batch from the user's own files, for data that is too large to cache."""

import concurrent.futures
import importlib
import json

import numpy as np

from vdm.data import signatures
from vdm.data.columns import Table
from vdm.data.ingest.conversion import Target
from vdm.errors import UserError

# The module in `formats` and the function that an address's first word stands for. Each is imported
# on use, since some are slow to import.
_FETCHERS = {
    "file": ("loose", "read_file"),
    "span": ("archives", "fetch_span"),
    "zip": ("archives", "fetch_from_zip"),
    "array": ("arrays", "fetch"),
    "parquet": ("parquet", "fetch"),
    "tfds": ("tfds", "fetch"),
}


class StreamedImages:
    """Gives the very images that a cache would, or fails."""

    def __init__(self, table: Table, target: Target, threads: int) -> None:
        self._table, self._target = table, target
        self._threads = concurrent.futures.ThreadPoolExecutor(threads)

    def __call__(self, slots: np.ndarray) -> np.ndarray:
        rows = self._table.rows("name, address, digest", slots)
        return np.stack(list(self._threads.map(lambda row: self._image(*row), rows)))

    def _image(self, name: str, address: str, digest: int) -> np.ndarray:
        window, page, kind, *arguments = json.loads(address)
        module, function = _FETCHERS[kind]
        fetch = getattr(importlib.import_module(f"vdm.data.ingest.formats.{module}"), function)
        mend = "Streamed data must stay as it is while a run lasts. Put it back, and run again."
        try:
            content = fetch(*arguments)
            image = self._target.prepare(name, content, window and tuple(window), page).image
        except Exception as error:  # Each format's reader raises its own types.
            raise UserError(f"{name} can no longer be read: {error}. {mend}") from error
        if signatures.digest(image.tobytes()) != digest:
            raise UserError(f"{name} has changed. {mend}")
        return image
