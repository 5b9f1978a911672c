"""Text as a task sees it: documents end to end, each with an end token, in chunks of tokens."""

import abc
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from vdm.data.columns import Lazy
from vdm.data.source import Source
from vdm.data.stored import Stored
from vdm.diffusion.masking import PADDING
from vdm.io.tokenizers import tokenizer_of

END = b"\xff"  # It is no part of any UTF-8 text.
ROW = 256  # A file of tokens is read in rows of so many.
_BETWEEN_DOCUMENTS = "\n\n"


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Bytes, or with `file` the tokens of that `tokenizer.json`. The last one ends a document."""

    file: bytes = dataclasses.field(default=b"", repr=False)

    @functools.cached_property
    def size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 2 if self.file else 256

    @functools.cached_property
    def tokenizer(self) -> Any:
        return tokenizer_of(self.file, "data.tokenizer")

    def encode(self, text: str) -> list[int]:
        if self.file:
            return self.tokenizer.encode(text, add_special_tokens=False).ids
        return list(text.encode(errors="replace"))

    def decode(self, tokens: np.ndarray) -> str:
        """A blank line stands for a document's end, and U+FFFD for bytes that are no character."""
        end, tokens = self.size - 1, tokens[tokens != PADDING]
        parts = (x[x != end].tolist() for x in np.split(tokens, np.flatnonzero(tokens == end)))
        if self.file:
            texts = (self.tokenizer.decode(part, skip_special_tokens=False) for part in parts)
            return _BETWEEN_DOCUMENTS.join(texts)
        return _BETWEEN_DOCUMENTS.join(bytes(part).decode(errors="replace") for part in parts)


class Corpus(Source):
    """A source whose examples have `tokens`, and in `bytes` how much text those stand for.

    `levels` is the vocabulary's size. A split's last chunk ends in padding.

    Attributes:
      tokenizer_bytes: The length of the vocabulary's file, which is known without that file.
    """

    is_cropped = True
    makes_validation = True
    tokenizer_bytes: int

    @property
    @abc.abstractmethod
    def vocabulary(self) -> Vocabulary: ...

    @abc.abstractmethod
    def training_text(self) -> Iterator[bytes]:
        """Yields it in pieces. Called after `load`."""

    @abc.abstractmethod
    def describe(self, split: str) -> dict[str, Any]:
        """Returns what a reader needs to know beside a figure of the split. Called after `load`."""


def chunks(stored: Stored, split: str, length: int) -> dict[str, Lazy]:
    """Returns a split's columns. In training, each chunk is moved on by a random part of itself."""
    facts = stored.summary["splits"][split]
    count, dtype = facts["tokens"], np.dtype(stored.summary["dtype"])

    def reader(name: str, dtype: Any, beyond: int) -> Any:
        rows = stored.rows(f"{split}.{name}", dtype, (ROW,))

        def read(starts: np.ndarray) -> np.ndarray:
            wanted = starts[:, None] // ROW + np.arange(-(-length // ROW) + 1)
            found = rows(wanted.clip(max=(count - 1) // ROW)).reshape(len(starts), -1)
            places = starts[:, None] % ROW + np.arange(length)
            values = np.take_along_axis(found, places, axis=1).astype(np.int32)
            return np.where(np.arange(length) < count - starts[:, None], values, beyond)

        return read

    tokens = reader("tokens", dtype, PADDING)
    sizes = reader("sizes", np.uint16, 0) if stored.summary["has_tokenizer"] else None

    def bytes_of(starts: np.ndarray) -> np.ndarray:
        return (sizes(starts) if sizes else ~np.isin(tokens(starts), (PADDING, END[0]))).sum(axis=1)

    starts = np.arange(0, count, length)
    moves = np.full(len(starts), length, np.int32)
    moves[-1] = count - starts[-1]
    shared = (np.dtype(np.int32), facts["fingerprint"], moves, stored.is_in_bucket)
    return {
        "tokens": Lazy(tokens, starts, (length,), *shared),
        "bytes": Lazy(bytes_of, starts, (), *shared),
    }
