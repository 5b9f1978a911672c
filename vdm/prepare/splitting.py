"""Decides each example's split: as the data says, or by a hash of its content or of its group."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from vdm.data import signatures
from vdm.errors import UserError
from vdm.prepare.entries import SPLIT_WORDS, words
from vdm.prepare.rules import USUAL, Rules

SPLITS = ("train", "validation", "test")
_HASHES = 2**63


@dataclasses.dataclass(frozen=True)
class Splitting:
    test_share: float = 0.1
    split_by: str = ""
    use_splits: bool = True
    keep_order: bool = False  # that of the names, for a data set whose order is known
    rules: Rules = USUAL

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """Returns the hash that each signature is split by, which its copies and twins share."""
        grouped = signatures.related_groups if self.rules.joins_twins else signatures.copy_groups
        groups, hashes = grouped(rows), rows[:, signatures.SOURCE]
        # The least hash would favour the held-out side, so bits that choose no split pick one.
        order = np.lexsort((hashes, hashes % 2**16))
        return hashes[order[np.unique(groups[order], return_index=True)[1]]][groups]


def held_out_below(share: float) -> int:
    """Returns the key below which an example is held out. That depends on no other example."""
    return min(int(share * _HASHES), _HASHES - 1)


class FolderSplits:
    """Tells the folders that are splits from those that may be labels, given every path."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.marks = _split_folders(paths)
        self._with_classes = {
            tuple(folders[:depth])
            for folders in (path.split("/") for path in paths if path)
            for depth, folder in enumerate(folders)
            if folder not in self.marks
        }

    def of(self, path: str) -> tuple[str | None, list[str]]:
        """Returns a path's split, if it has one, and its other folders."""
        folders, mark, others = path.split("/") if path else [], None, []
        for depth, folder in enumerate(folders):
            own = self.marks.get(folder)
            # Unzipping often leaves train/train, but beside train/bus that is a class.
            is_repeated = own == mark and tuple(folders[:depth]) not in self._with_classes
            if own and (mark is None or is_repeated):
                mark = own
            else:
                others.append(folder)
        return mark, others


def _split_folders(paths: Iterable[str]) -> dict[str, str]:
    """Returns the names of folders that are splits.

    A name such as train2017 or training_set is one only if another is the same but for its split,
    since bullet_train is a class.
    """
    families = collections.defaultdict[tuple[str, ...], dict[str, str]](dict)
    for name in {name for path in paths for name in path.split("/")}:
        if marks := [SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS]:
            rest = tuple(w for w in words(name) if w not in SPLIT_WORDS and not w.isdecimal())
            families[rest][name] = marks[0]
    return {
        name: mark
        for family in families.values()
        for name, mark in family.items()
        if name.lower() in SPLIT_WORDS or {*family.values()} > {"train"}
    }


def split_named(mark: str, example: str) -> str:
    if mark.lower() not in SPLIT_WORDS:
        raise UserError(
            f"{example} has the split {mark!r}, which isn't train, val or test. Rename it, or "
            "set --config.data.use_splits=False."
        )
    return SPLIT_WORDS[mark.lower()]


def meanings(
    counts: Mapping[str | None, int], has_eval_path: bool, unit: str = "images"
) -> dict[str | None, str | None]:
    """Returns where the examples of each mark go: a split, `hash`, or None for left out."""
    marked = {mark for mark in counts if mark}
    unmarked, rest = counts.get(None, 0), "train" if has_eval_path else "hash"
    if "train" in marked and unmarked > counts["train"] / 4:
        raise UserError(
            f"{counts['train']:,} {unit} are in a train split, and {unmarked:,} in no split. Move "
            "those into one; or, if train is a label, set --config.data.use_splits=False."
        )
    if "train" not in marked and not unmarked:  # A lone test.npz is such a case.
        if len(marked) > 1:
            raise UserError(
                "The data has a validation and a test split, but none to train on. To pool them, "
                "set --config.data.use_splits=False."
            )
        return dict.fromkeys(marked, rest)
    result: dict[str | None, str | None] = {mark: mark for mark in marked}
    result[None] = None if "train" in marked else "train"
    if has_eval_path:
        result["test"] = None
    elif "test" not in marked and "validation" in marked:
        result["validation"] = "test"
    elif "test" not in marked:
        result |= {mark: "hash" for mark, split in result.items() if split == "train"}
    return result
