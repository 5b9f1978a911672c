"""Reads what is given beside the data, as `data.given.GivenReader` describes it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from vdm.data.cache import Cache
from vdm.data.columns import Lazy
from vdm.data.given import SAMPLING_FILE, Given, Pictures
from vdm.data.layout import Layout
from vdm.errors import UserError
from vdm.io import storage
from vdm.io.logs import log, report_unused
from vdm.prepare import folders
from vdm.prepare.conversion import Target
from vdm.prepare.decoding import pages_of
from vdm.prepare.entries import Ignored, Unusable, page_name
from vdm.prepare.folders import File
from vdm.prepare.rules import options


class Usable(NamedTuple):
    """Pictures by their names within a folder, and what was `skipped` there with the reason."""

    names: list[str]
    images: tuple[np.ndarray, ...]
    signatures: np.ndarray
    skipped: list[dict[str, str]]


def read_pictures(
    given: Any, shape: tuple[int, ...], levels: int, key: str, is_mask: bool = False
) -> Pictures:
    target = Target(shape, levels, on_black=is_mask)
    is_path = isinstance(given, str | Path)
    items: Any = _pages(Path(given), key) if is_path else _checked(np.asarray(given), levels, key)
    names = [page_name(str(x[0]), x[1]) if is_path else str(i) for i, x in enumerate(items)]

    def one(i: int) -> np.ndarray:
        try:
            if is_path:
                file, page = items[i]
                prepared = target.prepare(names[i], file.read_bytes(), None, page)
            else:
                prepared = target.prepare(key, items[i], (0, levels - 1))
            if is_mask and "flattened" in prepared.events and prepared.image.max() < levels // 2:
                raise Unusable(
                    "it is partly transparent and nowhere white. Paint white what to draw"
                )
            return prepared.image
        except (Unusable, OSError) as error:
            raise UserError(f"{key} has {names[i]}, which can't be used: {error}.") from error

    def fetch(rows: np.ndarray) -> np.ndarray:
        return np.stack([one(i) for i in rows])

    return Pictures(names, Lazy(fetch, np.arange(len(names)), shape, target.dtype))


def read_examples(given: Any, layout: Layout, data: ConfigDict, what: str) -> Given:
    if isinstance(given, Given):
        return given
    if not isinstance(given, str | Path):
        examples = layout.from_user(given, what)
        return Given(list(map(str, range(len(examples)))), examples, [()] * len(examples))
    from vdm.prepare.arrays import arranging, finding, tables  # pandas is slow to import.
    from vdm.prepare.arrays.examples import Examples

    column_key = "input_column" if what == "inputs" and data.get("input_path") else "image_column"
    column, value_range = data.get(column_key, ""), data.get("value_range", ())
    how = finding.Options(
        "--input",
        column,
        f"data.{column_key}",
        arranging.Wanted(len(layout.size), (), layout.channel_axis, layout.manifest),
        Cache(data.cache_dir),
        finding.PictureOptions(layout.channels, layout.levels, value_range=value_range),
        options(tables.Options, data, image_column=column),
        static=data.get("static_columns", ()),
    )
    found = Examples(Path(given), how)
    report_unused(found.ignored)
    if (own := found.layout()).channels != layout.channels or len(own.size) != len(layout.size):
        raise UserError(f"--input holds {own.describe()}, but the model takes {layout.describe()}.")
    if layout.is_picture and own.levels != layout.levels:
        raise UserError(f"--input holds {own.dtype}, but the model takes {layout.describe()}.")
    each = [x.arranged.manifest.coordinates if x.arranged else () for x in found.arrays]
    coordinates: list[Sequence[Any]] = [each[number] for number in found.array_numbers]
    return Given(list(map(found.name, range(len(found)))), found, coordinates)


def usable(path: Path, shape: tuple[int, ...], levels: int) -> Usable:
    """Reads all that can be read of the pictures in `--input`. `shape` is as `Target` takes it."""
    target, found, skipped = Target(shape, levels), [], []
    for name, file in _images(path, "--input"):
        try:
            outcomes = list(target.examples_in(name, file.read_bytes(), None))
        except (Unusable, OSError) as error:
            outcomes = [(None, error)]
        for page, outcome in outcomes:
            if isinstance(outcome, Ignored):
                skipped.append({"file": outcome.name, "reason": outcome.reason})
            elif isinstance(outcome, Exception):
                skipped.append({"file": page_name(name, page), "reason": str(outcome)})
            else:
                found.append((page_name(name, page), outcome[0].image, outcome[1]))
    for item in skipped:
        log.warning(f"--input has {item['file']}, which is skipped: {item['reason']}.")
    if not found:
        raise UserError(f"None of the images in {path} can be used.")
    names, images, signatures = zip(*found, strict=True)
    return Usable(list(names), images, np.stack(signatures), skipped)


def digest(path: str, key: str, only_pictures: bool = True) -> str:
    """Returns a hash of the content of the pictures that are read at `path`, or of all files."""
    found = _images(Path(path), key) if only_pictures else folders.files_in(Path(path))
    each = "".join(storage.digest(file.path) for file in found)
    return hashlib.sha256(each.encode()).hexdigest()[:16]


def _pages(path: Path, key: str) -> list[tuple[Path, int | None]]:
    """Returns each picture's file, and its page where that has several."""
    each = ((file, pages_of(file)) for _, file in _images(path, key))
    return [(file, page if len(pages) > 1 else None) for file, pages in each for page in pages]


def _images(path: Path, key: str) -> list[File]:
    if path.is_file():  # Reading it says what is wrong with it.
        return [File(path.name, path)]
    found = [item for item in folders.images_in(path, key) if isinstance(item, File)]
    if (path / SAMPLING_FILE).exists():
        found = [file for file in found if file.path.parent == path]
    if not found:
        raise UserError(f"{key} is {path}, which holds no image.")
    return found


def _checked(images: np.ndarray, levels: int, key: str) -> np.ndarray:
    is_levels = images.dtype.kind in "iu" and images.ndim == 4 and images.size > 0
    if not (is_levels and images.min() >= 0 and images.max() < levels):
        raise UserError(
            f"{key} must be a path, or [n, height, width, channels] whole numbers from 0 to "
            f"{levels - 1}. It is {images.dtype} of shape {images.shape}."
        )
    return images
