"""Training batches. Each is a function of the seed and its step, so the step is the position."""

import contextlib
import functools
from collections.abc import Iterator

import grain
import numpy as np

from vdm.data.dataset import Split
from vdm.data.source import AUGMENT_DRAWS, Columns, Source

_ORDER, _AUGMENTATION = 1, 2


@contextlib.contextmanager
def training_batches(
    source: Source,
    split: Split,
    batch_size: int,
    seed: int,
    steps: range,
    prefetch: int,
    part: slice = slice(None),
) -> Iterator[Iterator[Columns]]:
    """That `part` of each batch of `steps`, up to `prefetch` of them made ahead in a thread.

    Every epoch is a new shuffle of the whole split, and a batch may span two epochs.
    """

    # Not grain's shuffle, which takes milliseconds per index on a split of a few examples.
    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        return np.argsort(_uniforms(_ORDER, seed, epoch, len(split)), kind="stable")

    def load(step: int) -> Columns:
        epochs, places = np.divmod(step * batch_size + np.arange(batch_size)[part], len(split))
        indices = np.concatenate([order(e)[places[epochs == e]] for e in np.unique(epochs)])
        uniforms = _uniforms(_AUGMENTATION, seed, step, (batch_size, AUGMENT_DRAWS))[part]
        return split.select(source.augment(split.all_fields(indices), uniforms))

    batches = grain.MapDataset.range(steps.start, steps.stop).map(load)
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=prefetch)
    with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
        yield iterator


def _uniforms(use: int, seed: int, number: int, shape: int | tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng([use, seed, number]).random(shape)
