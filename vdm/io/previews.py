"""Pictures of measurements: lines for series, a colour map for fields, and slices for volumes."""

from typing import Any

import numpy as np

from vdm.io import images

MOST_CHANNELS = 4
_PANEL_WIDTH, _PANEL_HEIGHT = 2.4, 1.5  # in hundreds of pixels
_MISSING = "0.8"


def of_measurements(examples: np.ndarray) -> np.ndarray:
    """Returns a picture of each of [n, …, channels], with a row for each of the first channels.

    A channel has one scale in all of them. What is missing is a gap, or grey.
    """
    channels = np.moveaxis(examples, -1, 0)[:MOST_CHANNELS]
    # One figure is drawn again and again, since making it takes most of the time.
    whole = images.figure(_PANEL_WIDTH * (1 + (examples.ndim == 5)), _PANEL_HEIGHT * len(channels))
    make = _line if examples.ndim == 3 else _colour_map
    panels = zip(whole.subplots(len(channels), squeeze=False)[:, 0], channels, strict=True)
    setters = [make(axes, values[0], _limits(values)) for axes, values in panels]
    for axes in whole.axes:
        axes.tick_params(labelsize=6, length=2, pad=1)
        axes.yaxis.get_offset_text().set_fontsize(6)
    pictures = []
    for example in np.moveaxis(channels, 1, 0):
        for show, values in zip(setters, example, strict=True):
            show(values)
        pictures.append(images.drawn(whole))
        whole.set_layout_engine("none")
    return np.stack(pictures)


def _limits(values: np.ndarray) -> tuple[float, float]:
    known = values[np.isfinite(values)]
    low, high = (known.min(), known.max()) if known.size else (0, 0)
    margin = 0.03 * (high - low) or 0.01 * abs(low) or 1
    return low - margin, high + margin


def _line(axes: Any, first: np.ndarray, limits: tuple[float, float]) -> Any:
    (line,) = axes.plot(first, linewidth=1)
    axes.set(xlim=(0, max(len(first) - 1, 1)), ylim=limits)
    return line.set_ydata


def _colour_map(axes: Any, first: np.ndarray, limits: tuple[float, float]) -> Any:
    from matplotlib import colormaps

    colours, flat = colormaps["viridis"].with_extremes(bad=_MISSING), _flat(first)
    is_long = max(flat.shape) > 4 * min(flat.shape)
    options = {"interpolation": "nearest", "aspect": "auto" if is_long else "equal"}
    shown = axes.imshow(flat, colours, vmin=limits[0], vmax=limits[1], **options)
    axes.figure.colorbar(shown, ax=axes)
    axes.set_axis_off()
    return lambda values: shown.set_data(_flat(values))


def _flat(values: np.ndarray) -> np.ndarray:
    """Returns a field as it is, and a volume's three middle slices side by side."""
    if values.ndim == 2:
        return values
    slices = [values.take(length // 2, axis) for axis, length in enumerate(values.shape)]
    height = max(map(len, slices))
    padded = (np.pad(x, ((0, height - len(x)), (0, 1)), constant_values=np.nan) for x in slices)
    return np.hstack(list(padded))[:, :-1]
