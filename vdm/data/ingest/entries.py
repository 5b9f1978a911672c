"""What a reader of a format yields."""

import dataclasses
import re
import types
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vdm.errors import UserError

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k", "eval"), "test"),
}
BY_FOLDER = ("folder", "top_folder")  # values of data.split_by that name no column
# The usual names of each column, in order of preference.
_USUAL = {
    "image": "file_name filename file path file_path filepath image_path image_file image img url "
    "image_url jpg png",
    "caption": "text caption captions prompt description txt",
    "label": "label labels class cls category fine_label target",
    "split": "split",
    "group": "",
}

_MISSING = ("nan", "NaN", "NA", "N/A", "#N/A", "null")

Window: TypeAlias = tuple[float, float]  # the values that stand for black and for white
Content: TypeAlias = bytes | np.ndarray  # an encoded image, or [height, width, channels]
Facts: TypeAlias = Mapping[str, str]  # any of caption, label, split and group


class Unusable(Exception):
    """One example can't be used. The message is the reason, and the rest go on."""


class Entry(NamedTuple):
    """One image.

    Attributes:
      content: It, or a function that gets it, which is then called in a thread.
      folders: Those that it is in, which may give its split and its label.
      address: The name of a function in `streaming`, and its arguments, that get it again.
      window: Of an array's values.
    """

    name: str
    content: Content | Callable[[], Content]
    folders: Sequence[str] = ()
    facts: Facts = types.MappingProxyType({})
    address: Sequence[Any] | None = None
    window: Window | None = None


class Row(NamedTuple):
    """What `table` says of the file `name`. It speaks for all files below the folder `scope`."""

    name: str
    facts: Facts
    table: str
    scope: str


class Sidecar(NamedTuple):
    """A small file that may belong to the image of the same name."""

    name: str
    content: bytes


class Skipped(NamedTuple):
    file: str
    reason: str
    is_damaged: bool = True  # False if it is merely not part of the data
    link: str = ""  # The id of a dead link, for `data.dead_links`.


class Note(NamedTuple):
    """Something that the user should know. Equal ones are counted."""

    text: str
    level: str = "warning"  # or "info"; "ignored" for a file's ending; "name" for the data set's


class Classes(NamedTuple):
    """The names of the numbers that are labels."""

    names: list[str]


Found: TypeAlias = Iterator[Entry | Row | Sidecar | Skipped | Note | Classes]


@dataclasses.dataclass(frozen=True)
class Reading:
    """The config's say in how files are read. An empty name of a column means a usual one."""

    image_column: str = ""
    caption_column: str = ""
    label_column: str = ""
    split_by: str = ""
    channels: int = 3
    channel_axis: str = "auto"
    value_range: tuple[float, ...] = ()

    def columns(self, names: Iterable[str], where: str = "") -> dict[str, str]:
        """Which of `names` plays each role. With `where`, one that was asked for must exist."""
        known = {plain(name): name for name in reversed(list(names))}
        chosen = {
            "image": self.image_column,
            "caption": self.caption_column,
            "label": self.label_column,
            "group": "" if self.split_by in BY_FOLDER else self.split_by,
        }
        roles = {}
        for role, usual in _USUAL.items():
            wanted = [plain(chosen[role])] if chosen.get(role) else usual.split()
            if found := [known[name] for name in wanted if name in known]:
                roles[role] = found[0]
            elif chosen.get(role) and where:
                key = "data.split_by" if role == "group" else f"data.{role}_column"
                listed = ", ".join(reversed(known.values()))
                raise UserError(f"{key} is {chosen[role]}, but {where} has only {listed}.")
        return roles


def facts_in(record: Mapping[str, Any], roles: Mapping[str, str]) -> dict[str, str]:
    facts = {}
    for role, column in roles.items():
        value = record.get(column)
        if isinstance(value, list | tuple) and (role == "caption" or len(value) < 2):
            value = next(iter(value), None)
        text = "" if value is None else str(value).replace("\r\n", "\n").strip()
        is_missing = not text or (role != "caption" and text in _MISSING)
        if not is_missing and role != "image":
            whole = text.encode(errors="replace").decode()  # JSON can hold half a character
            facts[role] = unicodedata.normalize("NFC", whole)
    return facts


def plain(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def words(name: str) -> list[str]:
    return re.findall(r"t10k|[a-z]+|\d+", name.lower())


def split_in(name: str) -> dict[str, str]:
    """The split that the name of a file of many images gives, as in train-00001.parquet."""
    named = [SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS]
    if named[-2:] == ["train", "validation"] and re.search(r"train[-_+ ]val", name.lower()):
        return {"split": "train"}
    return {"split": named[-1]} if named else {}


def tidy(name: str) -> str:
    """A file's name as every system would spell it."""
    printable = name.replace("\\", "/").encode(errors="surrogateescape").decode(errors="replace")
    return unicodedata.normalize("NFC", printable)
