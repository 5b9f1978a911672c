"""The keys that suit a budget and a set of pictures. docs/pictures.md says what was measured."""

import math
from collections.abc import Mapping
from typing import Any

from vdm.data.dataset import size_for
from vdm.data.source import Columns, Source
from vdm.tasks.common import scaling
from vdm.tasks.task import require_pictures

_AUTOENCODER, _ITS_FACTOR, _SMALLEST_ENCODED = "hf://stabilityai/sd-vae-ft-mse", 8, 128
_WIDTHS = (32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536)
_VALIDATION_SHARE = 0.1
_EPOCHS_AUGMENTED, _EPOCHS_WITH_DROPOUT = 20, 100

FOR_DATA = (
    *("data.validation_size", "model.conditions", "model.classes"),
    *("sample.guidance", "training.eval_shuffled"),
)
ARCHITECTURE = ("model.autoencoder", "model.width", "model.depth", "model.patch_size")
FOR_MODEL = (
    *(*ARCHITECTURE, "model.augmentation", "model.dropout"),
    *("training.batch_size_train", "optimizer.learning_rate"),
)


def choices(
    flops: float,
    source: Source,
    splits: Mapping[str, Columns] | None,
    devices: int,
    settled: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns the keys that aren't `settled`. Without `splits`, the data is taken to be plenty."""
    require_pictures(source, "Choosing a model for training.budget")
    found = _for_data(splits, settled) if splits else {}
    examples = len(splits["train"]["images"]) if splits else math.inf
    found |= _for_model(flops, source.image_shape, examples, devices, settled)
    return {name: value for name, value in found.items() if name not in settled}


def _for_data(splits: Mapping[str, Columns], settled: Mapping[str, Any]) -> dict[str, Any]:
    train, count = splits["train"], len(splits["train"]["images"])
    classes = max(int(x["labels"][:].max()) + 1 if "labels" in x else 0 for x in splits.values())
    has = {"text": "captions" in train, "class": classes > 1}
    found = tuple(kind for kind in has if has[kind])
    conditions = settled.get("model.conditions", found)
    size = 0 if "validation" in splits else size_for(count, _VALIDATION_SHARE)
    return {
        "data.validation_size": size,
        "model.conditions": conditions,
        "model.classes": classes if "class" in conditions else 0,
        "sample.guidance": 2.0 if conditions and settled["model.condition_drop"] else 1.0,
        "training.eval_shuffled": bool(conditions and size),
    }


def _for_model(
    flops: float, shape: tuple[int, ...], examples: float, devices: int, settled: Mapping[str, Any]
) -> dict[str, Any]:
    """An example's cost and the number of examples each grow as the root of the budget."""
    is_large = min(shape[:2]) >= _SMALLEST_ENCODED and shape[2] == 3
    is_encoded = is_large and not any(length % _ITS_FACTOR for length in shape[:2])
    autoencoder = settled.get("model.autoencoder", _AUTOENCODER if is_encoded else "")
    side = math.sqrt(shape[0] * shape[1]) / (_ITS_FACTOR if autoencoder else 1)

    def depth(width: int) -> int:
        return settled.get("model.depth", round(3 * (width / 64) ** 0.75))

    def patch_size(width: int) -> int:
        across = 8 if width < 256 else 16 if width < 1024 else 32
        return settled.get("model.patch_size", 2 ** max(round(math.log2(side / across)), 0))

    def cost(width: int) -> float:
        tokens = (side / patch_size(width)) ** 2
        return 3 * tokens * max(depth(width), 1) * width * (24 * width + 4 * tokens)

    fitting = scaling.nearest_width(_WIDTHS, 22 * flops**0.5, cost)
    width = settled.get("model.width") or fitting
    batch_size = max(16 * (flops / 1e13) ** 0.28, 8)
    epochs = flops / cost(width) / examples
    return {
        "model.autoencoder": autoencoder,
        "model.width": width,
        "model.depth": depth(width),
        "model.patch_size": patch_size(width),
        "model.augmentation": 0.12 if epochs > _EPOCHS_AUGMENTED else 0.0,
        "model.dropout": 0.1 if epochs > _EPOCHS_WITH_DROPOUT else 0.0,
        **scaling.batch_and_rate(batch_size, devices, 3e-3, width / 64),
    }
