"""From a folder's images to the model's levels, and back exactly."""

import collections
import dataclasses
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from vdm.errors import UserError
from vdm.io import images, storage
from vdm.io.logs import log, progress
from vdm.prepare import decoding
from vdm.prepare.entries import Ignored, Unusable
from vdm.prepare.folders import images_in
from vdm.tools.compression.stream import to_webp

# Those that hold any 8-bit grey or colour image exactly.
_LOSSLESS = {".png": "PNG", ".bmp": "BMP", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP"}
_LOSSLESS |= dict.fromkeys((".ppm", ".pgm"), "PPM")
_EXACT_MODES = ("1", "L", "LA", "P", "PA", "RGB", "RGBA", "I", "I;16", "I;16B", "I;16L")
_MOST_NAMED, _LONGEST_NAME, _ORIENTATION = 5, 255, 274
_LONGEST_WEBP_SIDE = 16_383


class ImageHeader(NamedTuple):
    """The name and the dimensions of one image file."""

    name: str
    height: int
    width: int
    channels: int
    bits: int

    @property
    def values(self) -> int:
        return self.height * self.width * self.channels


@dataclasses.dataclass(frozen=True)
class Levels:
    """What a model takes: `count` levels in so many channels."""

    count: int
    channels: int

    def of(self, pixels: np.ndarray, layout: ImageHeader) -> np.ndarray:
        self._require_kind(layout)
        levels = np.rint(pixels * ((self.count - 1) / (2**layout.bits - 1))).astype(np.uint16)
        levels = levels[..., np.minimum(np.arange(self.channels), layout.channels - 1)]
        if not np.array_equal(self.pixels(levels, layout), pixels):
            is_coloured = self.channels == 1 and np.ptp(pixels, axis=-1).any()
            lack = "is grey" if is_coloured else f"has only {self.count} levels"
            raise Unusable(f"it would be altered, since the model {lack}")
        return levels

    def pixels(self, levels: np.ndarray, layout: ImageHeader) -> np.ndarray:
        own = levels[..., np.arange(layout.channels) % self.channels]
        return np.rint(own * ((2**layout.bits - 1) / (self.count - 1))).astype(f"uint{layout.bits}")

    def _require_kind(self, layout: ImageHeader) -> None:
        channels = self.channels
        if layout.channels in (2, 4) and layout.channels != channels:
            raise Unusable(f"it has an alpha channel, and the model has {channels} channels")
        if layout.bits == 16 and self.count <= 256:
            raise Unusable(f"it has 16 bits a value, and the model has {self.count} levels")
        if layout.bits == 16 and layout.channels > 1:
            raise Unusable("it has 16 bits a value in colour, which couldn't be written back")


class Folder:
    """The images of a folder that is to be compressed. `pictures` are in the model's levels."""

    def __init__(self, path: Path, levels: Levels) -> None:
        self.layouts: list[ImageHeader] = []
        self.skipped: list[dict[str, str]] = []
        self.pictures: list[np.ndarray] = []
        self._levels, refused = levels, []
        for found in images_in(path, "--input"):
            if isinstance(found, Ignored):
                name, reason = found
                log.warning(f"{name} is left out: {reason}.")
                self.skipped.append({"file": name, "reason": reason})
                continue
            name, file = found
            try:
                pixels, layout = _read(name, file)
                self.pictures.append(levels.of(pixels, layout))
            except (Unusable, OSError) as error:
                refused.append(f"{name}: {error}")
                continue
            self.layouts.append(layout)
        if refused:
            raise UserError(
                f"These can't be compressed exactly, so nothing was. {_some(refused, '; ')}. "
                "Convert them, or move them out of --input."
            )
        if not self.pictures:
            raise UserError(f"--input is {path}, which holds no image.")
        if clashing := clashes(layout.name for layout in self.layouts):
            raise UserError(f"Two files would come back as {clashing[0]}. Rename one.")

    def rivals(self) -> dict[str, float]:
        """Returns the images' bytes in other formats, or NaN where one can't hold them."""
        sizes = {"png": 0.0, "webp": 0.0}
        with progress("Measuring PNG and WebP", len(self.layouts), "images") as bar:
            for pixels in map(self._levels.pixels, self.pictures, self.layouts):
                fits = pixels.dtype == np.uint8 and max(pixels.shape) <= _LONGEST_WEBP_SIDE
                sizes["webp"] += len(to_webp(pixels)) if fits else np.nan
                sizes["png"] += len(_encoded(pixels, "PNG"))
                bar.advance(1)
        return sizes


def is_safe(name: str) -> bool:
    """Whether it is a plain path that stays below its folder, and one that `write` can store."""
    is_inside = "\0" not in name and not {"", ".", ".."} & {*name.split("/")}
    return is_inside and PurePosixPath(name).suffix.lower() in _LOSSLESS


def clashes(names: Iterable[str]) -> list[str]:
    """Returns the names that two files share, or a file and a folder."""
    counts = collections.Counter(names)
    folders = {str(parent) for name in counts for parent in PurePosixPath(name).parents}
    return [name for name, count in counts.items() if count > 1 or name in folders]


def require_room(folder: Path, layouts: Sequence[ImageHeader], overwrite: bool) -> None:
    taken = []
    for target in (folder / layout.name for layout in layouts):
        if not target.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"A link leads from {target} out of --output. Choose another folder.")
        if target.is_dir() or any(parent.is_file() for parent in target.parents):
            raise UserError(f"Something is in the way of {target}. Choose another --output.")
        if target.exists() or target.is_symlink():
            taken.append(str(target))
    if taken and not overwrite:
        raise UserError(f"--output holds {_some(taken, ', ')}. Choose another, or add --overwrite.")


