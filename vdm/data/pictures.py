"""Pictures that are given beside the data: to start samples from, or to compare."""

import hashlib
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vdm.data.columns import Lazy
from vdm.errors import UserError
from vdm.io import files
from vdm.io.logs import log

# A folder of our own samples has this file, and keeps the steps on the way in this subfolder.
SAMPLING_FILE, STEPS_FOLDER = "sampling.json", "steps"


class Pictures(NamedTuple):
    names: list[str]
    images: Lazy


def read(
    given: Any, shape: tuple[int, ...], levels: int, key: str, is_mask: bool = False
) -> Pictures:
    """Reads a file, a folder's images in the order of their names, or an array of levels.

    Each is brought to `shape` as training data is, when it is asked for.
    """
    from vdm.data.ingest.conversion import Target
    from vdm.data.ingest.entries import Unusable

    target = Target(shape, levels, on_black=is_mask)
    is_path = isinstance(given, str | Path)
    items: Any = _files(Path(given), key) if is_path else _checked(np.asarray(given), levels, key)
    names = [str(item if is_path else i) for i, item in enumerate(items)]

    def one(i: int) -> np.ndarray:
        try:
            content, window = (
                (items[i].read_bytes(), None) if is_path else (items[i], (0, levels - 1))
            )
            prepared = target.prepare(names[i] if is_path else key, content, window)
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


def usable(
    path: Path, shape: tuple[int, ...], levels: int
) -> tuple[list[str], np.ndarray, list[dict[str, str]]]:
    """Returns the names within `path` and the levels of those that can be read, and why others
    can't."""
    found, names, images, skipped = read(path, shape, levels, "--input"), [], [], []
    for i, file in enumerate(map(Path, found.names)):
        name = file.relative_to(path if path.is_dir() else path.parent).as_posix()
        try:
            images.append(found.images[np.array([i])][0])
            names.append(name)
        except UserError as error:
            log.warning(f"{error} It is skipped.")
            skipped.append({"file": name, "reason": str(error.__cause__ or error)})
    if not images:
        raise UserError(f"None of the images in {path} can be used.")
    return names, np.stack(images), skipped


def digest(path: str, key: str, only_pictures: bool = True) -> str:
    """Returns a hash of the content of the pictures that `read` would find, or of all files."""
    from vdm.data.ingest.formats import folders

    every = (file.path for file in folders.files_in(Path(path)))
    each = "".join(map(files.digest, _files(Path(path), key) if only_pictures else every))
    return hashlib.sha256(each.encode()).hexdigest()[:16]


def is_image(file: Path) -> bool:
    """Whether it is an image. One that can't be opened counts, so that reading it says why."""
    from vdm.data.ingest import kinds

    try:
        return kinds.of_file(file) == "image"
    except zipfile.BadZipFile:
        return False
    except OSError:
        return True


def _files(path: Path, key: str) -> list[Path]:
    from vdm.data.ingest import kinds

    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UserError(f"{key} is {path}, which doesn't exist.")
    found = [
        file
        for file in sorted(path.glob("*" if (path / SAMPLING_FILE).exists() else "**/*"))
        if not kinds.is_hidden(file.relative_to(path).as_posix())
        and file.is_file()
        and is_image(file)
    ]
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
