"""Image files with their tables and sidecars, whether in a folder or in an archive."""

import io
import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from vdm.data.ingest import kinds
from vdm.data.ingest.entries import (
    Entry,
    Facts,
    Found,
    Note,
    Reading,
    Row,
    Sidecar,
    Skipped,
    Unusable,
    tidy,
)
from vdm.data.ingest.formats import tables

TABLES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
_SIDECARS, _MOST_SIDECAR_BYTES = (".txt", ".cls", ".json"), 2**20


class Member(NamedTuple):
    name: str
    kind: str | None
    size: int
    read: Callable[[], bytes]
    address: Sequence[Any] | None


def found_in(
    member: Member,
    reading: Reading,
    root: Path | None,
    prefix: str = "",
    facts: Facts | None = None,
) -> Found:
    """`root` is the folder that the names start from, and `prefix` the archive's own name."""
    name, path = prefix + member.name, PurePosixPath(member.name)
    if member.kind == "image":
        if member.size > kinds.MOST_BYTES_PER_IMAGE:
            yield Skipped(name, f"it is over {kinds.MOST_BYTES_PER_IMAGE:,} bytes")
        else:
            # An archive must be read in order, but a folder's files can be read in threads.
            content = member.read if root else member.read()
            yield Entry(name, content, path.parts[:-1], facts or {}, member.address)
    elif member.kind in kinds.WAYS_OUT:
        yield Skipped(name, kinds.refusal(member.kind), is_damaged=False)
    elif member.kind:
        yield other_kind(name, member.kind, "image")
    elif path.name.lower() in TABLES:
        opened = (
            (root / member.name).open("rb")
            if root and member.size > 2**24
            else io.BytesIO(member.read())
        )
        yield from rows_of(name, tables.records(opened, name, reading), root)
    elif path.suffix.lower() in _SIDECARS and member.size <= _MOST_SIDECAR_BYTES:
        yield Sidecar(name, member.read())
    else:
        yield Note(path.suffix.lower() or path.name, "ignored")


def rows_of(table: str, records: tables.TableRecords, root: Path | None) -> Found:
    """A row only ever picks among the files that were listed, so none can reach outside."""
    scope, record = posixpath.dirname(table), None
    for record in records:
        given = tidy(record.image)
        if root and PurePosixPath(given).is_relative_to(root / scope):
            given = PurePosixPath(given).relative_to(root / scope).as_posix()
        if not given:
            yield Skipped(f"{table}, line {record.line}", "it names no file")
        elif is_outside(given):
            yield Skipped(record.image, f"{table} names it, but it is outside that table's folder")
        else:
            yield Row(posixpath.join(scope, posixpath.normpath(given)), record.facts, table, scope)
    if record is None:
        yield Note(f"{table} has no rows, and is passed over.")


def is_outside(name: str) -> bool:
    return (
        posixpath.normpath(name).split("/")[0] in ("", "..") or name[1:3] == ":/" or "://" in name
    )


def other_kind(name: str, kind: str, chosen: str) -> Skipped:
    reason = f"its kind is {kind}, among mostly {chosen} files. To read it, name it in data.path"
    return Skipped(name, reason, is_damaged=False)


def read_file(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except FileNotFoundError as error:
        raise Unusable("it is gone") from error
