"""Finds each target's input, by name or by row."""

from pathlib import Path

import numpy as np

from vdm.data.arrays.examples import Examples
from vdm.errors import UserError
from vdm.io import storage

_USUAL_FOLDERS = (
    *(("input", "target"), ("inputs", "targets"), ("input", "output"), ("input", "gt")),
    *(("lr", "hr"), ("lq", "gt"), ("noisy", "clean"), ("blur", "sharp"), ("source", "target")),
)


def partners(targets: Examples, inputs: Examples) -> np.ndarray:
    """Returns the number of each target's input."""
    is_one_file = all(len({x.file for x in side.arrays}) == 1 for side in (targets, inputs))
    ours, theirs = (_rows_by_name(side, is_one_file) for side in (targets, inputs))
    sides = ((targets, ours, theirs, "input"), (inputs, theirs, ours, "target"))
    for side, own, others, lack in sides:
        if alone := [name for name in own if name not in others]:
            name = side.arrays[side.array_numbers[own[alone[0]][0]]].name
            more = f", and nor have {len(alone) - 1:,} more" * (len(alone) > 1)
            raise UserError(
                f"{name} has no {lack} of its name{more}. The files of a pair must have the same "
                "name, apart from the ending."
            )
    for name, rows in ours.items():
        if len(rows) != len(theirs[name]):
            raise UserError(
                f"{targets.name(rows[0])} is the first of {len(rows):,} targets, but its inputs "
                f"are {len(theirs[name]):,}. They are matched by row, so they must be as many."
            )
    return np.concatenate([theirs[name] for name in ours])


def _rows_by_name(examples: Examples, is_one_file: bool) -> dict[str, np.ndarray]:
    bounds = np.searchsorted(examples.array_numbers, np.arange(len(examples.arrays) + 1))
    found: dict[str, np.ndarray] = {}
    for number, array in enumerate(examples.arrays):
        file, split = examples.stem(number)
        if (name := split if is_one_file else f"{file} {split}") in found:
            raise UserError(f"{array.name} has the name of another file, apart from its ending.")
        found[name] = np.arange(bounds[number], bounds[number + 1])
    return found


def require_no_pairs(path: Path, way_out: str = "") -> None:
    """Refuses a folder that looks like one of inputs and targets.

    Read as one data set, inputs and targets would be mixed, and pairs torn across the splits.
    """
    for folder in (path, *(path / name for name in ("train", "training"))):
        by_name = {name.lower(): folder / name for name in storage.names_in(folder)}
        for names in (names for names in _USUAL_FOLDERS if by_name.keys() >= {*names}):
            inputs, targets = (by_name[name] for name in names)
            if _stems(inputs) & _stems(targets):
                raise UserError(
                    f"{inputs} and {targets} have files of the same names, and so look like pairs. "
                    f"Use --config=pairs --config.data.path={targets} "
                    f"--config.data.input_path={inputs}.{way_out}"
                )


def _stems(folder: Path) -> set[str]:
    return {name.partition(".")[0] for name in storage.names_in(folder)}
