"""Finds the passages of one text that also occur in another (Lee et al. 2022).

The other text passes by once and is never held, so the time is linear and the memory small.
"""

from collections.abc import Iterable, Iterator

import numpy as np

LENGTH = 64  # A passage has so many bytes.
STRIDE = 16  # Of the text that is looked for, a passage begins at every so many bytes.
_BYTES_AT_ONCE = 2**15  # Their hashes stay in the processor's cache.
_ODD = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93)
_LEAST_FILTER_BITS, _MOST_FILTER_BITS = 16, 27


def of(text: Iterable[bytes]) -> np.ndarray:
    """Returns the hash of every `STRIDE`th passage of a text, which comes in any pieces."""
    found, done = [np.zeros(0, np.uint64)], 0
    for hashes in _every(text):
        found.append(hashes[-done % STRIDE :: STRIDE].copy())
        done += len(hashes)
    return np.concatenate(found)


def occur_in(passages: np.ndarray, text: Iterable[bytes]) -> np.ndarray:
    """Says for each of those hashes whether its passage is anywhere in the text."""
    if not len(passages):
        return np.zeros(0, bool)
    known = np.unique(passages)
    # A table of the leading bits spares most of the searches.
    bits = int(np.clip(len(known).bit_length() + 5, _LEAST_FILTER_BITS, _MOST_FILTER_BITS))
    may_be_known, is_found = np.zeros(2**bits, bool), np.zeros(len(known), bool)
    may_be_known[known >> 64 - bits] = True
    for hashes in _every(text):
        hashes = np.sort(hashes[may_be_known.take((hashes >> 64 - bits).view(np.int64))])
        places = known.searchsorted(hashes).clip(max=len(known) - 1)
        is_found[places[known[places] == hashes]] = True
    return np.isin(passages, known[is_found])


def without(text: Iterable[bytes], is_found: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each piece of the text, with a mask of the bytes that no found passage touches.

    What two texts share may reach up to a stride beyond those passages, so that goes too. The
    pieces must hold whole characters, and the masks keep those whole.
    """
    strides, done = LENGTH // STRIDE + 2, 0
    # Entry i is of the stride before passage i.
    is_cut = np.convolve(np.append(is_found, False), np.ones(strides, bool))
    for piece in text:
        values, places = np.frombuffer(piece, np.uint8), np.arange(len(piece))
        first_bytes = np.maximum.accumulate(np.where(values & 0xC0 == 0x80, 0, places))
        yield values, ~is_cut[(done + first_bytes) // STRIDE + 1]
        done += len(piece)


def _every(text: Iterable[bytes]) -> Iterator[np.ndarray]:
    rest = b""
    for piece in text:
        for start in range(0, len(piece), _BYTES_AT_ONCE):
            data = rest + piece[start : start + _BYTES_AT_ONCE]
            rest = data[1 - LENGTH :]
            if len(data) >= LENGTH:
                yield _hashes(data)


def _hashes(data: bytes) -> np.ndarray:
    """Each round joins the hashes of two halves, from 8 bytes up to 64."""
    hashes = np.ndarray(len(data) - 7, "<u8", data, strides=(1,)) * _ODD[0]
    hashes ^= hashes >> 29  # A product carries a difference only to higher bits.
    for half, odd in zip((8, 16, 32), _ODD[1:], strict=True):
        joined = hashes[:-half] * odd
        joined += hashes[half:]
        hashes = joined
    return hashes
