"""Joins images to their tables, sidecars and folders.

It is a database on disk, so that memory doesn't grow with the number of files, and so that a table
may come before or after its images in an archive.
"""

import json
import posixpath
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vdm.data import signatures
from vdm.data.ingest import splitting
from vdm.data.ingest.entries import (
    BY_FOLDER,
    SPLIT_WORDS,
    Entry,
    Facts,
    Reading,
    Row,
    Sidecar,
    Skipped,
    facts_in,
)
from vdm.data.ingest.formats import tables
from vdm.errors import UserError

_SCHEMA = """
CREATE TABLE images (slot INTEGER PRIMARY KEY, part, name, folders, facts, digest, address);
CREATE INDEX by_name ON images (name);
CREATE TABLE rows (part, folded, name, facts, source, is_used, PRIMARY KEY (part, folded, name));
CREATE TABLE sidecars (part, stem, name, content);
CREATE INDEX by_stem ON sidecars (part, stem);
CREATE TABLE unusable (part, name, PRIMARY KEY (part, name));
"""


class Described(NamedTuple):
    """An image with all that is known of it. `folders` are without the one that is its split."""

    slot: int
    part: int  # 0 in data.path, 1 in data.eval_path
    name: str
    folders: list[str]
    facts: dict[str, str]
    digest: int
    address: str | None


