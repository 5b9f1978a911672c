"""A folder of meshes, or of `.npz` files of voxels, with its tables and sidecars."""

import collections
import contextlib
import dataclasses
import functools
import json
import posixpath
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vdm.data.ingest.entries import (
    Entry,
    Found,
    Ignored,
    Outcome,
    Reading,
    Row,
    Sidecar,
    Unusable,
    composed,
    plain,
    tidy,
)
from vdm.data.ingest.formats import folders, loose
from vdm.data.ingest.formats.reading import lone_table
from vdm.errors import UserError
from vdm.geometry import voxels
from vdm.geometry.rendering import render
from vdm.geometry.voxels import Voxels

_MESHES, _ARRAYS = (".glb", ".gltf", ".obj", ".ply", ".stl"), (".npz",)
_UNREADABLE = (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)
_OUTLINE_RESOLUTION = 16
_FILE_COLUMNS = ("mesh", "shape", "sha256")
_VIEW_COLUMNS = ("view", "render", "picture", "image", "image_path", "image_file", "img")


@dataclasses.dataclass(frozen=True)
class ShapeReading(Reading):
    """How the columns of a table of shapes are read.

    The role `image` is the shape's file, and `view` is a picture of it.
    """

    def columns(self, names: Iterable[str], where: str = "") -> dict[str, str]:
        known = {plain(name): name for name in names}
        roles = super().columns(known.values(), where)
        files = [known[name] for name in _FILE_COLUMNS if name in known]
        is_vague = plain(roles.get("image", "image")) in _VIEW_COLUMNS
        if files and not self.image_column and (is_vague or "mesh" in known):
            roles["image"] = files[0]
        views = [known[name] for name in _VIEW_COLUMNS if name in known]
        views = [name for name in views if name != roles.get("image")]
        return roles | ({"view": views[0]} if views else {})


class _Located(NamedTuple):
    path: Path
    root: Path


def found_in(path: Path, reading: Reading, features: int) -> Found:
    """Yields the shapes at `path`, with what their table says of them.

    A row may leave out the file's folder and ending, as TRELLIS's do.
    """
    table, endings = lone_table(path), _ARRAYS if features else _MESHES
    listed = list(folders.files_in(table.parent if table else path))
    shapes = [file for file in listed if file.path.suffix.lower() in endings]
    if not shapes:
        raise UserError(
            f"{path} holds no {', '.join(endings)} file. Set data.features to 0 for meshes, and "
            "for .npz files to the number of their features."
        )
    yield from folders.passed_over(table.parent if table else path)
    paths = {composed(file.name): file.path for file in listed}
    stems = collections.Counter(file.path.stem for file in shapes)
    by_stem = {file.path.stem: file.name for file in shapes if stems[file.path.stem] == 1}
    by_stem |= {posixpath.splitext(file.name)[0]: file.name for file in shapes}
    views, others = set(), []
    for name, file in listed:
        ending = file.suffix.lower()
        if ending in endings:
            locate: Any = functools.partial(_Located, file, file.parents[name.count("/")])
            yield Entry(name, locate, name.split("/")[:-1])
        elif file == table or (not table and file.name.lower() in loose.TABLES):
            for item in loose.table_in(file.open("rb"), name, reading, None):
                if isinstance(item, Row):
                    views.add((item := _completed(item, by_stem, paths)).facts.get("view_path"))
                yield item
        elif ending in (".txt", ".cls"):
            yield Sidecar(name, file.read_bytes())
        else:
            others.append((name, file))
    for name, file in others:
        if str(file) not in views:  # The cache takes back those that a mesh turns out to name.
            yield Ignored(name, f"it is no {'/'.join(endings)} file, and no shape names it")


def _completed(row: Row, by_stem: dict[str, str], paths: dict[str, Path]) -> Row:
    """A view is one of the files that were listed, so that no table can reach outside."""
    facts = dict(row.facts)
    if (cell := facts.get("caption", [""])[0]).startswith('["'):  # TRELLIS has a list in each cell.
        with contextlib.suppress(ValueError):
            facts["caption"] = list(map(str, json.loads(cell)))
    if "view" in facts:
        name = posixpath.normpath(posixpath.join(row.scope, tidy(facts["view"])))
        facts["view_path"] = str(paths.get(name, ""))
    return row._replace(name=by_stem.get(row.name, row.name), facts=facts)


class Shape(NamedTuple):
    voxels: Voxels
    view: np.ndarray
    outline: np.ndarray  # Occupied voxels that no config key changes, by which it is recognised.
    has_colour: bool = True
    missing: Sequence[str] = ()
    used: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class VoxelGrid:
    """What shapes are brought to. With 0 `features` they come from meshes."""

    resolution: int
    most_voxels: int
    features: int
    up_axis: str
    view_size: int

    @property
    def channels(self) -> int:
        return self.features or voxels.MESH_FEATURES

    def read(self, name: str, content: Any, window: None) -> Iterator[Outcome]:
        yield None, self._from_arrays(content.path) if self.features else self._from_mesh(*content)

    def picture(self, shape: Voxels, size: int) -> np.ndarray:
        tints = voxels.colours(shape, are_colours=not self.features)
        x, y, z = shape.coords.T
        is_lying = self.features and self.up_axis == "z"  # Only meshes were turned.
        coords = np.stack([x, z, self.resolution - 1 - y], axis=1) if is_lying else shape.coords
        return render(voxels.cubes(coords, tints, self.resolution), size)

    def _from_mesh(self, path: Path, root: Path) -> Shape:
        from vdm.geometry import mesh_files  # trimesh is slow to import.

        try:
            mesh, has_colour, missing, used = mesh_files.read(path, self.up_axis, root)
        except MemoryError:
            raise
        except Exception as error:  # trimesh's readers raise many types for a broken file.
            raise Unusable(f"it is broken ({str(error) or type(error).__name__})") from error
        view = render(mesh, self.view_size)
        shape = outline = voxels.voxelised(mesh, self.resolution)
        if (self.resolution, self.up_axis) != (_OUTLINE_RESOLUTION, "y"):
            outline = voxels.voxelised(mesh_files.as_saved(mesh, self.up_axis), _OUTLINE_RESOLUTION)
        return Shape(shape, view, outline.coords, has_colour, missing, used)

    def _from_arrays(self, path: Path) -> Shape:
        try:
            with np.load(path, allow_pickle=False) as arrays:
                coords, feats = arrays["coords"], arrays["feats"].astype(np.float32)
        except _UNREADABLE as error:
            raise Unusable(f"its coords and feats can't be read ({error})") from error
        if coords.shape[1:] != (3,) or feats.shape != (len(coords), self.features):
            raise Unusable(
                f"it has coords of {coords.shape} and feats of {feats.shape}, but they must be "
                f"(n, 3) and (n, {self.features}), as data.features says"
            )
        if not (len(coords) and coords.dtype.kind in "iu" and np.isfinite(feats).all()):
            raise Unusable("it needs some voxels, with whole coords and finite feats")
        if coords.min() < 0 or coords.max() >= self.resolution:
            raise Unusable(
                f"its coords go from {coords.min()} to {coords.max()}, beyond data.resolution "
                f"({self.resolution})"
            )
        shape = Voxels(coords.astype(int), feats).in_order()
        if not np.diff(shape.coords, axis=0).any(axis=1).all():
            raise Unusable("it has a voxel twice")
        return Shape(shape, self.picture(shape, self.view_size), shape.coords)
