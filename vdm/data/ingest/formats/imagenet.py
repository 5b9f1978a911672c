"""Tells apart the two data sets that go by the name of downsampled ImageNet.

That of van den Oord et al. (2016) is tars of PNG files. That of Chrabaszcz et al. (2017) is `.npz`
files of flattened planes, and is easier by about 0.26 bits/dim. VDM's figures are for the first.
"""

import dataclasses
import math
import re
from collections.abc import Sequence

from vdm.data.ingest.formats.array_files import Array

OORD, CHRABASZCZ = "ImageNet-{} of van den Oord et al.", "ImageNet-{} of Chrabaszcz et al."


def name_of_archive(file_name: str) -> str | None:
    match = re.search(r"(?:^|/)(?:train|valid)_(32|64)x\1\.tar", file_name)
    return match and OORD.format(match[1])


def unflattened(arrays: Sequence[Array]) -> tuple[list[Array], str | None]:
    """Returns the arrays with Chrabaszcz et al.'s images in their shape, and its name if they are
    that."""
    result, name = [], None
    for array in arrays:
        side = math.isqrt(array.shape[-1] // 3) if len(array.shape) == 2 else 0
        is_theirs = re.search(r"(train_data_batch_\d+|val_data)\.npz:data$", array.name)
        if is_theirs and side and array.shape[1] == 3 * side**2:
            array = dataclasses.replace(array, shape=(array.shape[0], 3, side, side))
            name = CHRABASZCZ.format(side)
        result.append(array)
    return result, name
