"""CIFAR's binary files: a label (in CIFAR-100 a coarse and a fine one), then three planes."""

import numpy as np

from vdm.data.entries import Entry, Found, split_in
from vdm.data.formats.folders import File
from vdm.errors import UserError

_SHAPE, _PIXEL_BYTES = [3, 32, 32], 3 * 32 * 32


def read(file: File) -> Found:
    size = file.path.stat().st_size
    labels = next((n for n in (1, 2) if size % (n + _PIXEL_BYTES) == 0), None)
    if labels is None:
        raise UserError(
            f"{file.path} is cut off: it isn't a whole number of images. Fetch it again."
        )
    records = np.memmap(file.path, np.uint8, "r").reshape(-1, labels + _PIXEL_BYTES)
    if records[:, 0].max() >= (10 if labels == 1 else 20):
        raise UserError(f"{file.path} is damaged or isn't CIFAR's: it has too high a label.")
    split = {"split": "train"} | split_in(file.path.name)
    for i, record in enumerate(np.asarray(records)):
        image = np.moveaxis(record[labels:].reshape(_SHAPE), 0, -1)
        address = ("array", str(file.path), i * len(record) + labels, "u1", _SHAPE, True)
        facts = split | {"label": str(record[labels - 1])}
        yield Entry(f"{file.name}[{i:05}]", image, (), facts, address, (0, 255))