def write(
    folder: Path, layouts: Sequence[ImageHeader], pictures: Sequence[np.ndarray], levels: Levels
) -> None:
    contents = {
        layout.name: _encoded(pixels, _LOSSLESS[PurePosixPath(layout.name).suffix.lower()])
        for layout, pixels in zip(layouts, map(levels.pixels, pictures, layouts), strict=True)
    }
    storage.write_together(folder, contents, durable=False)


def _read(name: str, file: Path) -> tuple[np.ndarray, ImageHeader]:
    data = file.read_bytes()
    decoded = decoding.Decoder(data).decode()
    if "metadata" in decoded.events:
        raise Unusable("its metadata is broken")
    pixels, image = decoded.stored[:], decoding.opened(data)
    if decoded.srgb is not None:
        raise Unusable("its colour profile isn't sRGB, and without it the colours would change")
    if image.format in ("AVIF", "JPEG2000") or (image.format == "PPM" and _is_rescaled(image)):
        raise Unusable(f"this kind of {image.format} may be read at another depth than its own")
    if getattr(image, "is_animated", False):
        raise Unusable("it has several frames")
    if image.mode not in _EXACT_MODES or pixels.dtype not in (np.uint8, np.uint16):
        raise Unusable(f"its mode is {image.mode}, which the model can't represent")
    ending = PurePosixPath(name).suffix.lower()
    is_plain = pixels.dtype == np.uint8 and pixels.shape[-1] in (1, 3)
    if not (ending == ".png" or (is_plain and _LOSSLESS.get(ending) == image.format)):
        name += ".png"  # Its own format might not give the same pixels again.
    if len(os.fsencode(PurePosixPath(name).name)) > _LONGEST_NAME:
        raise Unusable("its name is too long to end in .png as well")
    if image.getexif().get(_ORIENTATION, 1) != 1:
        log.warning(f"{name} will come back upright, without the tag that turns it.")
    height, width, channels = pixels.shape
    return pixels, ImageHeader(name, height, width, channels, 8 * pixels.itemsize)


def _is_rescaled(portable: Any) -> bool:
    return portable.tile[0].codec_name != "raw" and portable.tile[0].args[-1] != 255


def _encoded(pixels: np.ndarray, kind: str) -> bytes:
    if kind == "WEBP":
        return to_webp(pixels)
    buffer = io.BytesIO()
    images.to_pillow(pixels).save(buffer, kind, optimize=True)
    return buffer.getvalue()


def _some(items: Sequence[str], between: str) -> str:
    more = len(items) - _MOST_NAMED
    return between.join(items[:_MOST_NAMED]) + (f", and {more:,} more" if more > 0 else "")
