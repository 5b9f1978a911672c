"""Writes a corpus into the cache, without the held-out passages that training has too."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from vdm.data import passages
from vdm.data.stored import Draft, Summary
from vdm.data.text import END, ROW, Vocabulary
from vdm.io.logs import progress
from vdm.prepare.splitting import SPLITS
from vdm.prepare.text.splits import Spans, break_in

_BYTES_TOKENISED_TOGETHER = 2**13
# Every checkpoint has the training record. The least hashes are those that another split holds out.
_MOST_RECORDED = 2**16


def write(spans: Spans, vocabulary: Vocabulary, draft: Draft, keeps_test_whole: bool) -> Summary:
    dtype, facts = np.min_scalar_type(vocabulary.size - 1), {}
    is_found = _shared_passages(spans, keeps_test_whole)
    for split in (split for split in SPLITS if len(spans.of(split))):
        numbers, text, has_end = spans.of(split), spans.text(split), list[np.ndarray]()
        if split in is_found:
            text = _kept(text, is_found[split], has_end)
        with progress(f"Writing the {split} split", spans.size(split), "bytes") as bar:
            facts[split] = _write_split(split, text, vocabulary, dtype, draft, bar.advance)
        whole = spans.size(split) - len(numbers) + _ends_added(spans, numbers)
        facts[split] |= {"documents": len(numbers), "left_out": whole - facts[split]["read"]}
        if split == "train":
            numbers = numbers[np.argsort(spans.hashes[numbers], kind="stable")[:_MOST_RECORDED]]
        elif has_end:  # A document that has lost its end counts as part of the next.
            numbers = np.append(numbers[np.concatenate(has_end)], numbers[-1])
        np.save(draft.folder / f"{split}.documents.npy", spans.records(numbers))
    if vocabulary.file:
        with _rows(draft, "train.text", np.dtype(np.uint8)) as add:
            for piece in spans.text("train"):
                add(np.frombuffer(piece, np.uint8))
    return {"splits": facts, "dtype": dtype.name, "has_tokenizer": bool(vocabulary.file)}


def _ends_added(spans: Spans, numbers: np.ndarray) -> int:
    """Counts the spans that stop within their document, whose size therefore holds no end."""
    inner = [edge for edge, offset in spans.offsets.items() if offset]
    return int(np.isin(spans.edges[numbers + 1], inner).sum())


def _shared_passages(spans: Spans, keeps_test_whole: bool) -> dict[str, np.ndarray]:
    """Validation also loses what the test split has, which must not help to choose anything."""
    if keeps_test_whole:
        return {}
    validation, test = (passages.of(spans.text(split)) for split in ("validation", "test"))
    with progress("Looking for held-out passages in the training text"):
        found = passages.occur_in(np.concatenate([validation, test]), spans.text("train"))
    in_test = passages.occur_in(validation, spans.text("test"))
    return {"validation": found[: len(validation)] | in_test, "test": found[len(validation) :]}


def _kept(text: Iterable[bytes], is_found: np.ndarray, has_end: list[Any]) -> Iterator[bytes]:
    for values, is_kept in passages.without(text, is_found):
        has_end.append(is_kept[values == END[0]])
        yield values[is_kept].tobytes()


def _write_split(
    split: str,
    text: Iterable[bytes],
    vocabulary: Vocabulary,
    dtype: np.dtype,
    draft: Draft,
    advance: Callable[[int], None],
) -> dict[str, Any]:
    content, ends, count, read, changed = hashlib.sha256(), [np.zeros(0, int)], 0, 0, 0
    with contextlib.ExitStack() as stack:
        add_tokens = stack.enter_context(_rows(draft, f"{split}.tokens", dtype))
        if vocabulary.file:
            add_sizes = stack.enter_context(_rows(draft, f"{split}.sizes", np.dtype(np.uint16)))
        for piece in _joined(text):
            tokens = np.frombuffer(piece, np.uint8)
            if vocabulary.file:
                tokens, sizes, lost = _tokenised(piece, vocabulary)
                add_sizes(sizes)
                changed += lost
            content.update(add_tokens(tokens))
            if split != "train":
                ends.append(count + np.flatnonzero(tokens == vocabulary.size - 1))
            count, read = count + len(tokens), read + len(piece) - piece.count(END)
            advance(len(piece))
    np.save(draft.folder / f"{split}.ends.npy", np.concatenate(ends))
    return {"tokens": count, "read": read, "changed": changed, "fingerprint": content.hexdigest()}


def _joined(text: Iterable[bytes]) -> Iterator[bytes]:
    """Short documents are tokenised together, on all cores."""
    waiting = bytearray()
    for piece in text:
        waiting += piece
        if len(waiting) >= 64 * _BYTES_TOKENISED_TOGETHER:
            yield bytes(waiting)
            waiting.clear()
    yield bytes(waiting)


@contextlib.contextmanager
def _rows(draft: Draft, name: str, dtype: np.dtype) -> Iterator[Callable[[np.ndarray], bytes]]:
    """Yields a function that appends values, and returns their bytes. The last row is filled up."""
    with draft.open_rows(name, ROW * dtype.itemsize) as file:
        count = 0

        def add(values: np.ndarray) -> bytes:
            nonlocal count
            count += len(values)
            file.write(data := values.astype(dtype, copy=False).tobytes())
            return data

        yield add
        add(np.zeros(-count % ROW))


def _tokenised(text: bytes, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns the tokens, each one's bytes, and how many parts don't decode to what they were."""
    documents = [list(_parts(document)) for document in text.split(END)]
    texts = [part.decode() for parts in documents for part in parts]
    encodings = vocabulary.tokenizer.encode_batch(texts, add_special_tokens=False)
    ids = [encoding.ids for encoding in encodings]
    back = vocabulary.tokenizer.decode_batch(ids, skip_special_tokens=False)
    # Many tokenisers put a space before a text, or take one away.
    changed = sum(x.lstrip(" ") != y.lstrip(" ") for x, y in zip(texts, back, strict=True))

    tokens, sizes, each = list[int](), [np.zeros(0, int)], zip(ids, encodings, strict=True)
    for number, parts in enumerate(documents):
        if number:
            tokens.append(vocabulary.size - 1)
            sizes.append(np.zeros(1, int))
        for part, (own, encoding) in zip(parts, itertools.islice(each, len(parts)), strict=True):
            characters = np.flatnonzero(np.frombuffer(part + b" ", np.uint8) & 0xC0 != 0x80)
            stops = np.maximum.accumulate(characters[[stop for _, stop in encoding.offsets]])
            stops[-1:] = len(part)
            tokens += own
            sizes.append(np.diff(stops, prepend=0))
    return np.array(tokens), np.concatenate(sizes), changed


def _parts(document: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(document):
        stop = break_in(document, _BYTES_TOKENISED_TOGETHER, start)
        yield document[start:stop]
        start = stop
