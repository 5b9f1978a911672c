"""Rewrites a Wavefront OBJ file in the plain form that trimesh reads rightly.

The format allows indices that count back from the current line, any white space, comments after a
statement, faces of several forms in one file, and concave polygons. trimesh misreads each of those
without an error.
"""

import collections
import re

import mapbox_earcut
import numpy as np

_LISTS = (b"v", b"vt", b"vn")
_NAMING = (b"mtllib", b"usemtl", b"o", b"g")  # A # or a space may be part of their names.


def normalised(data: bytes) -> bytes:
    statements: list[list] = []
    counts = collections.Counter[bytes]()
    text = re.sub(rb"\\\r?\n", b" ", data.removeprefix(b"\xef\xbb\xbf"))
    forms, points = set(), list[list[bytes]]()
    for line in text.splitlines():
        words = line.partition(b"#")[0].split()
        if not words:
            continue
        counts[words[0]] += 1
        if words[0] == b"f":
            corners = [_absolute(corner, counts) for corner in words[1:]]
            forms |= {tuple(map(bool, corner)) for corner in corners}
            statements.append(corners)
        else:
            points += [words[1:4]] * (words[0] == b"v")
            statements.append(line.split(None, 1) if words[0] in _NAMING else words)
    # Where faces differ in form, one that lacks a texture's coordinate or a normal gets the first.
    wanted = [any(column) for column in zip(*forms, strict=True)]

    def written(words: list) -> bytes:
        if not _is_face(words):
            return b" ".join(words).strip()
        filled = (zip(corner, wanted, strict=True) for corner in words)
        corners = (b"/".join(x or b"1" * is_wanted for x, is_wanted in pairs) for pairs in filled)
        return b"f " + b" ".join(corner.rstrip(b"/") for corner in corners)

    triangles = _of_concave_faces(statements, np.array(points, float))
    lines = (written(x) for i, words in enumerate(statements) for x in triangles.get(i, [words]))
    return b"\n".join(lines) + b"\n"


def _is_face(words: list) -> bool:
    return bool(words) and not isinstance(words[0], bytes)


def _of_concave_faces(statements: list[list], points: np.ndarray) -> dict[int, list[list]]:
    """Returns triangles for each face that trimesh's fan from the first corner would overshoot."""
    by_size, triangles = collections.defaultdict[int, list[int]](list), {}
    for i, words in enumerate(statements):
        if _is_face(words) and len(words) > 3:
            by_size[len(words)].append(i)
    for size, faces in by_size.items():
        corners = points[[[int(corner[0]) - 1 for corner in statements[i]] for i in faces]]
        spokes = corners[:, 1:] - corners[:, :1]
        fan = np.cross(spokes[:, :-1], spokes[:, 1:])
        normals = fan.sum(axis=1)
        shares = np.einsum("fti,fi->ft", fan, normals)
        for k in np.flatnonzero(shares.min(axis=1) < -1e-6 * shares.sum(axis=1)):
            flat = np.delete(corners[k], np.abs(normals[k]).argmax(), axis=1)
            ears = mapbox_earcut.triangulate_float64(flat, np.array([size], np.uint32))
            # In the polygon's own order, each faces the way that it does.
            ordered = np.sort(ears.reshape(-1, 3))
            triangles[faces[k]] = [[statements[faces[k]][j] for j in ear] for ear in ordered]
    return triangles


def _absolute(corner: bytes, counts: collections.Counter[bytes]) -> tuple[bytes, ...]:
    indices = [*corner.split(b"/"), b"", b""]
    return tuple(
        b"%d" % (counts[kind] + 1 + int(index)) if index.startswith(b"-") else index
        for kind, index in zip(_LISTS, indices, strict=False)
    )
