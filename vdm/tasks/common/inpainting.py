"""The inputs of img2img and inpainting: images to start from, and masks that say where to draw."""

from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from vdm.data import pictures
from vdm.errors import UserError
from vdm.nets.features import to_patches
from vdm.tasks.task import SampleRequest

_MASK_LEVELS = 256


def sample_request(
    sample: ConfigDict, inputs: dict[str, Any], shape: tuple[int, int, int], levels: int
) -> SampleRequest:
    """Returns a request with the fields `image` and `mask`, if they are given."""
    found, kinds = (
        SampleRequest(),
        {"image": (shape, levels), "mask": ((*shape[:2], 1), _MASK_LEVELS)},
    )
    for name, (own_shape, own_levels) in kinds.items():
        if (given := inputs.get(name, sample[name] or None)) is not None:
            is_boolean = isinstance(given, np.ndarray) and given.dtype == bool
            given = given * (own_levels - 1) if is_boolean else given
            names, images = pictures.read(
                given, own_shape, own_levels, f"sample.{name}", name == "mask"
            )
            found |= SampleRequest({name: images}, {name: names})
    count, masks = (len(found.fields.get(name, ())) for name in kinds)
    if bool(count) != bool(masks or sample.get("strength", 1) < 1):
        other = "a sample.strength below 1, or with " * ("strength" in sample)
        raise UserError(
            f"A picture to start from (--input, or sample.image) goes with {other}a sample.mask. "
            "Give both, or neither."
        )
    if masks not in (0, 1, count):
        raise UserError(f"sample.mask has {masks} masks for {count} pictures.")
    return found


def is_white(mask: jax.Array) -> jax.Array:
    return mask >= _MASK_LEVELS // 2


def is_open(mask: jax.Array, factor: int) -> jax.Array:
    """Says for each square of `factor` pixels a side whether any of them is to be drawn."""
    return to_patches(is_white(mask), factor).any(axis=-1, keepdims=True)
