"""The keys that suit a budget and a corpus. docs/text.md says what was measured."""

import math
from collections.abc import Mapping
from typing import Any

from vdm.data.source import Columns, Source
from vdm.tasks.common import scaling

_WIDTHS = (32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
# These sizes were measured at so many FLOPs, and all others are scaled from them.
_FLOPS, _WIDTH, _DEPTH, _BATCH_TOKENS, _RATE, _NGRAMS = 2e13, 96, 12, 2048, 5e-3, 2**15
# Beyond this budget the run is on accelerators, which would wait for the n-grams' many small steps.
_MOST_FLOPS_WITH_NGRAMS, _MOST_NGRAMS, _TOKENS_FOR_AN_NGRAM = 1e15, 2**16, 100
_EPOCHS_WITH_DROPOUT, _LEAST_FLOPS_WITH_ATTENTION = 4, 1e14

# These are shares of the run. With n-grams, evaluating a token costs nearly what training does.
INTERVALS = {"training.steps_per_eval": 0.25, "training.steps_per_sample": 0.5}
FOR_DATA = ()
ARCHITECTURE = ("model.width", "model.depth", "model.attention_every", "model.ngrams")
FOR_MODEL = (*ARCHITECTURE, "model.dropout", "training.batch_size_train", "optimizer.learning_rate")


def choices(
    flops: float,
    source: Source,
    splits: Mapping[str, Columns] | None,
    devices: int,
    settled: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns the keys that aren't `settled`. Without `splits`, the text is taken to be plenty.

    A token's cost and the number of tokens each grow as the root of the budget.
    """
    scale, length = flops / _FLOPS, source.image_shape[0]
    tokens = len(splits["train"]["tokens"]) * length if splits else math.inf
    fitting = scaling.nearest_width(_WIDTHS, _WIDTH * scale**0.19)
    width = settled.get("model.width", fitting)
    depth = settled.get("model.depth", max(2 * round(_DEPTH * scale**0.12 / 2), 2))
    batch_size = _BATCH_TOKENS * scale**0.3 / length
    ngrams = min(_NGRAMS * scale**0.5, _MOST_NGRAMS, tokens / _TOKENS_FOR_AN_NGRAM)
    epochs = flops / (6 * width * (3 * depth * width + 2 * source.levels)) / tokens
    found = {
        "model.width": width,
        "model.depth": depth,
        "model.attention_every": 0 if flops < _LEAST_FLOPS_WITH_ATTENTION else 4,
        "model.ngrams": 256 * math.ceil(ngrams / 256) if flops < _MOST_FLOPS_WITH_NGRAMS else 0,
        "model.dropout": 0.1 if epochs > _EPOCHS_WITH_DROPOUT else 0.0,
        **scaling.batch_and_rate(batch_size, devices, _RATE, width / _WIDTH),
    }
    return {name: value for name, value in found.items() if name not in settled}
