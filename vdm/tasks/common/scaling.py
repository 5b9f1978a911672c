"""The rules that every task's `sizing` follows, from the sizes that were measured to others."""

import math
from collections.abc import Callable, Iterable
from typing import Any


def nearest_width(
    widths: Iterable[int], wanted: float, measure: Callable[[int], float] = float
) -> int:
    return min(widths, key=lambda width: abs(math.log(measure(width) / wanted)))


def batch_and_rate(examples: float, devices: int, rate: float, widening: float) -> dict[str, Any]:
    """The batch is a power of two that the devices share. A wider network takes a lower rate."""
    batch_size = 2 ** round(math.log2(max(examples, 2)))
    return {
        "training.batch_size_train": devices * math.ceil(batch_size / devices),
        "optimizer.learning_rate": float(f"{rate / widening**0.75:.2g}"),
    }
