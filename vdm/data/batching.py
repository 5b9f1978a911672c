"""Training batches. Each is a function of the seed and its step, so the step is the position."""

import contextlib
from collections.abc import Iterator

import grain
import numpy as np

from vdm.data.dataset import Split
from vdm.data.source import AUGMENT_DRAWS, Columns, Source


@contextlib.contextmanager
def training_batches(
    source: Source, split: Split, batch_size: int, seed: int, steps: range, prefetch: int
) -> Iterator[Iterator[Columns]]:
    """The batches of `steps`, up to `prefetch` of them made ahead in a thread.

    Every epoch is a new shuffle of the whole split, and a batch may span two epochs.
    """
    # Hashed, since grain adds the epoch to its seed: seeds 1 and 2 would share their orders.
    shuffle_seed = int(np.random.SeedSequence(seed).generate_state(1)[0] // 2)
    order = grain.MapDataset.range(len(split)).shuffle(shuffle_seed).repeat()

    def load(step: int) -> Columns:
        indices = np.array([order[step * batch_size + place] for place in range(batch_size)])
        uniforms = np.random.default_rng([seed, step]).random((batch_size, AUGMENT_DRAWS))
        return split.select(source.augment(split.all_fields(indices), uniforms))

    batches = grain.MapDataset.range(steps.start, steps.stop).map(load)
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=prefetch)
    with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
        yield iterator
