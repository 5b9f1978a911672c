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
from vdm.errors import UserError
from vdm.io.logs import progress
from vdm.prepare.splitting import SPLITS
from vdm.prepare.text.splits import Spans, break_in

_BYTES_TOKENISED_TOGETHER, _SHOWN = 2**13, 40
# Every checkpoint has the training record. The least hashes are those that another split holds out.
_MOST_RECORDED = 2**16


def write(spans: Spans, vocabulary: Vocabulary, draft: Draft, keeps_test_whole: bool) -> Summary:
    dtype, facts = np.min_scalar_type(vocabulary.size - 1), {}
    wholes = {split: spans.bytes_of_text(split) for split in SPLITS if len(spans.of(split))}
    if not keeps_test_whole:
        spans.drop_copies()
    is_found = _shared_passages(spans, keeps_test_whole)
    for split, whole in wholes.items():
        numbers, text, has_end = spans.of(split), spans.text(split), list[np.ndarray]()
        if split in is_found:
            text = _kept(text, is_found[split], has_end)
        with progress(f"Writing the {split} split", spans.size(split), "bytes") as bar:
            facts[split] = _write_split(split, text, vocabulary, dtype, draft, bar.advance)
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
    content, ends, count, read = hashlib.sha256(), [np.zeros(0, int)], 0, 0
    with contextlib.ExitStack() as stack:
        add_tokens = stack.enter_context(_rows(draft, f"{split}.tokens", dtype))
        if vocabulary.file:
            add_sizes = stack.enter_context(_rows(draft, f"{split}.sizes", np.dtype(np.uint16)))
        for piece in _joined(text):
            tokens = np.frombuffer(piece, np.uint8)
            if vocabulary.file:
                tokens, sizes = _tokenised(piece, vocabulary)
                add_sizes(sizes)
            content.update(add_tokens(tokens))
            if split != "train":
                ends.append(count + np.flatnonzero(tokens == vocabulary.size - 1))
            count, read = count + len(tokens), read + len(piece) - piece.count(END)
            advance(len(piece))
    np.save(draft.folder / f"{split}.ends.npy", np.concatenate(ends))
    return {"tokens": count, "read": read, "fingerprint": content.hexdigest()}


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


def _tokenised(text: bytes, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens, and each one's bytes."""
    documents = [list(_parts(document)) for document in text.split(END)]
    texts = [part.decode() for parts in documents for part in parts]
    encodings = vocabulary.tokenizer.encode_batch(texts, add_special_tokens=False)
    ids = [encoding.ids for encoding in encodings]
    back = vocabulary.tokenizer.decode_batch(ids, skip_special_tokens=False)
    for given, got in zip(texts, back, strict=True):
        _require_unchanged(given.lstrip(" "), got.lstrip(" "))  # Many add a space, or take one.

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
    return np.array(tokens), np.concatenate(sizes)


def _require_unchanged(given: str, got: str) -> None:
    if given != got:
        same = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, given, got)))
        start = max(same - _SHOWN // 2, 0)
        raise UserError(
            f"data.tokenizer turns {given[start:][:_SHOWN]!r} into {got[start:][:_SHOWN]!r}. What "
            "it loses would cost no bits, and bits per byte would be no bound. Use bytes, or a "
            "byte-level tokeniser such as GPT-2's."
        )


def _parts(document: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(document):
        stop = break_in(document, _BYTES_TOKENISED_TOGETHER, start)
        yield document[start:stop]
        start = stop
