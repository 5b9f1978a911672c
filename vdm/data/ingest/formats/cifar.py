"""CIFAR's binary files: a label (in CIFAR-100 a coarse and a fine one), then three planes."""

from pathlib import Path

import numpy as np

from vdm.data.ingest.entries import Entry, Found, split_in
from vdm.data.ingest.formats.folders import File
from vdm.errors import UserError

_SHAPE, _PIXEL_BYTES = [3, 32, 32], 3 * 32 * 32


def records(path: Path, content: np.ndarray, labels: int) -> np.ndarray:
    """Returns a file's bytes with one row for each image, whose first `labels` are its labels."""
    size, classes = labels + _PIXEL_BYTES, 10 * labels
    if not len(content) or len(content) % size:
        raise UserError(
            f"{path} is cut off: its {len(content):,} bytes aren't a whole number of images. "
            "Fetch it again."
        )
    rows = content.reshape(-1, size)
    if rows[:, 0].max() >= classes:
        raise UserError(f"{path} is damaged or isn't CIFAR's: it has a label above {classes - 1}.")
    return rows


def images(rows: np.ndarray) -> np.ndarray:
    return np.moveaxis(rows[:, -_PIXEL_BYTES:].reshape(-1, *_SHAPE), 1, -1)


def read(file: File) -> Found:
    content = np.asarray(np.memmap(file.path, np.uint8, "r"))
    labels = 2 if len(content) % (1 + _PIXEL_BYTES) else 1
    rows, split = records(file.path, content, labels), {"split": "train"} | split_in(file.path.name)
    for i, image in enumerate(images(rows)):
        address = ("array", str(file.path), i * rows.shape[1] + labels, "u1", _SHAPE, True)
        facts = split | {"label": str(rows[i, labels - 1])}
        yield Entry(f"{file.name}[{i:05}]", image, (), facts, address, (0, 255))
