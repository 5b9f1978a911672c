"""Gives the baseline of docs/text.md: interpolated Kneser-Ney n-grams, in seconds.

They are scored on the very chunks that `--config=text` holds out, each without its context.
"""

import argparse

import numpy as np
import pandas as pd
from _commands import config_of

import vdm
from studies import print_table

_DISCOUNT, _CHOICES = 0.75, 256


def kneser_ney(train: np.ndarray, chunks: np.ndarray, order: int) -> float:
    """Returns the bits of all the chunks (Chen and Goodman 1999). An n-gram is one 64-bit word."""
    chance = np.full(chunks.shape, 1 / _CHOICES)
    bits = np.zeros(chunks.shape)
    for length in range(1, order + 1):
        own = _grams(chunks, length)
        plain = pd.Series(_grams(train, length)).value_counts()
        # Where a longer context is at hand, an n-gram counts once for each token before it.
        first = _interpolated(plain, own, chance[:, length - 1 :])
        bits[:, length - 1 :] = -np.log2(first)
        if length < order:
            suffixes = pd.unique(_grams(train, length + 1)) % np.uint64(_CHOICES**length)
            continued = pd.Series(suffixes).value_counts()
            chance[:, length - 1 :] = _interpolated(continued, own, chance[:, length - 1 :])
    return float(bits[chunks >= 0].sum())


def _grams(tokens: np.ndarray, length: int) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(tokens.astype(np.uint8), length, axis=-1)
    return windows @ np.uint64(_CHOICES) ** np.arange(length, dtype=np.uint64)[::-1]


def _interpolated(counts: pd.Series, grams: np.ndarray, shorter: np.ndarray) -> np.ndarray:
    contexts = counts.groupby(counts.index // _CHOICES).agg(["sum", "size"])
    total, kinds = contexts.reindex(grams.ravel() // _CHOICES, fill_value=0).to_numpy().T
    own = counts.reindex(grams.ravel(), fill_value=0).to_numpy()
    mass = np.maximum(own - _DISCOUNT, 0) + _DISCOUNT * kinds * shorter.ravel()
    return np.where(total, mass / np.maximum(total, 1), shorter.ravel()).reshape(grams.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the text, as data.path")
    splits = vdm.Experiment(
        config_of("text", {"data.path": parser.parse_args().path})
    ).dataset.splits
    train, rows = splits["train"][:]["tokens"].ravel(), []
    held_out = {name: split[:] for name, split in splits.items() if name != "train"}
    for order in (5, 8):
        each = (
            kneser_ney(train[train >= 0], x["tokens"], order) / x["bytes"].sum()
            for x in held_out.values()
        )
        rows.append((f"Kneser-Ney {order}-grams", *(f"{bits:.3f}" for bits in each)))
    print_table(("bits/byte", *held_out), *rows)
