"""Sidecars: the `.txt`, `.cls` and `.json` files that describe the image beside them."""

import json
import posixpath
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vdm.data.ingest.entries import UNREAD, Facts, Ignored, Reading, Sidecar, composed, facts_in
from vdm.data.ingest.formats import tables
from vdm.errors import UserError

_SCHEMA = """
CREATE TABLE sidecars (position INTEGER PRIMARY KEY, name, content, part, stem, fate);
CREATE INDEX sidecars_by_stem ON sidecars (part, stem);
"""
_USED, _OVERRULED = "used", "a table or another file says otherwise"


class _Stored(NamedTuple):
    position: int
    name: str
    content: bytes


class Sidecars:
    """Lives in a catalog's database, whose table `files` it reads."""

    def __init__(self, database: sqlite3.Connection, reading: Reading) -> None:
        self._database, self._reading, self._has_any = database, reading, False
        database.executescript(_SCHEMA)

    def add(self, part: int, sidecar: Sidecar, position: int) -> None:
        self._has_any = True
        stem = posixpath.splitext(composed(sidecar.owner or sidecar.name))[0]
        values = (position, sidecar.name, sidecar.content, part, stem)
        self._database.execute("INSERT INTO sidecars VALUES (?,?,?,?,?,NULL)", values)

    def facts_of(
        self, part: int, name: str, position: int, row: Facts, read: Callable[[Facts], Facts]
    ) -> dict[str, Any]:
        """Returns what an image's sidecars say. Its `row` in a table counts before them."""
        if not self._has_any:
            return {}
        found = {x: read(self._parsed(x)) for x in self._of(part, composed(name), position)}
        facts: dict[str, Any] = {}
        for sidecar, own in found.items():
            for role, value in own.items():
                # A .txt or .cls file counts before a JSON field, unless the user named that field.
                is_named = bool(getattr(self._reading, f"{role}_column", ""))
                if role not in facts or is_named == (_ending(sidecar) == ".json"):
                    facts[role] = value
        for sidecar, own in found.items():
            counts = all(row.get(role, facts[role]) == value for role, value in own.items())
            query = "UPDATE sidecars SET fate = ? WHERE position = ? AND fate IS NOT ?"
            self._database.execute(
                query, (_USED if counts else _OVERRULED, sidecar.position, _USED)
            )
        return facts

    def unused(self, noun: str) -> Iterator[Ignored]:
        query = "SELECT name, fate FROM sidecars WHERE fate IS NOT ?"
        for name, fate in self._database.execute(query, (_USED,)):
            yield Ignored(name, fate or f"it belongs to no {noun} that is used")

    def _of(self, part: int, name: str, position: int) -> Iterator[_Stored]:
        """Yields at most one of each ending."""
        folder, slash, file = name.rpartition("/")
        stem, key = posixpath.splitext(name)[0], folder + slash + file.partition(".")[0]
        query = "SELECT position, name, content FROM sidecars WHERE part = ? AND stem IN (?, ?)"
        found = self._database.execute(query, (part, stem, name)).fetchall()
        found = found or self._database.execute(query, (part, key, f"{key}.caption")).fetchall()
        every = sorted(map(_Stored._make, found))
        query = "SELECT position, name FROM files WHERE part = ? AND stem = ? ORDER BY position"
        rivals = self._database.execute(query, (part, stem)).fetchall() if every else []
        for ending in sorted(set(map(_ending, every))):
            some = [sidecar for sidecar in every if _ending(sidecar) == ending]
            # One sidecar serves both a.png and a.jpg, but not two files of one name.
            places = [at for at, other in rivals if len(some) > 1 or composed(other) == name]
            if len(places) == len(some):
                yield some[places.index(position)]
            else:
                yield from [x for x in some if _nearest(places, x.position) == position][-1:]

    def _parsed(self, sidecar: _Stored) -> Facts:
        try:
            text = sidecar.content.decode("utf-8-sig")
            record = json.loads(text) if _ending(sidecar) == ".json" else None
        except UnicodeDecodeError as error:
            raise tables.not_utf8(sidecar.name) from error
        except ValueError as error:
            raise UserError(f"{sidecar.name} isn't JSON: {error}.") from error
        if _ending(sidecar) != ".json":
            role = "caption" if _ending(sidecar) == ".txt" else "label"
            return facts_in({role: text}, {role: role})
        if isinstance(record, dict):
            return facts_in(record, self._reading.columns(record))
        return {UNREAD: [f"without a name in {sidecar.name}"]}


def _ending(sidecar: _Stored) -> str:
    return posixpath.splitext(sidecar.name)[1].lower()


def _nearest(places: list[int], position: int) -> int:
    """An archive keeps the members of one example together."""
    return min(places, key=lambda place: abs(place - position))
