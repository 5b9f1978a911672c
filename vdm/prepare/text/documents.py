"""Reads documents: each text file, each line of JSON and each row of Parquet is one."""

import dataclasses
import functools
import io
import json
import mimetypes
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from vdm.errors import UserError
from vdm.io import storage
from vdm.prepare import folders
from vdm.prepare.entries import plain
from vdm.prepare.splitting import FolderSplits

Document = Iterable[str]  # It comes in pieces, since one may be larger than the memory.
_CHARACTERS_AT_ONCE, _ROWS_AT_ONCE = 2**20, 256
_COMPRESSED = re.compile(r"\.(gz|bz2|zst|lz4)$")
_JSON_LINES, _USUAL_COLUMNS = (".jsonl", ".ndjson", ".json"), ("text", "content", "body")
_TEXT_TYPES = re.compile(r"text/|message/|.*(json|xml|yaml|php|javascript|tex|x-c?sh|troff.*|sql)$")
_NOT_TEXT = "If it is no text, leave it out with a pattern, such as data.path='FOLDER/**/*.txt'."


@dataclasses.dataclass
class Reader:
    """`ignored` gains each file and column that isn't used, with the reason."""

    encoding: str
    text_column: str
    ignored: dict[str, str] = dataclasses.field(default_factory=dict)
    has_read_a_table: bool = False

    def files(self, path: Path, key: str) -> list[tuple[folders.File, str | None]]:
        """Returns those that may hold text, each with the split that its path names."""
        found, types = [], mimetypes.MimeTypes()
        for name, file in folders.listing(path, key):
            kind, _ = types.guess_type(f"file{_ending(name)}")
            if kind and not _TEXT_TYPES.match(kind) and _ending(name) != ".parquet":
                self.ignored[name] = f"it is of the type {kind}"
            else:
                found.append(folders.File(name, Path(file)))
        self.ignored |= dict(folders.passed_over(path))
        stems = [_COMPRESSED.sub("", name).removesuffix(_ending(name)) for name, _ in found]
        splits = FolderSplits(stems)
        return [(file, splits.of(stem)[0]) for file, stem in zip(found, stems, strict=True)]

    def documents(self, file: folders.File) -> Iterator[Document]:
        """Each must be read to its end before the next is asked for."""
        if _ending(file.name) == ".parquet":
            return self._of_records(file.name, self._rows(file))
        if _ending(file.name) in _JSON_LINES:
            return self._of_records(file.name, self._lines(file))
        return iter([self._decoded(file, lambda text: text.read(_CHARACTERS_AT_ONCE))])

    def _decoded(self, file: folders.File, read: Any) -> Iterator[str]:
        """Drops a byte order mark, and ends every line with a line feed."""
        way_out = (
            "Name its encoding, as in --config.data.encoding=cp1252 or utf-16, or save it as "
            f"UTF-8. {_NOT_TEXT}"
        )
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        try:
            with io.TextIOWrapper(pa.input_stream(file.path), encoding) as text:
                for piece in iter(functools.partial(read, text), ""):
                    if "\0" in piece:
                        raise UserError(f"{file.path} has zero bytes, which no text has. {way_out}")
                    yield piece
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise UserError(f"{file.path} isn't {self.encoding} ({reason}). {way_out}") from error
        except OSError as error:
            raise UserError(f"Can't read {file.path}: {storage.reason(error)}.") from error

    def _lines(self, file: folders.File) -> Iterator[tuple[str, Any]]:
        for number, line in enumerate(self._decoded(file, io.TextIOWrapper.readline), 1):
            try:
                if not line.isspace():
                    yield f"Line {number:,} of {file.path}", json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(
                    f"Line {number:,} of {file.path} isn't JSON ({error.msg}). Each line must be "
                    f'a whole record, such as {{"text": "…"}}. {_NOT_TEXT}'
                ) from error

    def _rows(self, file: folders.File) -> Iterator[tuple[str, Any]]:
        from pyarrow import parquet

        try:
            with parquet.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
                names = table.schema_arrow.names
                column = self._column(names, str(file.path))
                self._pass_over(names, column)
                for batch in table.iter_batches(_ROWS_AT_ONCE, columns=[column]):
                    yield from ((f"A row of {file.path}", row) for row in batch.to_pylist())
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"Can't read {file.path} as Parquet: {error}") from error

    def _of_records(self, name: str, records: Iterator[tuple[str, Any]]) -> Iterator[Document]:
        self.has_read_a_table, column, known = True, "", set[str]()
        for where, record in records:
            if not isinstance(record, dict):
                raise UserError(f'{where} must be one record, such as {{"text": "…"}}.')
            column = column or self._column(record, where)
            if not record.keys() <= known:
                known |= record.keys()
                self._pass_over(known, column)
            if not isinstance(text := record.get(column) or "", str):
                raise UserError(f"{where} has a {type(text).__name__} as its {column}, not text.")
            yield [text.replace("\r\n", "\n")]

    def _column(self, names: Collection[str], where: str) -> str:
        known = {plain(name): name for name in names}
        wanted = [plain(self.text_column)] if self.text_column else [*_USUAL_COLUMNS]
        if len(known) == 1 and not self.text_column:
            wanted += known
        if (found := next((known[x] for x in wanted if x in known), None)) is None:
            raise UserError(
                f"{where} has {', '.join(names) or 'no column'}, and no {wanted[0]}. Name the "
                "column of the text in data.text_column."
            )
        return found

    def _pass_over(self, names: Iterable[str], column: str) -> None:
        others = sorted(name for name in names if name != column)
        self.ignored |= {f"the column {name}": f"the text is in {column}" for name in others}


def _ending(name: str) -> str:
    return Path(_COMPRESSED.sub("", name)).suffix.lower()
