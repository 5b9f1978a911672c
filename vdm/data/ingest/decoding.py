"""From an image file's bytes to its values, at their full depth."""

import io
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vdm.data.ingest import kinds
from vdm.data.ingest.entries import Unusable

# Not all that Pillow has: some of its readers start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
# Pillow's own limit is below a phone's 200 megapixels. It refuses at twice this, and we at this.
Image.MAX_IMAGE_PIXELS = kinds.MOST_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Decoded(NamedTuple):
    values: np.ndarray  # [height, width, channels]; a second or fourth channel is alpha
    has_more_frames: bool


def decode(data: bytes) -> Decoded:
    """The first frame, turned upright."""
    too_large = f"it has more than {kinds.MOST_PIXELS:,} pixels"
    try:
        image = opened(data)
        if image.width * image.height > kinds.MOST_PIXELS:
            raise Unusable(too_large)
        has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
        values = _sixteen_bit_colour(image, data) if _is_cut_to_8_bits(image) else _values(image)
    except Image.DecompressionBombError as error:
        raise Unusable(too_large) from error
    except UnidentifiedImageError as error:
        if data.startswith((b"II", b"MM")):
            reason = "it is damaged, or a kind of TIFF that must first be saved with numpy.save"
            raise Unusable(reason) from error
        raise Unusable(
            "it isn't an image, or its start is damaged" if data else "it is empty"
        ) from error
    except (Unusable, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise all sorts for a damaged file
        raise Unusable(f"it is damaged ({error})") from error
    return Decoded(np.atleast_3d(values), has_more_frames)


def opened(data: bytes) -> Any:
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _values(image: Any) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        values = np.asarray(image).astype(np.uint16)
        # Pillow minds a TIFF's "white is zero" only in 8 bits.
        return ~values if image.format == "TIFF" and image.tag_v2.get(262) == 0 else values
    if image.mode in ("I", "F"):
        return np.asarray(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    mode += "A" if image.has_transparency_data else ""
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _is_cut_to_8_bits(image: Any) -> bool:
    return (
        image.mode in ("RGB", "RGBA")
        and any(";16" in _raw_mode(t) for t in image.tile[:1])
        and image.format in ("PNG", "TIFF")
    )


def _sixteen_bit_colour(image: Any, data: bytes) -> np.ndarray:
    """Pillow keeps only the high bytes. Told the opposite byte order, it keeps the low ones."""
    layout, _, order = _raw_mode(image.tile[0]).partition(";16")
    if layout == "LA":  # which Pillow can't read in the other order
        return _values(image).astype(np.uint16) * 257
    is_little = order == "L" or (order == "N" and sys.byteorder == "little")
    swapped, low = f"{layout};16{'B' if is_little else 'L'}", opened(data)
    low.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in low.tile
    ]
    return _values(image).astype(np.uint16) << 8 | _values(low)
