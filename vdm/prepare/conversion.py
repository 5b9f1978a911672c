"""Brings any image to the model's levels, channels and size, in that order."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from vdm.data import signatures
from vdm.data.columns import Values, in_strips
from vdm.errors import UserError
from vdm.io.logs import log
from vdm.prepare.decoding import Decoded, Decoder
from vdm.prepare.entries import Content, Ignored, Opener, Outcome, Unusable, Window
from vdm.prepare.rules import USUAL, Rules

# The events of a picture that is one of several in its file.
PAGE, FRAME = "page of a TIFF", "frame of an animation"
_WHOLE_RANGES = {np.dtype(np.uint8): (0, 255), np.dtype(np.uint16): (0, 65535)}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Prepared(NamedTuple):
    """An image as the model sees it.

    Attributes:
      extremes: Of the values, before the window.
      events: What was done to it, such as `resized`. `findings` has words for some.
      high_bytes: A histogram, if it has 16 bits of which nothing says how many are in use.
    """

    image: np.ndarray
    window: Window
    extremes: tuple[float, float]
    events: list[str]
    high_bytes: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Target:
    shape: tuple[int, ...]  # The height, the width and the channels. A size of 0 is its own.
    levels: int
    value_range: tuple[float, ...] = ()
    source_levels: int = 0  # Those of a `Source` that is being converted.
    on_black: bool = False  # Otherwise what is transparent becomes white.
    rules: Rules = USUAL

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.levels - 1)

    def prepare(
        self, name: str, content: Content, window: Window | None = None, page: int | None = None
    ) -> Prepared:
        """Without a `page`, the file stands for one picture."""
        if not isinstance(content, bytes):
            return self._converted(name, Decoded(content), window, is_file=False)[0]
        decoder = Decoder(content, self.rules.reads_frames)
        if page is None and len(decoder.pages) > 1:
            log.warning(
                f"{name} has several frames. It stands for one picture, which is the first."
            )
        return self._converted(name, decoder.decode(page or 0), window, is_file=True)[0]

    @contextlib.contextmanager
    def opener(self) -> Iterator[Opener]:
        """Gives `examples_in` for a few files, whose signatures are complete once it has closed."""
        pending = signatures.Pending()
        yield functools.partial(self.examples_in, pending=pending)
        pending.complete()

    def examples_in(
        self,
        name: str,
        content: Content,
        window: Window | None,
        pending: signatures.Pending | None = None,
    ) -> Iterator[Outcome]:
        """Yields each page, prepared and with its signature, or what is wrong with it."""
        decoder = Decoder(content, self.rules.reads_frames) if isinstance(content, bytes) else None
        group = 0
        if decoder and decoder.left_out:
            yield None, Ignored(f"{name} (its other frames)", decoder.left_out)
        for page in decoder.pages if decoder else [0]:
            number = page if decoder and len(decoder.pages) > 1 else None
            try:
                decoded = decoder.decode(page) if decoder else Decoded(np.asarray(content))
                prepared, values = self._converted(name, decoded, window, bool(decoder))
            except Unusable as error:
                yield number, error.with_traceback(None)
                continue
            if self.source_levels:
                signature = signatures.of_levels(values[:][None], self.source_levels, pending)[0]
            else:
                signature = signatures.of_picture(values, pending)
            if values is not decoded.stored:  # It is one example, with or without its profile.
                source = signatures.of_picture(decoded.stored)[signatures.SOURCE]
                signature[signatures.SOURCE] = source
            signature[signatures.PREPARED] = signatures.digest(prepared.image.tobytes())
            if decoder and number is not None and self.rules.reads_frames:
                # By its first page, so that neither the file's name nor its metadata counts.
                signature[signatures.GROUP] = group = group or signature[signatures.SOURCE]
                prepared.events.append(PAGE if decoder.is_tiff else FRAME)
            yield number, (prepared, signature)

    def _converted(
        self, name: str, decoded: Decoded, window: Window | None, is_file: bool
    ) -> tuple[Prepared, Values]:
        """Also returns the values that it was made of."""
        values, events = decoded.stored, list(decoded.events)
        if 0 in values.shape:
            raise Unusable("it is empty")
        window = window or self._chosen_window(values.dtype)
        if decoded.srgb is not None and not window:  # A window is meant for the stored values.
            if self.rules.applies_profiles:
                values = decoded.srgb
            events.append("converted to sRGB" if self.rules.applies_profiles else "profile ignored")
        is_open = self.rules.checks_bit_depth and not window
        if is_open and decoded.white:
            window = (0, decoded.white)
        is_open = is_open and not window and values.dtype == np.uint16
        high_bytes = np.zeros(256, int) if is_open and self.levels < 2**16 else None
        window = window or _whole_range(name, values.dtype)

        (top, bottom, left, right), pieces, ends = self._centre(values.shape, events), [], []
        for start, strip in in_strips(values):
            if strip.dtype.kind == "f" and not np.isfinite(strip).all():
                raise Unusable("it holds NaN or infinity")
            colours, alpha = self._without_alpha(strip, window, is_file)
            ends += [float(colours.min()), float(colours.max())]
            if high_bytes is not None:
                high_bytes += np.bincount(colours.ravel() >> 8, minlength=256)
            image = self._with_channels(name, self._quantised(colours, window), alpha, events)
            if len(piece := image[max(top - start, 0) : max(bottom - start, 0), left:right]):
                pieces.append(self._resized(piece, len(piece)))
        image = self._resized(np.concatenate(pieces), self.shape[0])
        image = image if image.dtype == self.dtype else self._rounded(image)
        extremes = (min(ends), max(ends))
        return Prepared(image, window, extremes, [*dict.fromkeys(events)], high_bytes), values

    def _chosen_window(self, dtype: np.dtype) -> Window | None:
        # A window for deep images leaves the 8-bit files beside them as they are.
        if self.value_range and not (dtype == np.uint8 and not 1 < self.value_range[1] <= 255):
            return self.value_range[0], self.value_range[1]
        return None

    def _without_alpha(
        self, values: np.ndarray, window: Window, is_file: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        channels = values.shape[-1]
        if not (channels in (2, 4) if is_file else channels == 4 != self.shape[-1]):
            return values, None
        # A window is for the colours. A file's alpha spans its type.
        is_whole = is_file or values.dtype == np.uint8
        span = (0, np.iinfo(values.dtype).max) if is_whole else window
        return values[..., :-1], self._quantised(values[..., -1:], span)

    def _quantised(self, values: np.ndarray, window: Window) -> np.ndarray:
        top, (low, high) = self.levels - 1, window
        if values.dtype == self.dtype and window == (0, top) == _WHOLE_RANGES[self.dtype]:
            return values
        return self._rounded((values.astype(np.float64) - low) * (top / (high - low)))

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        return np.rint(values).clip(0, self.levels - 1).astype(self.dtype)

    def _with_channels(
        self, name: str, image: np.ndarray, alpha: np.ndarray | None, events: list[str]
    ) -> np.ndarray:
        top, wanted, found = self.levels - 1, self.shape[-1], image.shape[-1]
        if alpha is None and found == wanted:
            return image
        if found not in (1, 3) or wanted not in (1, 3, 4):
            raise UserError(
                f"{name} has {found + (alpha is not None)} channels, which can't be made into the "
                f"{wanted} of data.channels. Set that to the data's own number."
            )
        if alpha is not None and wanted != 4 and alpha.min() < top:
            events.append("flattened")
            behind, opacity = 0 if self.on_black else top, alpha / np.float32(top)
            image = self._rounded(behind - (behind - image.astype(np.float32)) * opacity)
        if wanted == 1 and found == 3:
            events.append("decoloured")
            return self._rounded(image @ _LUMA)[..., None]
        if wanted > 1 and found == 1:
            events.append("grey")
            image = image.repeat(3, axis=-1)
        if wanted == 4:
            return np.dstack([image, np.full_like(image[..., :1], top) if alpha is None else alpha])
        return image

    def _centre(self, shape: tuple[int, ...], events: list[str]) -> tuple[int, int, int, int]:
        """Returns the top, bottom, left and right of the largest centre in proportion."""
        (height, width, _), (rows, columns, _) = self.shape, shape
        if not height:
            return 0, rows, 0, columns
        scale = min(rows / height, columns / width)
        kept_rows, kept_columns = (max(1, round(scale * side)) for side in (height, width))
        if (kept_rows, kept_columns) != (rows, columns):
            events.append("cropped")
        if (kept_rows, kept_columns) != (height, width):
            events.append("enlarged" if scale < 1 else "resized")
        top, left = (rows - kept_rows) // 2, (columns - kept_columns) // 2
        return top, top + kept_rows, left, left + kept_columns

    def _resized(self, image: np.ndarray, height: int) -> np.ndarray:
        """Pillow resizes the width and then the height, so doing that in two calls is the same."""
        if not self.shape[0] or image.shape[:2] == (height, self.shape[1]):
            return image

        def resized(plane: np.ndarray) -> np.ndarray:
            source = Image.fromarray(plane if self.levels == 256 else plane.astype(np.float32))
            return np.asarray(source.resize((self.shape[1], height), Image.Resampling.BICUBIC))

        if self.levels == 256 and self.shape[-1] == 3:
            return resized(image)
        return np.dstack([resized(plane) for plane in np.moveaxis(image, -1, 0)])


def _whole_range(name: str, dtype: np.dtype) -> Window:
    if dtype in _WHOLE_RANGES:
        return _WHOLE_RANGES[dtype]
    raise UserError(
        f"{name} holds {dtype} values, whose range is open. Say which are black and white, as "
        'in --config.data.value_range="(0, 1)".'
    )
