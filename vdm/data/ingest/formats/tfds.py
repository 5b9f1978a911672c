"""Records that tensorflow-datasets has prepared as array_record, which need no TensorFlow."""

import functools
from typing import Any

import numpy as np
import tensorflow_datasets as tfds


def fetch(folder: str, split: str, column: str, i: int) -> np.ndarray:
    return np.atleast_3d(records(folder, split)[i][column])


@functools.cache
def records(folder: str, split: str) -> Any:
    return tfds.builder_from_directory(folder).as_data_source(split)
