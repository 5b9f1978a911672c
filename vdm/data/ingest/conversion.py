"""Brings any image to the model's levels, channels and size, in that order."""

import dataclasses
from typing import NamedTuple

import numpy as np
from PIL import Image

from vdm.data import signatures
from vdm.data.ingest.decoding import decode
from vdm.data.ingest.entries import Content, Unusable, Window
from vdm.errors import UserError

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Prepared(NamedTuple):
    image: np.ndarray
    window: Window
    extremes: tuple[float, float]  # of the values, before the window
    events: list[str]  # resized, enlarged, cropped, grey, decoloured, flattened, frames
    source: np.ndarray  # The values as they were decoded.


@dataclasses.dataclass(frozen=True)
class Target:
    shape: tuple[int, int, int]
    levels: int
    value_range: tuple[float, ...] = ()
    source_levels: int = 0  # Those of a `Source` that is being converted.

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.levels - 1)

    def prepare(self, name: str, content: Content, window: Window | None = None) -> Prepared:
        events, channels = [], self.shape[-1]
        if isinstance(content, bytes):
            values, has_more_frames = decode(content)
            events += ["frames"] * has_more_frames
            has_alpha = values.shape[-1] in (2, 4)
        else:
            values, has_alpha = content, content.shape[-1] == 4
        if values.size == 0 or (values.dtype.kind == "f" and not np.isfinite(values).all()):
            raise Unusable("it is empty, or holds NaN or infinity")

        window, source = window or self._window(name, values.dtype), values
        if has_alpha and not (isinstance(content, np.ndarray) and channels == 4):
            # A window is for the colours. A file's alpha spans its type.
            is_whole = isinstance(content, bytes) or values.dtype == np.uint8
            opaque = np.iinfo(values.dtype).max if is_whole else window[1]
            clear = 0 if is_whole else window[0]
            values, alpha = values[..., :-1], self._quantised(values[..., -1:], (clear, opaque))
        else:
            alpha = None
        extremes = (float(values.min()), float(values.max()))
        image = self._with_channels(name, self._quantised(values, window), alpha, events)
        return Prepared(self._fitted(image, events), window, extremes, events, source)

    def prepare_with_signature(
        self, name: str, content: Content, window: Window | None
    ) -> tuple[Prepared, np.ndarray]:
        """Lets go of the decoded values, which may be large."""
        prepared = self.prepare(name, content, window)
        if self.source_levels:
            signature = signatures.of_levels(prepared.source[None], self.source_levels)[0]
        else:
            signature = signatures.of_picture(prepared.source)
        signature[signatures.PREPARED] = signatures.digest(prepared.image.tobytes())
        return prepared._replace(source=prepared.image), signature

    def _window(self, name: str, dtype: np.dtype) -> Window:
        # A window for deep images leaves the 8-bit files beside them as they are.
        if self.value_range and not (dtype == np.uint8 and not 1 < self.value_range[1] <= 255):
            return self.value_range[0], self.value_range[1]
        if dtype in (np.uint8, np.uint16):
            return 0, np.iinfo(dtype).max
        raise UserError(
            f"{name} holds {dtype} values, whose range is open. Say which are black and white, as "
            'in --config.data.value_range="(0, 1)".'
        )

    def _quantised(self, values: np.ndarray, window: Window) -> np.ndarray:
        top, (low, high) = self.levels - 1, window
        if values.dtype == self.dtype and window == (0, top) == (0, np.iinfo(self.dtype).max):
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
            image = self._rounded(
                top - (top - image.astype(np.float32)) * (alpha / np.float32(top))
            )
        if wanted == 1 and found == 3:
            events.append("decoloured")
            return self._rounded(image @ _LUMA)[..., None]
        if wanted > 1 and found == 1:
            events.append("grey")
            image = image.repeat(3, axis=-1)
        if wanted == 4:
            return np.dstack([image, np.full_like(image[..., :1], top) if alpha is None else alpha])
        return image

    def _fitted(self, image: np.ndarray, events: list[str]) -> np.ndarray:
        """The largest centre of the right proportions, resized with antialiasing."""
        (height, width, _), (rows, columns, _) = self.shape, image.shape
        scale = min(rows / height, columns / width)
        kept_rows, kept_columns = (max(1, round(scale * side)) for side in (height, width))
        if (kept_rows, kept_columns) != (rows, columns):
            events.append("cropped")
            top, left = (rows - kept_rows) // 2, (columns - kept_columns) // 2
            image = image[top : top + kept_rows, left : left + kept_columns]
        if image.shape == self.shape:
            return image
        events.append("enlarged" if scale < 1 else "resized")

        def resized(plane: np.ndarray) -> np.ndarray:
            source = Image.fromarray(plane if self.levels == 256 else plane.astype(np.float32))
            return np.asarray(source.resize((width, height), Image.Resampling.BICUBIC))

        if self.levels == 256 and self.shape[-1] == 3:
            return resized(image)
        return self._rounded(np.dstack([resized(plane) for plane in np.moveaxis(image, -1, 0)]))
