"""The keys of `masking.decode`, which pictures' tokens and text share."""

from typing import Any

from ml_collections import ConfigDict

from vdm.config.keys import Key, Setting


def keys(order: str) -> dict[str, Key]:
    return {
        "sample.order": Setting(
            order, "Tokens are settled in this order.", choices=("confidence", "random")
        ),
        "sample.order_noise": Setting(
            4.5, "At the first step, noise of this size blurs the order of confidence.", at_least=0
        ),
        "sample.temperature": Setting(1.0, "The logits are divided by this.", above=0),
    }


def choices(sample: ConfigDict) -> dict[str, Any]:
    order_noise = sample.order_noise if sample.order == "confidence" else None
    return {"temperature": sample.temperature, "order_noise": order_noise}
