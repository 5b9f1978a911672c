"""The mean and the deviation of each channel, fitted once to training examples."""

from collections.abc import Callable

import numpy as np

from vdm.data.dataset import Split
from vdm.data.source import Columns

_EXAMPLES, _AT_ONCE = 2048, 8
# Below this deviation a channel is constant, as the colour of grey meshes is, and isn't scaled.
_CONSTANT = 1e-4


def fitted(train: Split, values_of: Callable[[Columns], np.ndarray]) -> dict[str, np.ndarray]:
    """Returns each channel's mean and scale. `values_of` gives a batch's [any, channels]."""
    chosen, count, total, squares = train.shuffled(_EXAMPLES), 0, np.zeros(()), np.zeros(())
    for start in range(0, len(chosen), _AT_ONCE):
        values = np.asarray(values_of(chosen[start : start + _AT_ONCE]), float)
        count += len(values)
        total, squares = total + values.sum(axis=0), squares + np.square(values).sum(axis=0)
    mean = total / count
    variance = squares / count - mean**2
    scale = np.sqrt(np.where(variance < _CONSTANT**2, 1, variance))
    return {"mean": mean.astype(np.float32), "scale": scale.astype(np.float32)}
