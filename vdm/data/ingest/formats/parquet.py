"""Parquet as Hugging Face stores images, in a struct of `bytes` and `path`; or a list of URLs."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vdm.data.ingest import kinds
from vdm.data.ingest.entries import Classes, Entry, Found, Reading, Skipped, facts_in, split_in
from vdm.data.ingest.formats import tables
from vdm.data.ingest.formats.folders import File
from vdm.errors import UserError

_ROWS_PER_READ = 64


def has_images(file: File) -> bool:
    with _opened(file) as table:
        return any(map(_holds_bytes, table.schema_arrow))


def read(file: File, reading: Reading) -> Found:
    with _opened(file) as table:
        roles = reading.columns(table.schema_arrow.names, file.name)
        holding = [field.name for field in table.schema_arrow if _holds_bytes(field)]
        if not reading.image_column:
            roles["image"] = reading.columns(holding).get(
                "image", holding[0] if len(holding) == 1 else ""
            )
        if roles["image"] not in holding:
            raise UserError(
                f"{file.name} has images in {', '.join(holding)}. Choose with data.image_column."
            )
        classes, digits = _class_names(table, roles.get("label")), len(str(table.metadata.num_rows))
        if classes:
            yield Classes(classes)
        for number, (group, row, record) in enumerate(_rows(table, roles)):
            name, data = f"{file.name}[{number:0{digits}}]", _bytes(record[roles["image"]])
            if data is None:
                yield Skipped(name, "its image isn't stored in the file")
            else:
                facts = split_in(file.name) | facts_in(record, roles)
                yield Entry(
                    name, data, (), facts, ("parquet", str(file.path), roles["image"], group, row)
                )


def records(file: File, reading: Reading) -> tables.TableRecords:
    """Returns the rows of a file that only names its images."""
    with _opened(file) as table:
        roles = reading.columns(table.schema_arrow.names, file.name)
        if "image" not in roles:
            raise UserError(
                f"{file.name} has no images or URLs, only {', '.join(table.schema_arrow.names)}."
            )
        for number, (_, _, record) in enumerate(_rows(table, roles), 1):
            facts = split_in(file.name) | facts_in(record, roles)
            yield tables.TableRecord(str(record[roles["image"]] or "").strip(), facts, number)


def fetch(path: str, column: str, group: int, row: int) -> bytes:
    return _bytes(_row_group(path, column, group)[row].as_py()) or b""


@functools.lru_cache(maxsize=8)
def _row_group(path: str, column: str, group: int) -> Any:
    with pq.ParquetFile(path) as table:
        return table.read_row_group(group, [column])[column]


def _rows(table: Any, roles: dict[str, str]) -> Iterator[tuple[int, int, dict[str, Any]]]:
    for group in range(table.num_row_groups):
        batches = table.iter_batches(_ROWS_PER_READ, [group], sorted(set(roles.values())))
        for row, record in enumerate(record for batch in batches for record in batch.to_pylist()):
            yield group, row, record


def _holds_bytes(field: Any) -> bool:
    if pa.types.is_struct(field.type):
        return "bytes" in [part.name for part in field.type]
    return bool(pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type))


def _bytes(cell: Any) -> bytes | None:
    return cell["bytes"] if isinstance(cell, dict) else cell


def _class_names(table: Any, column: str | None) -> list[str]:
    described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    feature = described.get("info", {}).get("features", {}).get(column)
    return feature.get("names", []) if isinstance(feature, dict) else []


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    try:
        with pq.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            kinds.require_modest_expansion(
                file.path, sum(group.total_byte_size for group in groups)
            )
            yield table
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file.path} is cut off or damaged ({error}). Fetch it again.") from error