class Catalog:
    def __init__(
        self, database: sqlite3.Connection, reading: Reading, options: splitting.Splitting
    ) -> None:
        self.database, self._reading, self._use_splits = database, reading, options.use_splits
        self._first_row_counts = options.on_prepared or not options.use_splits
        self._signatures = bytearray()
        self._scopes: dict[tuple[int, str], str] = {}  # the table that speaks for a folder
        self._has_sidecars = False
        database.executescript(_SCHEMA)

    def add_image(self, slot: int, part: int, entry: Entry, signature: np.ndarray) -> None:
        """Slots count up from 0."""
        self._signatures += signature.tobytes()
        digest = int(signature[signatures.PREPARED])
        address = entry.address and json.dumps([entry.window, *entry.address])
        values = (slot, part, entry.name, "/".join(entry.folders), json.dumps(dict(entry.facts)))
        self.database.execute(
            "INSERT INTO images VALUES (?,?,?,?,?,?,?)", (*values, digest, address)
        )

    def signatures(self) -> np.ndarray:
        return np.frombuffer(self._signatures, np.int64).reshape(-1, signatures.WORDS)

    def add_unusable(self, part: int, name: str) -> None:
        """So that its row isn't reported too."""
        self.database.execute("INSERT OR IGNORE INTO unusable VALUES (?,?)", (part, name))

    def add_row(self, part: int, row: Row) -> Skipped | None:
        self._scopes[part, row.scope] = row.table
        values = (part, row.name.casefold(), row.name, json.dumps(row.facts), row.table)
        if self.database.execute(
            "INSERT OR IGNORE INTO rows VALUES (?,?,?,?,?,0)", values
        ).rowcount:
            return None
        where = "WHERE part = ? AND folded = ? AND name = ?"
        (first,) = self.database.execute(f"SELECT facts FROM rows {where}", values[:3]).fetchone()
        before, now = (_how_held_out(facts) for facts in (json.loads(first), row.facts))
        if before != now and not self._first_row_counts:
            if now > before:
                self.database.execute(
                    f"UPDATE rows SET facts = ? {where}", (values[3], *values[:3])
                )
            reason = f"{row.table} lists it under two splits; the held-out one counts"
            return Skipped(row.name, reason, False)
        return Skipped(row.name, f"{row.table} has another row for it; the first counts", False)

    def add_sidecar(self, part: int, sidecar: Sidecar) -> None:
        self._has_sidecars = True
        stem = posixpath.splitext(sidecar.name)[0]
        self.database.execute("INSERT INTO sidecars VALUES (?,?,?,?)", (part, stem, *sidecar))

    def described(self, noun: str = "image") -> Iterator[Described | Skipped]:
        paths = [path for (path,) in self.database.execute("SELECT DISTINCT folders FROM images")]
        splits = splitting.split_folders(paths) if self._use_splits else {}
        images = self.database.execute("SELECT * FROM images")
        for slot, part, name, path, own, digest, address in images:
            folders, facts = path.split("/") if path else [], json.loads(own)
            if marks := [splits[folder] for folder in folders if folder in splits]:
                facts["split"] = marks[0]
                # Unzipping often leaves train/train/.
                folders = [folder for folder in folders if splits.get(folder) != marks[0]]
            facts |= self._from_sidecars(part, name)
            if table := self._table_over(part, name):
                if (row := self._row_for(part, name)) is None:
                    yield Skipped(name, f"it has no row in {table}", is_damaged=False)
                    continue
                facts |= row
            if (level := self._reading.split_by) in BY_FOLDER:
                above = [folder for folder in name.split("/")[:-1] if folder not in splits]
                facts["group"] = "/".join(above[: 1 if level == "top_folder" else None])
            if (mark := facts.pop("split", None)) and self._use_splits:
                facts["split"] = splitting.split_named(mark, name)
            yield Described(slot, part, name, folders, facts, digest, address)
        unused = "SELECT name, source FROM rows WHERE NOT is_used AND (part, name) NOT IN unusable"
        for name, table in self.database.execute(unused):
            yield Skipped(name, f"{table} names it, but there is no such {noun}")

    def unusable_but_unlisted(self) -> set[str]:
        """Files that a table leaves out anyway."""
        query = "SELECT part, name FROM unusable EXCEPT SELECT part, name FROM rows"
        return {name for part, name in self.database.execute(query) if self._table_over(part, name)}

    def _table_over(self, part: int, name: str) -> str | None:
        while self._scopes and name.strip("/"):
            name = posixpath.dirname(name)
            if (part, name) in self._scopes:
                return self._scopes[part, name]
        return None

    def _row_for(self, part: int, name: str) -> dict[str, str] | None:
        """Letter case counts only between files that differ in nothing else, as on Windows."""
        query = "SELECT rowid, name, facts FROM rows WHERE part = ? AND folded = ?"
        rows = self.database.execute(query, (part, name.casefold())).fetchall()
        exact = [row for row in rows if row[1] == name]
        if not exact and (len(rows) != 1 or self._has_image(part, rows[0][1])):
            return None
        number, _, facts = (exact or rows)[0]
        self.database.execute("UPDATE rows SET is_used = 1 WHERE rowid = ?", (number,))
        return json.loads(facts)

    def _has_image(self, part: int, name: str) -> bool:
        query = "SELECT 1 FROM images WHERE part = ? AND name = ?"
        return bool(self.database.execute(query, (part, name)).fetchone())

    def _sidecars_of(self, part: int, name: str) -> list[tuple[str, bytes]]:
        folder, slash, file = name.rpartition("/")
        query = "SELECT name, content FROM sidecars WHERE part = ? AND stem IN (?, ?)"
        own = self.database.execute(query, (part, posixpath.splitext(name)[0], name)).fetchall()
        key = folder + slash + file.partition(".")[0]  # WebDataset's
        return own or self.database.execute(query, (part, key, f"{key}.caption")).fetchall()

    def _from_sidecars(self, part: int, name: str) -> dict[str, str]:
        facts: dict[str, str] = {}
        for file, content in self._sidecars_of(part, name) if self._has_sidecars else ():
            try:
                text, ending = content.decode("utf-8-sig"), posixpath.splitext(file)[1].lower()
                record = json.loads(text) if ending == ".json" else None
            except UnicodeDecodeError as error:
                raise tables.not_utf8(file) from error
            except ValueError as error:
                raise UserError(f"{file} isn't JSON: {error}.") from error
            if ending != ".json":
                role = "caption" if ending == ".txt" else "label"
                facts |= facts_in({role: text}, {role: role})
            elif isinstance(record, dict):
                facts = facts_in(record, self._reading.columns(record)) | facts
        return facts


def _how_held_out(facts: Facts) -> int:
    return splitting.SPLITS.index(SPLIT_WORDS.get(facts.get("split", "").lower(), "train"))
