"""What each sample is asked to be."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from vdm.data.source import Columns


@dataclasses.dataclass(frozen=True)
class Brief:
    """Sample i gets entry i of each field, and a field that runs out starts again.

    Attributes:
      fields: Arrays, which `Task.sample` receives as keyword arguments.
      notes: The same in words, such as the prompts, for `samples.jsonl`.
    """

    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __or__(self, other: "Brief") -> "Brief":
        return Brief({**self.fields, **other.fields}, {**self.notes, **other.notes})

    def arrays(self, numbers: np.ndarray) -> Columns:
        return {name: field[numbers % len(field)] for name, field in self.fields.items()}

    def note(self, number: int) -> dict[str, Any]:
        return {name: entries[number % len(entries)] for name, entries in self.notes.items()}

    def caption(self, number: int) -> str:
        note = self.note(number)
        return ", ".join(str(note[name]) for name in ("label", "prompt") if name in note)
