"""From prompts to the tokens that a sampler fills in."""

from collections.abc import Iterable

import numpy as np
from ml_collections import ConfigDict

from vdm.data.text import Vocabulary
from vdm.diffusion.masking import PADDING

GAP = "…"


def to_fill(
    prompts: Iterable[str], vocabulary: Vocabulary, sample: ConfigDict, length: int, hop: int
) -> np.ndarray:
    """Returns a row for each prompt, padded so that windows of that length and hop cover it."""
    rows = [_row(prompt, vocabulary, sample, length) for prompt in prompts]
    beyond = max(max(map(len, rows)) - length, 0)
    tokens = np.full((len(rows), length + beyond + -beyond % hop), PADDING, np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    return tokens


def _row(prompt: str, vocabulary: Vocabulary, sample: ConfigDict, length: int) -> list[int]:
    row, *rest = map(vocabulary.encode, prompt.split(GAP))
    mask = [vocabulary.size]
    for known in rest:
        row += mask * sample.gap_length + known
    usual = 0 if rest else max(length - len(row), length // 2, 1)
    return row + mask * (sample.length or usual)
