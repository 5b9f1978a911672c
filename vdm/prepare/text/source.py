"""The sources `text`, for the user's own files, and `text8`."""

import codecs
import collections
import functools
import hashlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vdm.data import dataset, signatures, text
from vdm.data.cache import Cache
from vdm.data.columns import Lazy
from vdm.data.stored import Draft, Stored, Summary
from vdm.errors import UserError
from vdm.io.logs import log, progress
from vdm.prepare import folders, splitting
from vdm.prepare.entries import warn_of
from vdm.prepare.fetching import local_path, read_downloaded
from vdm.prepare.rules import Rules
from vdm.prepare.text import writing
from vdm.prepare.text.documents import Reader
from vdm.prepare.text.splits import Spans, Spool
from vdm.pretrained.hub import Repository

_TEXT8_URL = "http://mattmahoney.net/dc/text8.zip"
_TEXT8_SHA256 = "a6640522afe85d1963ad56c05b0ede0a0c000dddc9671758a6cc09b7a38e5232"
_TEXT8_BYTES, _ROWS_AT_ONCE = 10**8, 2**12
_READING_KEYS = ("encoding", "text_column", "use_splits", "test_share", "validation_share")


class TextFiles(text.Corpus):
    """Unless the config has a `layout`, the tokeniser is read to fill it in. So a stored config
    needs no file."""

    def __init__(self, data: ConfigDict, rules: Rules) -> None:
        self._data, self._cache = data, Cache.of(data)
        self._layout = data.layout.to_dict() or self._layout_of(self.vocabulary)
        self.found = {"data.layout": self._layout}
        if data.tokenizer and (path := Path(data.tokenizer).expanduser()).exists():
            self.found["data.tokenizer"] = str(path.absolute())
        self.image_shape, self.levels = (data.chunk_length, 1), self._layout["tokens"]
        self.tokenizer_bytes = self._layout["tokenizer_bytes"]
        try:
            self._encoding = codecs.lookup(data.get("encoding", "utf-8")).name
        except LookupError as error:
            raise UserError(f"data.encoding is {data.encoding}, which is unknown.") from error

    @property
    def description(self) -> str:
        return f"the text in {Path(self._data.path).name}"

    @functools.cached_property
    def vocabulary(self) -> text.Vocabulary:
        if not (name := self._data.tokenizer):
            return text.Vocabulary()
        if not (file := Path(name).expanduser()).is_file():
            if name.endswith(".json"):
                raise UserError(f"data.tokenizer is {name}, which doesn't exist.")
            file = Repository(name, "data.tokenizer").file("tokenizer.json")
        if not (content := file.read_bytes()):
            raise UserError(f"data.tokenizer is {name}, which is empty.")
        return text.Vocabulary(content)

    def load(self) -> Mapping[str, Any]:
        data, paths = self._data, self._paths()
        if self._layout != self._layout_of(self.vocabulary):
            raise UserError("data.tokenizer isn't the one that this model was made for.")
        version = " ".join(folders.signature(path, key) for key, path in paths.items())
        how = [data.get(name) for name in (*_READING_KEYS, "validation_size", "chunk_length")]
        subject = (data.dataset, [str(x.resolve()) for x in paths.values()], how, self._layout)
        write = functools.partial(self._write, paths)
        with self._cache.entry("prepared", subject, write, version) as stored:
            self._summary = stored.summary
            name = "train.text" if self.vocabulary.file else "train.tokens"
            self._training_rows = stored.rows(name, np.uint8, (text.ROW,))
            self._report()
            splits = (split for split, x in self._summary["splits"].items() if x["read"])
            return {split: self._columns(stored, split) for split in splits}

    def facts(self) -> Mapping[str, Any]:
        shown = {"documents": "documents", "bytes": "read", "tokens": "tokens"}
        shown["bytes_left_out"] = "left_out"
        splits = self._summary["splits"]
        counts = {name: {split: splits[split][x] for split in splits} for name, x in shown.items()}
        return counts | {"ignored": self._summary["ignored"]}

    def describe(self, split: str) -> dict[str, Any]:
        return {"bytes_left_out": self._summary["splits"][split]["left_out"]}

    def training_text(self) -> Iterator[bytes]:
        facts = self._summary["splits"]["train"]
        rows = -(-(facts["read"] + facts["documents"]) // text.ROW)
        for start in range(0, rows, _ROWS_AT_ONCE):
            yield self._training_rows(np.arange(start, min(start + _ROWS_AT_ONCE, rows))).tobytes()

    @staticmethod
    def _layout_of(vocabulary: text.Vocabulary) -> dict[str, Any]:
        file = vocabulary.file
        sha256 = hashlib.sha256(file).hexdigest()[:16]
        return {"tokens": vocabulary.size, "tokenizer_bytes": len(file), "tokenizer": sha256}

    def _paths(self) -> dict[str, Path]:
        if not self._data.path:
            raise UserError("Name your text with --config.data.path=PATH.")
        given = {f"data.{x}": self._data[x] for x in ("path", "eval_path") if self._data[x]}
        return {key: local_path(address, self._cache, key) for key, address in given.items()}

    def _write(self, paths: Mapping[str, Path], draft: Draft) -> Summary:
        log.info(f"Preparing the text, once, into {draft.place}")
        spans, ignored = self._spans(paths, draft.folder / "documents")
        summary = writing.write(spans, self.vocabulary, draft, self.has_official_test)
        spans.file.unlink()
        if not summary["splits"]["train"]["tokens"] > summary["splits"]["train"]["documents"]:
            raise UserError(f"data.tokenizer finds no token in {self._data.path}.")
        return summary | {"ignored": ignored}

    def _spans(self, paths: Mapping[str, Path], scratch: Path) -> tuple[Spans, dict[str, str]]:
        data = self._data
        reader = Reader(self._encoding, data.text_column)
        files = reader.files(paths["data.path"], "data.path")
        files = [(file, mark if data.use_splits else None) for file, mark in files]
        sizes = collections.Counter[str | None]()
        for file, mark in files:
            # An empty file or a broken link counts too, so that reading it says what it is.
            sizes[mark] += (file.path.exists() and file.path.stat().st_size) or 1
        goes_to = splitting.meanings(sizes, bool(data.eval_path), "bytes")
        assigned = [(file, goes_to.get(mark)) for file, mark in files]
        if data.eval_path:
            held = reader.files(paths["data.eval_path"], "data.eval_path")
            assigned += [(file, "test") for file, _ in held]

        with progress("Reading", unit="bytes") as bar:
            spool = Spool(scratch, bar)
            try:
                for file, split in assigned:
                    if split is None:
                        reader.ignored[file.name] = "other files are named as the splits"
                    elif empty := spool.add(reader.documents(file), split.replace("hash", "train")):
                        reader.ignored[file.name] = f"{empty:,} of its documents are empty"
            finally:
                spans = spool.finish()
        if data.text_column and not reader.has_read_a_table:
            raise UserError("data.text_column is set, but no file is JSON lines or Parquet.")
        if not spans.size("train"):
            reasons = "".join(f" {name}: {why}." for name, why in list(reader.ignored.items())[:3])
            raise UserError(f"{data.path} holds no text to train on.{reasons}")
        if "hash" in goes_to.values() and data.test_share:
            spans.hold_out("test", int(data.test_share * spans.size("train")), data.test_share)
        self._cut_validation(spans)
        return spans, reader.ignored

    def _cut_validation(self, spans: Spans) -> None:
        """A chunk counts as `data.chunk_length` bytes here, so that no tokeniser moves the cut."""
        data, total = self._data, spans.size("train")
        chunks = data.validation_size or dataset.size_for(
            total // data.chunk_length, data.validation_share
        )
        if spans.size("validation") and data.validation_size:
            raise UserError("The text has a validation split. Leave data.validation_size at 0.")
        if (wanted := chunks * data.chunk_length) > total / 2:
            raise UserError(f"data.validation_size is {chunks}, which is over half of the text.")
        if chunks and not spans.size("validation"):
            spans.hold_out("validation", wanted, max(data.validation_share, wanted / total))

    def _columns(self, stored: Stored, split: str) -> dict[str, Lazy]:
        """A held-out chunk has the signature of the document that it begins in. Those of training
        only stand for all the recorded documents together."""
        columns = text.chunks(stored, split, self._data.chunk_length)
        starts, records = columns["tokens"].slots, stored.array(f"{split}.documents.npy")
        if split == "train":
            slots: np.ndarray = np.resize(np.arange(len(records), dtype=np.int32), len(starts))
        else:
            slots = stored.array(f"{split}.ends.npy").searchsorted(starts)

        def fetch(slots: np.ndarray) -> np.ndarray:
            wholes, start, stop = records[slots].T
            rows, is_cut = np.zeros((len(slots), signatures.WORDS), np.int64), stop > 0
            rows[:, signatures.SOURCE] = wholes
            boxes = (wholes[is_cut], start[is_cut, None], stop[is_cut, None])
            rows[is_cut] = signatures.of_boxes(*boxes)
            return rows

        shape = (signatures.WORDS,)
        return columns | {"signatures": Lazy(fetch, slots, shape, np.dtype(np.int64), "documents")}

    def _report(self) -> None:
        splits = self._summary["splits"]
        for split, facts in splits.items():
            if cut := facts["left_out"]:
                tell = log.info if facts["read"] else log.warning
                others = "training" if split == "test" else "training or the test split"
                tell(
                    f"The {split} split leaves out {cut:,} of its {cut + facts['read']:,} bytes, "
                    f"in passages that {others} has too."
                )
        if ignored := self._summary["ignored"]:
            warn_of(f"Not used, {len(ignored):,} in all:", list(ignored.items()))


class Text8(TextFiles):
    """text8 (Mahoney 2011). As in the papers, its last 5% are for testing, and the 5% before those
    for validation."""

    has_official_test = True
    description = "text8"

    def _paths(self) -> dict[str, Path]:
        data = self._data
        if data.validation_size:
            raise UserError("text8 has a validation split. Leave data.validation_size at 0.")
        if data.path:
            return {"data.path": local_path(data.path, self._cache)}
        urls = {data.url: None} if data.url else {_TEXT8_URL: _TEXT8_SHA256}
        way_out = f"Fetch {_TEXT8_URL} where you can, and pass it as --config.data.path=FILE."
        file = read_downloaded(urls, _whole_text8, self._cache, way_out, data.download_seconds)
        return {"data.path": file}

    def _spans(self, paths: Mapping[str, Path], scratch: Path) -> tuple[Spans, dict[str, str]]:
        content = _read_text8(paths["data.path"])
        if len(content) != _TEXT8_BYTES:
            log.warning("This file isn't text8's 100,000,000 bytes, so results aren't comparable.")
        held = len(content) // 20
        parts = (content[: -2 * held], content[-2 * held : -held], content[-held:])
        with progress("Reading", unit="bytes") as bar:
            spool = Spool(scratch, bar)
            for split, part in zip(splitting.SPLITS, parts, strict=True):
                spool.add([[part]], split)
        return spool.finish(), {}


def _whole_text8(file: Path) -> Path:
    if not zipfile.is_zipfile(file):
        raise UserError("What was downloaded for text8 is no zip archive.")
    return file


def _read_text8(file: Path) -> str:
    try:
        whole = zipfile.Path(file, "text8") if zipfile.is_zipfile(file) else file
        if len(content := whole.read_text("ascii")) < 20:
            raise EOFError("it is cut off")
    except (OSError, EOFError, KeyError, UnicodeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file} is neither text8.zip nor the file in it: {error}.") from error
    return content
