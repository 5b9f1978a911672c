"""Turns the labels that files and folders give into class numbers."""

import itertools
import re
from collections.abc import Mapping, Sequence

from vdm.data.source import NO_LABEL

# Whole numbers up to this are class numbers already. Larger ones are names, such as a product's.
_LARGEST_CLASS = 100_000


def of_folders(paths: Sequence[tuple[int, str]]) -> dict[tuple[int, str], str]:
    """Labels each (1 if for evaluation, folder) by the first level where the folders differ."""
    parts = {key: key[1].split("/") if key[1] else [] for key in paths}
    own = [folders for (part, _), folders in parts.items() if part == 0 and folders]
    above = {tuple(folders[:depth]) for folders in own for depth in range(len(folders))}
    own = [folders for folders in own if tuple(folders) not in above]  # not a stray cover picture
    shared = len(
        list(itertools.takewhile(lambda level: len({*level}) == 1, zip(*own, strict=False)))
    )
    labels = {key: f[shared] for key, f in parts.items() if key[0] == 0 and len(f) > shared}
    classes = set(labels.values())
    if len(classes) < 2:
        return {}
    for key, folders in parts.items():
        if key[0] and (known := [folder for folder in folders if folder in classes]):
            labels[key] = known[0]
    return labels


def is_number(label: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.0+)?", label)) and float(label) < _LARGEST_CLASS


def numbered(labels: Sequence[str], names: Sequence[str]) -> tuple[Mapping[str, int], list[str]]:
    """Each label's number, and each number's name. `names` are those that the data has for them."""
    if all(map(is_number, labels)):
        numbers = {label: max(NO_LABEL, int(float(label))) for label in labels}
        count = max(numbers.values(), default=-1) + 1
        return numbers, [*names, *map(str, range(len(names), count))]
    ordered = sorted(labels)
    return {label: number for number, label in enumerate(ordered)}, ordered
