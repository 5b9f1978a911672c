"""Meshes in files, through trimesh."""

import dataclasses
import io
import os
import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import trimesh

from vdm.geometry import obj
from vdm.geometry.mesh import Mesh, Texture

_GLTF = (".glb", ".gltf")
_GREY = 0.7
_Z_TO_Y = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])


class MeshFile(NamedTuple):
    mesh: Mesh
    has_colour: bool
    missing: list[str]  # files that it names, such as textures
    used: list[str]  # Those that were found, from the root.


class _Resolver(trimesh.resolvers.FilePathResolver):
    """Finds what a mesh names anywhere below `root`. trimesh passes over what is missing."""

    def __init__(self, path: Path, root: Path) -> None:
        super().__init__(str(path))
        self._root = root
        self.missing: list[str] = []
        self.used: list[str] = []

    def get(self, name: str) -> bytes:
        # glTF quotes its names, and an MTL's may follow options or be a path of its author's.
        plain = urllib.parse.unquote(name).replace("\\", "/").strip()
        for spelling in (name, plain, plain.rpartition(" ")[2], plain.rpartition("/")[2]):
            file = Path(os.path.normpath(Path(self.parent, spelling)))
            if file.is_relative_to(self._root) and file.is_file():
                self.used.append(file.relative_to(self._root).as_posix())
                return file.read_bytes()
        self.missing.append(name)
        raise FileNotFoundError(f"there is no {name} in the data's folder")


def read(path: Path, up_axis: str, root: Path | None = None) -> MeshFile:
    """Returns all of a scene, centred and scaled.

    Raises all sorts for a broken file, as trimesh does.
    """
    resolver = _Resolver(path, Path(os.path.abspath(root or path.parent)))
    is_linear = path.suffix.lower() in _GLTF
    kind, data = path.suffix[1:].lower(), path.read_bytes()
    file = io.BytesIO(obj.normalised(data) if kind == "obj" else data)
    scene = trimesh.load_scene(file, kind, resolver, process=False)
    corners: list[np.ndarray] = []
    tints, textures, has_colour = [], [], False
    for transform, name in map(scene.graph.__getitem__, scene.graph.nodes_geometry):
        part = scene.geometry[name]
        if not isinstance(part, trimesh.Trimesh) or not len(part.faces):
            continue
        is_mirrored = np.linalg.det(transform[:3, :3]) < 0
        faces = part.faces[:, ::-1] if is_mirrored else part.faces
        tint, picture = _paint(part, faces)
        if picture is not None:
            uv = np.nan_to_num(cast(Any, part.visual).uv)[faces]
            textures.append(Texture(sum(map(len, corners)), uv, picture))
        corners.append(trimesh.transform_points(part.vertices, transform)[faces])
        has_colour |= tint is not None
        tint = np.array(_GREY) if tint is None else _to_srgb(tint) if is_linear else tint
        tints.append(np.broadcast_to(tint, (len(faces), 3, 3)))
    if not corners:
        raise ValueError("it has no faces")
    mesh = Mesh(_fitted(np.concatenate(corners), up_axis), np.concatenate(tints), tuple(textures))
    if not mesh.area_vectors().any():
        raise ValueError("its faces have no area, or are compressed with Draco")
    return MeshFile(mesh, has_colour, resolver.missing, resolver.used)


def as_saved(mesh: Mesh, up_axis: str) -> Mesh:
    """Undoes the turn that `read` gave it."""
    return dataclasses.replace(mesh, corners=mesh.corners @ _Z_TO_Y) if up_axis == "z" else mesh


def glb_bytes(mesh: Mesh) -> bytes:
    """Returns a GLB file with the tints as the colours of its vertices."""
    rows = np.concatenate([mesh.corners, np.rint(255 * _to_linear(mesh.tints))], axis=-1)
    vertices, faces = np.unique(rows.reshape(-1, 6), axis=0, return_inverse=True)
    colours = vertices[:, 3:].astype(np.uint8)
    whole = trimesh.Trimesh(
        vertices[:, :3], faces.reshape(-1, 3), vertex_colors=colours, process=False
    )

    def make_matte(tree: dict[str, Any]) -> None:
        """glTF's default material is a metal, which viewers show as nearly black."""
        tree["materials"] = [{"pbrMetallicRoughness": {"metallicFactor": 0}}]
        tree["meshes"][0]["primitives"][0]["material"] = 0

    return trimesh.exchange.gltf.export_glb(whole.scene(), tree_postprocessor=make_matte)


def _fitted(corners: np.ndarray, up_axis: str) -> np.ndarray:
    if not np.isfinite(corners).all():
        raise ValueError("a vertex isn't finite")
    corners = corners @ _Z_TO_Y.T if up_axis == "z" else corners
    low, high = corners.min(axis=(0, 1)), corners.max(axis=(0, 1))
    return (corners - (low + high) / 2) / ((high - low).max() or 1)


def _paint(part: Any, faces: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Returns the tint, which broadcasts to the corners, and the texture's picture."""
    visual = part.visual
    if visual.kind == "vertex":
        return visual.vertex_colors[faces, :3] / 255, None
    if visual.kind == "face":
        return visual.face_colors[:, None, :3] / 255, None
    if visual.kind != "texture":
        return None, None
    material = visual.material
    if isinstance(material, trimesh.visual.material.PBRMaterial):
        factor, image = material.baseColorFactor, material.baseColorTexture
        tint = np.ones(3) if factor is None else factor[:3] / 255
    elif material.image is None:
        tint, image = material.diffuse[:3] / 255, None
    elif material.image.format:
        tint, image = np.ones(3), material.image
    else:  # This is trimesh's stand-in for a missing texture.
        tint = image = None
    own = {**part.vertex_attributes, **visual.vertex_attributes}.get("color")
    if own is not None and len(own) == len(part.vertices):
        own = own[faces, :3] / (np.iinfo(own.dtype).max if own.dtype.kind == "u" else 1)
        tint = own if tint is None else tint * own
    return tint, None if image is None or visual.uv is None else np.asarray(image.convert("RGB"))


def _to_srgb(linear: np.ndarray) -> np.ndarray:
    return np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def _to_linear(srgb: np.ndarray) -> np.ndarray:
    return np.where(srgb < 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
