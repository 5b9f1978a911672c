"""The keys that suit a budget and a set of pictures. docs/likelihood.md says what was measured."""

import math
from collections.abc import Mapping
from typing import Any

from vdm.data import windows
from vdm.data.source import Columns, Source
from vdm.tasks.common import scaling

_WIDTHS = (16, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256, 384, 512, 768, 1024)
# These sizes were measured at so many FLOPs, and all others are scaled from them.
_FLOPS, _WIDTH, _DEPTH, _BATCH_PIXELS, _RATE = 1.3e13, 40, 8, 4096, 8e-3
_EPOCHS_WITH_DROPOUT = 50

FOR_DATA = ()
ARCHITECTURE = ("model.sm_n_embd", "model.sm_n_layer")
FOR_MODEL = (
    *(*ARCHITECTURE, "model.sm_pdrop"),
    *("training.batch_size_train", "optimizer.learning_rate"),
)


def choices(
    flops: float,
    source: Source,
    splits: Mapping[str, Columns] | None,
    devices: int,
    settled: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns the keys that aren't `settled`. Without `splits`, the data is taken to be plenty.

    A pixel's cost and the number of pixels each grow as the root of the budget.
    """
    scale, area = flops / _FLOPS, math.prod(source.image_shape[:-1])
    fitting = scaling.nearest_width(_WIDTHS, _WIDTH * scale**0.18)
    width = settled.get("model.sm_n_embd", fitting)
    depth = settled.get("model.sm_n_layer", max(2 * round(_DEPTH * scale**0.14 / 2), 2))
    batch_size = _BATCH_PIXELS * scale**0.25 / area
    pixels = windows.pixels_in(splits["train"]["images"]) if splits else math.inf
    epochs = flops / (30 * max(depth, 1) * width**2) / pixels
    found = {
        "model.sm_n_embd": width,
        "model.sm_n_layer": depth,
        "model.sm_pdrop": 0.1 if epochs > _EPOCHS_WITH_DROPOUT else 0.0,
        **scaling.batch_and_rate(batch_size, devices, _RATE, width / _WIDTH),
    }
    return {name: value for name, value in found.items() if name not in settled}
