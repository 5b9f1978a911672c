"""Which of some named arrays are images, and which are their labels, captions, groups or splits."""

import collections
import posixpath
import re
from collections.abc import Sequence

from vdm.data.ingest.entries import Reading, split_in, words
from vdm.data.ingest.formats.array_files import Array
from vdm.errors import UserError

_ROLES = {
    **dict.fromkeys("x image images img imgs data".split(), "image"),
    **dict.fromkeys("y label labels target targets class classes".split(), "label"),
    **dict.fromkeys("text texts caption captions".split(), "caption"),
    **dict.fromkeys("split splits".split(), "split"),
}
_NOISE = {"npy", "npz", "gz", "idx", "ubyte"}


def images_among(arrays: Sequence[Array], reading: Reading) -> list[Array]:
    numeric = [array for array in arrays if array.dtype.kind in "buif" and all(array.shape)]
    found = [array for array in numeric if len(array.shape) in (3, 4)]
    if not found and len({array.file for array in arrays}) > 1:
        # One grey image a file, unless labels or proportions show rows of flattened images.
        lengths = {array.shape[0] for array in arrays if len(array.shape) == 1}
        found = [a for a in numeric if len(a.shape) == 2 and max(a.shape) <= 4 * min(a.shape)]
        found = [] if any(array.shape[0] in lengths for array in found) else found
    listed = ", ".join(f"{array.name} {array.shape}" for array in arrays[:6])
    if not found:
        raise UserError(
            f"None of these arrays holds images: {listed}. Reshape them to [n, height, width] or "
            "[n, height, width, channels]. For series and volumes, use --config=arrays."
        )
    if wanted := set(words(reading.image_column)):
        named = [array for array in found if wanted <= set(words(array.key))]
        if not named:
            raise UserError(f"data.image_column is {reading.image_column}, but there are {listed}.")
    else:
        named = [array for array in found if "image" in map(_ROLES.get, words(array.key))]
    found = _plainest(named) or found
    places = [(array.file, split_in(array.name).get("split")) for array in found]
    if len(set(places)) < len(places):
        raise UserError(
            f"Several arrays could be the images: {listed}. Choose with data.image_column."
        )
    return found


class Companions:
    """Finds the arrays that go with an array of images."""

    def __init__(self, others: Sequence[Array], reading: Reading, is_alone: bool) -> None:
        """`is_alone`: there is only one array of images, so that all the others may be its."""
        chosen = {
            "label": reading.label_column,
            "caption": reading.caption_column,
            "group": reading.split_by,
        }
        self._roles = {word: role for word, role in _ROLES.items() if not chosen.get(role)}
        self._roles |= {word: role for role, name in chosen.items() for word in words(name)}
        self._ignored = {*_ROLES, *self._roles, *_NOISE, *words(reading.image_column)}
        self._is_alone = is_alone
        self._by_place = collections.defaultdict[object, list[Array]](list)
        for other in others:
            for place in self._places(other):
                self._by_place[place].append(other)

    def of(self, images: Array, count: int) -> dict[str, Array]:
        by_role = collections.defaultdict[str, dict[str, Array]](dict)
        for place in self._places(images):
            for other in self._by_place[place]:
                role = next(filter(None, map(self._roles.get, words(other.key))), "image")
                if role != "image" and not {"names", "classes"} & _misfit_words(other, count):
                    by_role[role][other.name] = other
        return {
            role: _one_of(role, [*found.values()], images, count) for role, found in by_role.items()
        }

    def _places(self, array: Array) -> list[object]:
        """Arrays go together if they share one: a name but for its role, or a file and a split."""
        stem = [w for w in words(re.sub(r"idx\d", "", array.name)) if w not in self._ignored]
        split = split_in(array.name).get("split")
        return [tuple(stem), (None if self._is_alone else array.file, split, "by file")]


def _one_of(role: str, candidates: list[Array], images: Array, count: int) -> Array:
    best, *rivals = _plainest(candidates)
    if rivals:
        key = "data.split_by" if role == "group" else f"data.{role}_column"
        raise UserError(f"{best.name} or {rivals[0].name} could be the {role}s. Choose with {key}.")
    if _misfit_words(best, count):
        raise UserError(
            f"{best.name} is {best.shape}, but must have one {role} for each of the {count:,} "
            f"images in {images.name}."
        )
    return best


def _misfit_words(array: Array, count: int) -> set[str]:
    """Returns the words of an array's name, unless it has one entry for each image.

    A list of classes, for instance, hasn't.
    """
    return set() if (array.shape or (1,)) in ((count,), (count, 1)) else set(words(array.key))


def _plainest(arrays: Sequence[Array]) -> list[Array]:
    """Drops arrays whose name extends another's, such as image_masks beside images."""

    def folder_and_words(array: Array) -> tuple[str, frozenset[str]]:
        meanings = (_ROLES.get(word, word) for word in words(array.key) if not word.isdecimal())
        return posixpath.dirname(array.file), frozenset(meanings)

    names = set(map(folder_and_words, arrays))
    return [
        array
        for array, (folder, own) in zip(arrays, map(folder_and_words, arrays), strict=True)
        if not any((folder, own - {word}) in names for word in own if not split_in(word))
    ]
