"""An ANS stack that codes whole numbers under normal distributions.

`draw` and `give_back` undo each other, and so do `push` and `pop`. The coder gives every symbol
a least probability, so a draw from a wide alphabet would be wild now and then. So symbols are
offsets within a window around the mean, and a pushed value beyond it follows an escape.
"""

import functools
import hashlib
import math

import constriction
import numpy as np

_MODELS = constriction.stream.model
_WINDOW_DEVIATIONS = 8
_ESCAPE_SHIFTS, _PIECE = np.array([0, 16, 32]), 2**16
_FARTHEST = 2**45  # of a mean from zero, so that an escape holds any offset


class OutOfRangeError(Exception):
    """What is to be coded can't have come from this model."""


class Stack:
    def __init__(self, words: np.ndarray) -> None:
        """The last of the 32-bit `words` is the top, and isn't zero."""
        self._coder = constriction.stream.stack.AnsCoder(words.astype(np.uint32))

    def __len__(self) -> int:
        return self._coder.num_words()

    def words(self) -> np.ndarray:
        return self._coder.get_compressed()

    def draw(self, mean: np.ndarray, deviation: float) -> np.ndarray:
        """Returns a sample, whose random bits come off the stack."""
        normal = _Normal(mean, deviation)
        self._scramble(len(mean) * entropy(deviation))
        return normal.centre + self._coder.decode(*normal.model)

    def give_back(self, values: np.ndarray, mean: np.ndarray, deviation: float) -> None:
        normal = _Normal(mean, deviation)
        offsets = values - normal.centre
        if np.abs(offsets).max() > normal.reach:
            raise OutOfRangeError
        self._coder.encode_reverse(offsets.astype(np.int32), *normal.model)
        self._scramble(len(mean) * entropy(deviation))

    def push(self, values: np.ndarray, mean: np.ndarray, deviation: np.ndarray | float) -> None:
        normal = _Normal(mean, deviation)
        offsets = values - normal.centre
        symbols = offsets.clip(-normal.reach, normal.reach).astype(np.int32)
        self._push_plain(np.abs(offsets[np.abs(symbols) == normal.reach]))
        self._coder.encode_reverse(symbols, *normal.model)

    def pop(self, mean: np.ndarray, deviation: np.ndarray | float) -> np.ndarray:
        normal = _Normal(mean, deviation)
        offsets = self._coder.decode(*normal.model).astype(np.int64)
        is_far = np.abs(offsets) == normal.reach
        offsets[is_far] = np.sign(offsets[is_far]) * self._pop_plain(is_far.sum())
        return normal.centre + offsets

    def push_among(self, values: np.ndarray, first: np.ndarray, weights: np.ndarray) -> None:
        """Pushes values under categorical distributions.

        Each value has a row of `weights`, for its `first` candidate and those after it.
        """
        offsets, escape = values - first, weights.shape[1]
        is_far = (offsets < 0) | (offsets >= escape)
        self._push_plain(values[is_far])
        symbols = np.where(is_far, escape, offsets).astype(np.int32)
        self._coder.encode_reverse(symbols, *_categorical(weights))

    def pop_among(self, first: np.ndarray, weights: np.ndarray) -> np.ndarray:
        offsets = self._coder.decode(*_categorical(weights))
        values, is_far = first + offsets, offsets == weights.shape[1]
        values[is_far] = self._pop_plain(is_far.sum())
        return values

    def _scramble(self, bits: float) -> None:
        """Scrambles the top `bits` of the stack, or unscrambles them, since it is its own inverse.

        What was pushed under a poor model is not random enough for a draw.
        """
        count, even = int(bits) // 16, _MODELS.Uniform(_PIECE)
        pieces = self._coder.decode(even, count) ^ (noise(count) % _PIECE).astype(np.int32)
        self._coder.encode_reverse(pieces, even)

    def _push_plain(self, values: np.ndarray) -> None:
        pieces = (values.astype(np.int64)[:, None] >> _ESCAPE_SHIFTS) % _PIECE
        self._coder.encode_reverse(pieces.ravel().astype(np.int32), _MODELS.Uniform(_PIECE))

    def _pop_plain(self, count: int) -> np.ndarray:
        pieces = self._coder.decode(_MODELS.Uniform(_PIECE), count * len(_ESCAPE_SHIFTS))
        return (pieces.reshape(-1, len(_ESCAPE_SHIFTS)).astype(np.int64) << _ESCAPE_SHIFTS).sum(1)


@functools.lru_cache(maxsize=16)
def noise(count: int) -> np.ndarray:
    """Returns pseudo-random words, the same everywhere."""
    return np.frombuffer(hashlib.shake_256(b"vdm").digest(4 * count), "<u4")


def entropy(deviation: float) -> float:
    """Returns the bits of one draw."""
    return math.log2(math.sqrt(2 * math.pi * math.e) * deviation)


def window(deviation: float) -> int:
    """Returns how many symbols a coded normal distribution has on either side of its mean."""
    return math.ceil(_WINDOW_DEVIATIONS * deviation) + 2


class _Normal:
    def __init__(self, mean: np.ndarray, deviation: np.ndarray | float) -> None:
        if not np.abs(mean).max() < _FARTHEST:
            raise OutOfRangeError
        centre, self.reach = np.rint(mean), window(float(np.max(deviation)))
        self.centre = centre.astype(np.int64)
        # Rounding adds a twelfth to the variance, which over many steps would add up.
        unrounded = np.full(len(mean), np.sqrt(deviation * deviation - 1 / 12))
        self.model = (_MODELS.QuantizedGaussian(-self.reach, self.reach), mean - centre, unrounded)


def _categorical(weights: np.ndarray) -> tuple[object, np.ndarray]:
    """Returns a categorical model, with an escape symbol that comes last and is least likely."""
    return _MODELS.Categorical(perfect=False), np.pad(weights, ((0, 0), (0, 1)))
