"""Turns the labels that files and folders give into class numbers."""

import collections
import itertools
import re
from collections.abc import Collection, Mapping, Sequence

from vdm.data.ingest.entries import MISSING, Reading
from vdm.data.source import NO_LABEL
from vdm.errors import UserError

# Whole numbers up to this are class numbers already. Larger ones are names, such as a product's.
_LARGEST_CLASS = 100_000
_NUMBER = re.compile(r"-?\d+(\.0+)?|-?\d\.\d+e[+-]\d+")  # The second is numpy.savetxt's.

# For each label, the splits that the data marks its examples with. Unmarked ones count as train.
Marks = Mapping[str, Collection[str]]
Numbering = tuple[dict[str, int], list[str]]  # Each label's number, and each number's name.


def of_folders(paths: Sequence[tuple[int, str]]) -> dict[tuple[int, str], str]:
    """Labels each (1 if for evaluation, folder) by the first level where the folders differ."""
    parts = {key: key[1].split("/") if key[1] else [] for key in paths}
    own = [folders for (part, _), folders in parts.items() if part == 0 and folders]
    above = {tuple(folders[:depth]) for folders in own for depth in range(len(folders))}
    # A stray cover picture makes no class.
    own = [folders for folders in own if tuple(folders) not in above]
    shared = len(
        list(itertools.takewhile(lambda level: len({*level}) == 1, zip(*own, strict=False)))
    )
    labels = {key: f[shared] for key, f in parts.items() if key[0] == 0 and len(f) > shared}
    if len(set(labels.values())) < 2:
        return {}
    classes = {label.casefold() for label in labels.values()}
    held_out = {key: folders for key, folders in parts.items() if key[0]}
    parents = set()
    for key, folders in held_out.items():
        if known := [i for i, folder in enumerate(folders) if folder.casefold() in classes]:
            labels[key] = folders[known[0]]
            parents.add(tuple(folders[: known[0]]))
    for key, folders in held_out.items():  # A class that training lacks lies beside the others.
        if depths := [i for i in range(len(folders)) if tuple(folders[:i]) in parents]:
            labels.setdefault(key, folders[depths[-1]])
    return labels


def is_number(label: str) -> bool:
    value = float(label) if _NUMBER.fullmatch(label) else 0.5
    return value.is_integer() and value < _LARGEST_CLASS


def numbered(marks: Marks, names: Sequence[str], reading: Reading, are_folders: bool) -> Numbering:
    """Returns each label's class number, and the names of the classes.

    `names` are those that the data has for its class numbers.
    """
    # NA is a gap among numbers, but among names it may be North America.
    given = [label for label in marks if are_folders or label not in MISSING]
    if not all(map(is_number, given)):
        return _of_names(marks, reading.label_case, are_folders)
    values = {label: int(float(label)) for label in given}
    trained = {value for label, value in values.items() if "train" in marks[label]}
    if _are_negatives_classes(trained, bool(names), reading.negative_labels):
        ordered = sorted(set(values.values()))
        return {label: ordered.index(x) for label, x in values.items()}, [*map(str, ordered)]
    numbers = {label: max(NO_LABEL, value) for label, value in values.items()}
    count = max(numbers.values(), default=-1) + 1
    return numbers, [*names, *map(str, range(len(names), count))]


def _are_negatives_classes(trained: set[int], has_names: bool, choice: str) -> bool:
    negative = sorted(value for value in trained if value < 0)
    if choice != "auto" or has_names or not negative:
        return choice == "classes"
    if trained == {-1, 1}:
        return True
    if negative == [-1] and not trained >= {0, 1} >= trained - {-1}:
        return False
    raise UserError(
        f"The labels go from {negative[0]} to {max(trained)}. Set data.negative_labels to classes "
        "if those below 0 are classes, or to none if they mean that an example has no label."
    )


def _of_names(marks: Marks, case: str, are_folders: bool) -> Numbering:
    spellings = collections.defaultdict[str, list[str]](list)
    for label in sorted(marks, key=lambda label: ("train" not in marks[label], label)):
        spellings[label if case == "keep" else label.casefold()].append(label)
    for same in spellings.values() if case == "auto" else ():
        if sum(len(marks[x]) for x in same) > len({mark for x in same for mark in marks[x]}):
            raise UserError(
                f"The labels {same[0]!r} and {same[1]!r} differ only in letter case. Set "
                "data.label_case to ignore if they are one class, or to keep if they are two."
            )
    # A folder that only evaluation has comes last, so that adding one renumbers no trained class.
    ordered = sorted(
        spellings.values(),
        key=lambda same: (are_folders and "train" not in marks[same[0]], same[0]),
    )
    numbers = {label: number for number, same in enumerate(ordered) for label in same}
    return numbers, [same[0] for same in ordered]
