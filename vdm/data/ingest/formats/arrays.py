"""Named arrays of images, labels and captions, whichever files they are in."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from vdm.data.ingest.entries import (
    Entry,
    Found,
    Ignored,
    Reading,
    Skipped,
    Window,
    facts_in,
    split_in,
)
from vdm.data.ingest.formats import array_roles
from vdm.data.ingest.formats.array_files import Array
from vdm.errors import UserError

_FLOAT_WINDOWS = ((0, 1), (-1, 1), (0, 255))
_CHANNEL_COUNTS = (1, 3, 4)
_FAINTEST, _MOST_CONTRAST = 0.01, 20


def read(arrays: Sequence[Array], reading: Reading) -> Found:
    images = array_roles.images_among(arrays, reading)
    window = _window(images, reading.value_range)
    unused = {array.name: array for array in arrays}
    for array in images:
        del unused[array.name]
    companions = array_roles.Companions([*unused.values()], reading, is_alone=len(images) == 1)
    for array in images:
        is_single = _is_one_image(array, reading)
        columns = {}
        for role, column in companions.of(array, 1 if is_single else array.shape[0]).items():
            columns[role] = dataclasses.replace(column, shape=column.shape or (1,)).whole().ravel()
            unused.pop(column.name, None)
        yield from _entries(array, is_single, columns, reading, window)
    for array in unused.values():
        if len(array.shape) > 2:
            yield Skipped(array.name, "data.image_column didn't choose it", is_damaged=False)
        else:
            yield Ignored(array.name, "data.label_column or data.caption_column can name it")


def fetch(path: str, offset: int, dtype: str, shape: list[int], is_first: bool) -> np.ndarray:
    values = np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)
    return _channels_last(values, is_first)


def _entries(
    array: Array,
    is_single: bool,
    columns: Mapping[str, np.ndarray],
    reading: Reading,
    window: Window | None,
) -> Found:
    if is_single:
        array = dataclasses.replace(array, shape=(1, *array.shape))
    shape, is_first = array.shape[1:], _is_channels_first(array, reading)
    size, digits = math.prod(shape) * array.dtype.itemsize, len(str(array.shape[0]))
    folders, split = array.name.split("/")[:-1], {} if is_single else split_in(array.name)
    if window and array.dtype.kind == "f" and not reading.as_format_1:
        _require_no_collapse(array, is_first, window)
    for i, values in enumerate(image for chunk in array.chunks() for image in chunk):
        record = {role: column[i] for role, column in columns.items()}
        facts = split | facts_in(record, {role: role for role in record})
        address = array.place and (
            "array",
            str(array.place[0]),
            array.place[1] + i * size,
            array.dtype.str,
            shape,
            is_first,
        )
        name = array.name if is_single else f"{array.name}[{i:0{digits}}]"
        yield Entry(name, _channels_last(values, is_first), folders, facts, address, window)


def _require_no_collapse(array: Array, is_first: bool, window: Window) -> None:
    """All channels of a picture share one range, in which a faint one would have a level or two."""
    values = np.stack([_channels_last(x, is_first) for x in next(array.chunks())])
    known = np.ma.masked_invalid(values.reshape(-1, values.shape[-1]))
    deviations = known.std(axis=0, dtype=float).filled(0) / (window[1] - window[0])
    is_faint = (deviations > 0) & (deviations < min(_FAINTEST, deviations.max() / _MOST_CONTRAST))
    for channel in np.flatnonzero(is_faint):
        raise UserError(
            f"Channel {channel} of {array.name} varies by only {deviations[channel]:.2%} of the "
            "range that all its channels share, and would be lost in a picture's levels. Use "
            "--config=arrays, which gives each channel its own scale."
        )


def _is_one_image(array: Array, reading: Reading) -> bool:
    shape = array.shape
    if len(shape) != 3:
        return len(shape) == 2
    if reading.channel_axis != "auto":
        return shape[0 if reading.channel_axis == "first" else -1] == reading.channels > 1
    if shape[0] == reading.channels > 1 and min(shape[1:]) > max(_CHANNEL_COUNTS):
        raise UserError(
            f"{array.name} is {shape}. If that is one image, set data.channel_axis=first; if it is "
            f"{shape[0]} grey ones, set data.channels=1."
        )
    if shape[0] == shape[1] and shape[2] > 4 * shape[1]:
        raise UserError(
            f"{array.name} is {shape}. Move the axis that counts the images to the front."
        )
    return shape[-1] in _CHANNEL_COUNTS and min(shape[:2]) > max(_CHANNEL_COUNTS)


def _is_channels_first(array: Array, reading: Reading) -> bool:
    shape = array.shape[1:]
    if len(shape) == 2 or reading.channel_axis != "auto":
        return len(shape) == 3 and reading.channel_axis == "first"
    first, last = (size in (*_CHANNEL_COUNTS, reading.channels) for size in (shape[0], shape[-1]))
    if first == last:
        raise UserError(
            f"{array.name} is {array.shape}, which doesn't show where the channels are. Set "
            "data.channels, and data.channel_axis to first or last. For volumes, use "
            "--config=arrays."
        )
    return first


def _channels_last(values: np.ndarray, is_first: bool) -> np.ndarray:
    return np.moveaxis(values, 0, -1) if is_first else np.atleast_3d(values)


def _window(arrays: Sequence[Array], value_range: tuple[float, ...]) -> Window | None:
    """Returns the one usual range whose 256 levels explain every value.

    None leaves it to the type.
    """
    types = {array.dtype.name for array in arrays}
    if value_range:
        return value_range[0], value_range[1]
    if types in ({"uint8"}, {"uint16"}, {"bool"}):
        return {"uint8": (0, 255), "uint16": None, "bool": (0, 1)}[types.pop()]
    is_whole = all(array.dtype.kind in "iu" for array in arrays)
    possible: list[Window] = [(0, 255)] if is_whole else [*_FLOAT_WINDOWS]
    least, most = math.inf, -math.inf
    for array in arrays:
        slack = 0.15 if array.dtype == np.float16 else 0.01
        for chunk in array.chunks():
            values = np.unique(chunk[np.isfinite(chunk)]).astype(np.float64)
            least, most = values.min(initial=least), values.max(initial=most)
            possible = [window for window in possible if _is_on_levels(values, window, slack)]
    if len(possible) != 1:
        raise UserError(
            f"{arrays[0].name} holds {' and '.join(sorted(types))} values from {least:.4g} to "
            f"{most:.4g}, which doesn't settle their range. Say which values are black and white, "
            'as in --config.data.value_range="(0, 1)", "(-1, 1)" or "(0, 255)". If they are '
            "measurements, use --config=arrays, which keeps their units."
        )
    return possible[0]


def _is_on_levels(values: np.ndarray, window: Window, slack: float) -> bool:
    levels = (values - window[0]) * (255 / (window[1] - window[0]))
    return bool((np.abs(levels - np.rint(levels).clip(0, 255)) < slack).all())
