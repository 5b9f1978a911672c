"""A source's splits, checked against what the task reads, with a validation split cut out."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from vdm.data import signatures
from vdm.data.columns import Lazy, Values, watched
from vdm.data.regions import Places
from vdm.data.source import Columns, Source
from vdm.errors import UserError

_MOST_FOR_VALIDATION, _FEWEST_EXAMPLES = 1024, 20
# Whole groups are cut, so a share of data in a few groups can come out far larger than asked.
_LARGEST_SHARE = 0.4

_Examples = TypeVar("_Examples")


class Field(NamedTuple):
    """The shape and type of one example's field. Unlike JAX's own description, it can be text."""

    shape: tuple[int, ...]
    dtype: np.dtype


Spec = Mapping[str, jax.ShapeDtypeStruct | Field]

_SPLITS = ("train", "test", "validation")
_ROWS_AT_ONCE = 100_000  # Fingerprints depend on both.
# Fields that count only for a task that reads them: mending a caption must not restart any other.
_DESCRIPTIVE = ("names", "captions", "other_captions", "labels", "groups", "signatures")
_MENDS = {
    "captions": " Add them, set data.caption, or take text out of model.conditions.",
    "labels": " Add them, or take class out of model.conditions.",
}


@dataclasses.dataclass(frozen=True)
class Split:
    """Some rows of `columns`. `split[indices]` is a batch of the fields in `spec`."""

    columns: Columns
    rows: np.ndarray
    spec: Spec
    fingerprint: str = ""  # of the columns

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray | slice) -> Columns:
        return self.select(self.all_fields(indices))

    def column(self, name: str) -> Lazy:
        """Returns one field of these rows, whether or not it is in `spec`."""
        column = self.columns[name]
        return Lazy(column.__getitem__, self.rows, column.shape[1:], column.dtype)

    def is_in_bucket(self, name: str) -> bool:
        return isinstance(column := self.columns.get(name), Lazy) and column.is_in_bucket

    def shuffled(self, most: int) -> "Split":
        """Returns up to `most` of its rows, in an order that is always the same."""
        return dataclasses.replace(
            self, rows=np.random.RandomState(0).permutation(self.rows)[:most]
        )

    def with_fields(self, columns: Mapping[str, Any], spec: Spec) -> "Split":
        return dataclasses.replace(self, columns={**self.columns, **columns}, spec=spec)

    def with_swapped(self, names: Iterable[str]) -> "Split":
        """Returns the split with each example's `names` taken from one other, fixed example."""
        ring, slots = self.shuffled(len(self)).rows, np.arange(self.rows.max() + 1)
        slots[ring] = np.roll(ring, 1)
        whole = dataclasses.replace(self, rows=slots)
        return self.with_fields({name: whole.column(name) for name in names}, self.spec)

    def all_fields(
        self, indices: np.ndarray | slice, uniforms: np.ndarray | None = None
    ) -> Columns:
        """Returns a batch with the fields outside `spec` too, unless they are read lazily.

        `uniforms` draw among each example's captions. Without them, the first caption counts.
        """
        rows = self.rows[indices]
        return {
            name: column.drawn(rows, uniforms)
            if isinstance(column, Lazy) and uniforms is not None
            else column[rows]
            for name, column in self.columns.items()
            if name in self.spec or not isinstance(column, Lazy)
        }

    def select(self, batch: Columns) -> Columns:
        return {name: np.asarray(batch[name], spec.dtype) for name, spec in self.spec.items()}


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The splits, each with a column of `signatures`.

    Attributes:
      sampled_fingerprint: The fingerprint of a sample of large data, by which older runs name it.
      ignored: The source's splits and fields that aren't used, with the reasons.
      places: For measurements, where each split's values lie.
      excluded: How many examples each held-out split has lost, since they were trained on.
      contaminated: How many such examples an official test split has kept.
    """

    splits: Mapping[str, Split]
    fingerprint: str
    sampled_fingerprint: str
    has_official_test: bool
    ignored: Mapping[str, str]
    places: Mapping[str, Places] = dataclasses.field(default_factory=dict)
    excluded: Mapping[str, int] = dataclasses.field(default_factory=dict)
    contaminated: int = 0

    def is_named_by(self, stored_fingerprint: str | None) -> bool:
        return stored_fingerprint in (self.fingerprint, self.sampled_fingerprint)

    @functools.cached_property
    def training_signatures(self) -> np.ndarray:
        train = self.splits["train"]
        if isinstance(column := train.columns["signatures"], Lazy):
            # The windows of one example share a slot, and may be millions.
            slots = column.slots[train.rows]
            return column.fetch(slots[np.sort(np.unique(slots, return_index=True)[1])])
        return train.column("signatures")[:]


def checked_dataset(
    loaded: Mapping[str, Columns],
    source: Source,
    spec: Spec,
    validation_size: int,
    validation_share: float,
) -> Dataset:
    """Returns the dataset of what `source.load` gave."""
    if "train" not in loaded:
        raise UserError(f"{source.description} must have a train split.")
    splits = {
        name: checked_split(f"The {name} split of {source.description}", loaded[name], source, spec)
        for name in _SPLITS
        if name in loaded
    }
    identity = fingerprint(fingerprinted(loaded, spec))
    splits = {
        name: dataclasses.replace(_with_signatures(split, source), fingerprint=f"{identity} {name}")
        for name, split in splits.items()
    }
    if not source.makes_validation:
        splits = with_validation(splits, validation_size, validation_share, len, _cut)
    ignored = {
        f"the split {name}": "the splits are train, validation and test"
        for name in loaded.keys() - _SPLITS
    }
    for fields in loaded.values():
        # Our own caches hold the fields of several tasks, which is nothing to report.
        if "signatures" not in fields:
            unread = sorted(fields.keys() - {*spec, *_DESCRIPTIVE, "conditioning"})
            ignored |= {f"the field {name}": "the task doesn't read it" for name in unread}
    return Dataset(splits, identity, identity, source.has_official_test, ignored, source.places())


def checked_split(what: str, columns: Columns, source: Source, spec: Spec) -> Split:
    """Returns `columns` as a split, or raises a `UserError` that begins with `what`."""
    if not (isinstance(columns, Mapping) and all(hasattr(x, "shape") for x in columns.values())):
        raise UserError(f"{what} must be a dict of NumPy arrays, such as {{'images': array}}.")
    lengths = {name: len(column) for name, column in columns.items()}
    count = max(lengths.values(), default=0)
    if count == 0:
        raise UserError(f"{what} is empty.")
    if min(lengths.values()) != count:
        raise UserError(f"{what} has fields of different lengths: {lengths}.")
    columns = {"conditioning": np.zeros(count, np.uint8), **columns}
    for name, field in spec.items():
        if name not in columns:
            mend = _MENDS.get(name, "")
            raise UserError(f"{what} has no {name!r}, which the task reads.{mend}")
        if columns[name].shape[1:] != field.shape:
            raise UserError(
                f"{what} has {name} of shape {columns[name].shape}, but the model takes "
                f"{('n', *field.shape)}."
            )
    if "images" in spec and source.levels and not isinstance(columns["images"], Lazy):
        check_levels(what, columns["images"], source.levels)
    guarded: dict[str, Any] = {name: watched(columns[name]) for name in spec}
    return Split(columns | guarded, np.arange(count), spec)


def _with_signatures(split: Split, source: Source) -> Split:
    """A cache has them already. For other sources they are computed when they are read."""
    if isinstance(split.columns.get("signatures"), Lazy):
        return split
    images = split.columns.get("images")
    has_pictures = images is not None and len(images.shape) == 4 and images.dtype.kind in "iu"
    names = sorted(split.columns.keys() - {*_DESCRIPTIVE, "conditioning"}) or sorted(split.spec)

    def fetch(rows: np.ndarray) -> np.ndarray:
        if has_pictures:
            return signatures.of_levels(split.columns["images"][rows], source.levels)
        fields = zip(*(split.columns[name][rows].tolist() for name in names), strict=True)
        return signatures.of_bytes(*(ascii(example).encode() for example in fields))

    def in_pieces(rows: np.ndarray) -> np.ndarray:
        return np.concatenate(list(map(fetch, np.array_split(rows, 1 + len(rows) // 4096))))

    column = Lazy(in_pieces, split.rows, (signatures.WORDS,), np.dtype(np.int64))
    return split.with_fields({"signatures": column}, split.spec)


def check_levels(what: str, images: np.ndarray, levels: int) -> None:
    wanted = f"whole numbers from 0 to {levels - 1}"
    if not np.issubdtype(images.dtype, np.integer):
        raise UserError(f"{what} has images of type {images.dtype}, but they must be {wanted}.")
    limits = np.iinfo(images.dtype)
    if limits.min == 0 and limits.max < levels:
        return  # The type settles it, without reading what may be gigabytes on disk.
    if images.min() < 0 or images.max() >= levels:
        raise UserError(
            f"{what} has values from {images.min()} to {images.max()}, but they must be {wanted}."
        )


def _cut(train: Split, size: int) -> tuple[Split, Split]:
    if "groups" in train.columns:  # Copies of an image, or a patient's images, stay together.
        is_held = _first_groups(train.columns["groups"], size)
    else:
        # The same for every seed. NumPy promises never to change RandomState's stream.
        is_held = np.zeros(len(train), bool)
        is_held[np.random.RandomState(0).permutation(len(train))[:size]] = True
    rest, held = (dataclasses.replace(train, rows=np.flatnonzero(x)) for x in (~is_held, is_held))
    return rest, held


def _first_groups(keys: np.ndarray, count: int) -> np.ndarray:
    """Returns a mask of at least `count` examples in whole groups, which any larger one holds."""
    # The low bits, since the high ones chose the test split.
    ranks = keys % 2**40
    return ranks <= np.partition(ranks, count - 1)[count - 1]


def fingerprinted(loaded: Mapping[str, Columns], spec: Spec) -> list[Columns]:
    """Returns the columns of each split that count for the fingerprint."""
    names = {name for name in loaded["train"] if name in spec or name not in _DESCRIPTIVE}
    if "captions" in spec:
        names.add("other_captions")
    splits = [loaded[name] for name in _SPLITS if name in loaded]
    return [{name: columns[name] for name in names & columns.keys()} for columns in splits]


def _all_rows(column: Values) -> Iterator[np.ndarray]:
    return (column[i : i + _ROWS_AT_ONCE] for i in range(0, len(column), _ROWS_AT_ONCE))


def fingerprint(
    splits: Iterable[Columns], pieces: Callable[[Values], Iterable[np.ndarray]] = _all_rows
) -> str:
    """Returns a hash of the columns. `pieces` gives the rows of a column that count."""
    digest = hashlib.sha256()
    for columns in splits:
        for name in sorted(columns):
            column = columns[name]
            digest.update(f"{name} {column.dtype} {column.shape}".encode())
            if isinstance(column, Lazy) and column.fingerprint:
                digest.update(column.fingerprint.encode())
                continue
            for rows in pieces(column):
                is_text = rows.dtype == object
                digest.update(
                    ascii(rows.tolist()).encode() if is_text else np.ascontiguousarray(rows).data
                )
    return digest.hexdigest()[:16]


def size_for(count: int, share: float) -> int:
    """Returns how many of `count` training examples that share takes for validation."""
    if count < _FEWEST_EXAMPLES:
        return 0
    return min(math.floor(round(count * share, 6)), _MOST_FOR_VALIDATION)


def with_validation(
    splits: Mapping[str, _Examples],
    size: int,
    share: float,
    count: Callable[[_Examples], int],
    cut: Callable[[_Examples, int], tuple[_Examples, _Examples]],
) -> dict[str, _Examples]:
    """Returns the splits with a validation split of that size, or else of that share.

    A size is kept to or refused, while a share gives way to data that has no room for it. `cut`
    returns the rest of some examples, and at least so many of them.
    """
    if "validation" in splits:
        if size:
            raise UserError(
                "The data has a validation split already. Leave data.validation_size at 0."
            )
        return dict(splits)
    total = count(splits["train"])
    if size and size >= total:
        raise UserError(
            f"data.validation_size is {size}, which leaves none of the {total} training examples "
            "to train on."
        )
    if not (wanted := size or size_for(total, share)):
        return dict(splits)
    train, validation = cut(splits["train"], wanted)
    if not size and count(validation) > _LARGEST_SHARE * total:
        return dict(splits)
    if not count(train):
        raise UserError(f"data.validation_size is {size}, which takes every group of examples.")
    return {**splits, "train": train, "validation": validation}
