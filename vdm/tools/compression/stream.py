"""Many pictures on one stack.

The first draws need bits that are already there, and the file must hold those. So the first piece
is stored as a WebP, whose bytes serve as most of them. Below lie pseudo-random words that a decoder
knows, and only as many of those are stored as were drawn. Pieces are coded in batches that grow as
the stack can pay for their draws.
"""

import io
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from vdm.io.images import to_pillow
from vdm.io.logs import Progress, progress
from vdm.tools.compression.chain import Chain
from vdm.tools.compression.pieces import Batch, Cutter, Piece
from vdm.tools.compression.stack import OutOfRangeError, Stack, noise

_SPARE_WORDS, _MARGIN = 256, 1.2
_MOST_VALUES = 2**23  # A batch of so many takes about 1.5 GB.


class Stream(NamedTuple):
    """The coded pictures of a compressed file.

    Attributes:
      words: The stack, without the `untouched` pseudo-random words at its bottom.
      primer_bytes: The length of the first piece's WebP, or 0 if the model coded that too.
      batches: The room of each batch in turn, as `Cutter.take` counts it.
    """

    words: np.ndarray
    untouched: int
    primer_bytes: int
    batches: list[int]

    def can_pay_for_batches(self, values: int) -> bool:
        """Whether the stream is long enough for its batches, as every real stream is.

        A forged header therefore can't ask for more memory than its file takes.
        """
        return (max(self.batches) - 1) * values <= 32 * len(self.words)

    def pieces(self, sizes: Sequence[Sequence[int]], window: Sequence[int]) -> list[list[Piece]]:
        """Returns the WebP's piece if there is one, and then each batch's pieces."""
        cutter = Cutter(sizes, window)
        found = [cutter.take(room) for room in [1] * bool(self.primer_bytes) + self.batches]
        is_sound = cutter.is_done and all(found) and self.can_pay_for_batches(math.prod(window))
        if not is_sound or (self.primer_bytes and len(found[0]) > 1):
            raise OutOfRangeError
        return found


def encode(
    chain: Chain, pictures: Sequence[np.ndarray], window: Sequence[int]
) -> tuple[Stream, int]:
    """Returns the stream, and the bits by which the model's pieces made the stack grow."""
    values, cutter = math.prod(window), Cutter([x.shape[:2] for x in pictures], window)
    primer, total = _primer(pictures, window), sum(x.size for x in pictures)
    if primer:
        total -= cutter.take(1)[0].of(pictures).size
    base = _base(values, primer)
    stack, batches = Stack(base), list[int]()
    words_per_window = _MARGIN * chain.initial_bits * values / 32
    with progress("Compressing", total * _steps(chain), "values") as bar:
        while not cutter.is_done:
            affordable = (len(stack) - _floor(values)) / words_per_window
            room = max(int(min(affordable, _MOST_VALUES / values)), 1)
            batch = Batch(cutter.take(room), window, chain.decoder)
            chain.begin_batch(len(batches), batch)
            chain.encode(stack, batch.levels(pictures), _advancing(bar, batch.values))
            batches.append(room)
    words = stack.words()
    shared = min(_floor(values), len(words))
    untouched = int(np.argmin(np.append(words[:shared] == base[:shared], False)))
    return Stream(words[untouched:], untouched, len(primer), batches), 32 * (len(words) - len(base))


def decode(
    chain: Chain, stream: Stream, sizes: Sequence[Sequence[int]], window: Sequence[int], title: str
) -> list[np.ndarray]:
    """Raises `OutOfRangeError` unless the stack ends as it began."""
    values, batches = math.prod(window), stream.pieces(sizes, window)
    floor, top = _floor(values), -(-stream.primer_bytes // 4)
    if stream.untouched > floor or stream.primer_bytes >= values:
        raise OutOfRangeError
    stack = Stack(np.concatenate([noise(floor)[: stream.untouched], stream.words]))
    pictures = [np.zeros((*size, window[2]), np.uint16) for size in sizes]
    primed = batches.pop(0)[0].of(pictures) if stream.primer_bytes else np.zeros(0)
    total = sum(x.size for x in pictures) - primed.size
    with progress(title, total * _steps(chain), "values") as bar:
        for number, pieces in reversed(list(enumerate(batches))):
            chain.begin_batch(number, batch := Batch(pieces, window, chain.decoder))
            batch.paste(chain.decode(stack, _advancing(bar, batch.values)), pictures)
            if len(stack) < stream.untouched:
                raise OutOfRangeError
    if len(words := stack.words()) != floor + top + 1:
        raise OutOfRangeError
    primer = (words[:-1] ^ noise(floor + top))[floor:].astype("<u4").tobytes()
    primer = primer[: stream.primer_bytes]
    if not np.array_equal(words, _base(values, primer)):
        raise OutOfRangeError
    if primer:
        if (first := _from_webp(primer, primed.shape)) is None:
            raise OutOfRangeError
        primed[:] = first
    return pictures


def _primer(pictures: Sequence[np.ndarray], window: Sequence[int]) -> bytes:
    """Returns the first piece as WebP, unless that gains nothing or leaves the model nothing."""
    cutter = Cutter([x.shape[:2] for x in pictures], window)
    first, *others = (piece.of(pictures) for piece in cutter.take(1))
    if others or cutter.is_done or first.shape[-1] not in (1, 3) or first.max() > 255:
        return b""
    data = to_webp(first.astype(np.uint8))
    return data if len(data) < first.size else b""


def _base(values: int, primer: bytes) -> np.ndarray:
    """Returns the first stack. The WebP is scrambled, so that its header too is random bits."""
    own = np.frombuffer(primer + bytes(-len(primer) % 4), "<u4")
    words = np.append(np.zeros(_floor(values), np.uint32), own)
    return np.append(words ^ noise(len(words)), np.uint32(1))


def _floor(values: int) -> int:
    """Returns more words than the draws for one window can take."""
    return values + _SPARE_WORDS


def _steps(chain: Chain) -> int:
    return len(chain.gammas) - 1


def _advancing(bar: Progress, size: int) -> Callable[[], None]:
    return lambda: bar.advance(size)


def to_webp(pixels: np.ndarray) -> bytes:
    """Returns [height, width, channels] bytes as a lossless WebP."""
    buffer = io.BytesIO()
    # A quality of 100 tries every setting, and is very slow.
    to_pillow(pixels).save(buffer, "WEBP", lossless=True, exact=True, quality=90, method=6)
    return buffer.getvalue()


def _from_webp(data: bytes, shape: tuple[int, ...]) -> np.ndarray | None:
    """Returns the pixels, or None unless it is a grey or colour WebP of that size."""
    try:
        image = Image.open(io.BytesIO(data), formats=["WEBP"])
        is_right = image.size == (shape[1], shape[0]) and shape[2] in (1, 3)
        return np.asarray(image)[..., : shape[2]] if is_right else None
    except (UnidentifiedImageError, OSError, Image.DecompressionBombError):
        return None
