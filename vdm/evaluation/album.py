"""A folder of samples, which a later command with the same settings carries on."""

import json
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vdm import images, storage
from vdm.data.pictures import SAMPLING_FILE, STEPS_FOLDER
from vdm.errors import UserError
from vdm.logs import log
from vdm.runs.checkpoints import require_readable
from vdm.storage import Place

FORMAT_VERSION = 1
_INDEX = "samples.jsonl"
_NUMBERED = re.compile(r"\d{5,}\.")
# The index is written whole each time, since a bucket can't append.
_SECONDS_BETWEEN_INDEXES = 10


class Album:
    def __init__(
        self, settings: Mapping[str, Any], count: int, note: Callable[[int], dict[str, Any]]
    ) -> None:
        """`settings` are all that the pictures depend on, and `note` says how one was drawn."""
        self._settings, self._count, self._note = settings, count, note
        self._lines: list[str] = []
        self._is_indexed, self._indexed_at = True, -np.inf

    def open(self, folder: Place, is_own: bool) -> list[Any]:
        """Its folder and the number of samples there. Unless `folder` is its own, that is an
        unfinished one in `folder/samples`, or a new one."""
        self._folder = folder if is_own else self._among(folder / "samples")
        if (difference := self._difference(self._folder)) is not None:
            raise UserError(f"{folder} already holds samples{difference}. Choose another --output.")
        self._lines = self._finished_lines(self._folder)
        if self._lines:
            log.info(f"{self._folder} has {len(self._lines):,} of these samples already")
        facts = {"format_version": FORMAT_VERSION, "settings": self._settings}
        storage.write_json(self._folder / SAMPLING_FILE, facts)
        return [str(self._folder), len(self._lines)]

    def add(self, first: int, pictures: np.ndarray, strips: np.ndarray | None) -> None:
        for number in range(len(self._lines), first + len(pictures)):
            for folder, some in ((self._folder / STEPS_FOLDER, strips), (self._folder, pictures)):
                if some is not None:
                    data = images.png_bytes(some[number - first])
                    storage.write(folder / _name(number), data, durable=False)
            self._lines.append(self._line(number))
            self._is_indexed = False
        if time.monotonic() - self._indexed_at > _SECONDS_BETWEEN_INDEXES:
            self.write_index()

    def write_index(self) -> None:
        if not self._is_indexed:
            storage.write(self._folder / _INDEX, "".join(self._lines).encode())
            self._is_indexed, self._indexed_at = True, time.monotonic()

    def _line(self, number: int) -> str:
        return json.dumps({"file": _name(number), **self._note(number)}) + "\n"

    def _among(self, parent: Place) -> Place:
        for name in reversed(storage.names_in(parent)):
            folder = parent / name
            is_same = (folder / SAMPLING_FILE).is_file() and self._difference(folder) is None
            if is_same and len(self._finished_lines(folder)) < self._count:
                return folder
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-step={self._settings['step']}"
        return storage.new_dir(parent / name)

    def _difference(self, folder: Place) -> str | None:
        """How the samples there differ from these, in words that end a sentence."""
        if not (folder / SAMPLING_FILE).is_file():
            names = [*storage.names_in(folder), *storage.names_in(folder / STEPS_FOLDER)]
            return "" if any(name == _INDEX or _NUMBERED.match(name) for name in names) else None
        try:
            facts = storage.read_json(folder / SAMPLING_FILE)
            version, before = facts["format_version"], facts["settings"]
        except (ValueError, KeyError, TypeError):
            return f", and a damaged {SAMPLING_FILE}"
        require_readable(folder, version, FORMAT_VERSION)
        for key, value in before.items():
            if self._settings.get(key) != value:
                return f", for which {key} was {value!r} and not {self._settings.get(key)!r}"
        if any(line != self._line(i) for i, line in enumerate(_index(folder))):
            return ", from other prompts or pictures"
        return None

    def _finished_lines(self, folder: Place) -> list[str]:
        lines, there = _index(folder), set(storage.names_in(folder))
        return lines[: next((i for i in range(len(lines)) if _name(i) not in there), len(lines))]


def _index(folder: Place) -> list[str]:
    path = folder / _INDEX
    return path.read_bytes().decode().splitlines(keepends=True) if path.is_file() else []


def _name(number: int) -> str:
    return f"{number:05d}.png"
