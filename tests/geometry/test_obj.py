"""What the OBJ format allows gives the same surface as a plain file does."""

import numpy as np
import pytest

from vdm.geometry import mesh_files

FIRST, SECOND = "v 0 0 0\nv 4 0 0\nv 0 2 0\n", "v 0 0 1\nv 0 3 1\nv 1 0 4\n"
PLAIN = FIRST + SECOND + "f 1 2 3\nf 4 5 6\n"
VARIANTS = {
    "relative indices": FIRST + "f -3 -2 -1\n" + SECOND + "f -3 -2 -1\n",
    "tabs": PLAIN.replace(" ", "\t"),
    "indented": PLAIN.replace("\nv", "\n  v").replace("\nf", "\n f"),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "two forms of face": FIRST + SECOND + "vn 0 0 1\nvt 0 0\nf 1//1 2//1 3//1\nf 4/1 5/1 6/1\n",
}
# tinyobjloader doesn't read these.
RARE_VARIANTS = {
    "comments": PLAIN.replace("\n", " # 7 8 9\n"),
    "a continued line": PLAIN.replace("f 4 5", "f 4 \\\n5"),
    "a BOM": "\ufeff" + PLAIN,
}
# A U of area 7, which no fan from one corner covers.
U = [(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)]
CONCAVE = "".join(f"v {x} {y} 0\n" for x, y in U) + "f 1 2 3 4 5 6 7 8\n"


def mesh_of(text, folder):
    (folder / "a.obj").write_bytes(text.encode())
    return mesh_files.read(folder / "a.obj", "y").mesh


@pytest.mark.parametrize("name", VARIANTS | RARE_VARIANTS)
def test_a_variant_gives_the_plain_files_faces(name, tmp_path):
    found = mesh_of((VARIANTS | RARE_VARIANTS)[name], tmp_path).corners
    np.testing.assert_array_equal(found, mesh_of(PLAIN, tmp_path).corners)


@pytest.mark.parametrize("side", [1, -1])
def test_a_concave_face_keeps_its_area_and_its_side(side, tmp_path):
    text = CONCAVE.replace("1 2 3 4 5 6 7 8", " ".join("12345678"[::side]))
    corners = 3 * mesh_of(text, tmp_path).corners
    areas = side * np.cross(*(corners[:, i] - corners[:, 0] for i in (1, 2)))[:, 2] / 2
    assert areas.min() >= 0 and areas.sum() == pytest.approx(7)


@pytest.mark.slow
@pytest.mark.parametrize("text", [*VARIANTS.values(), CONCAVE], ids=[*VARIANTS, "concave"])
def test_the_surface_is_as_tinyobjloader_reads_it(text, tmp_path):
    import tinyobjloader

    def area_and_centre(corners):
        corners = corners - corners.min((0, 1))
        corners = corners / corners.max()
        areas = np.linalg.norm(np.cross(*(corners[:, i] - corners[:, 0] for i in (1, 2))), axis=1)
        return [areas.sum(), *areas @ corners.mean(axis=1)]

    reader = tinyobjloader.ObjReader()
    assert reader.ParseFromString(text, "")
    indices = [x.vertex_index for shape in reader.GetShapes() for x in shape.mesh.indices]
    theirs = np.reshape(reader.GetAttrib().vertices, (-1, 3))[indices].reshape(-1, 3, 3)
    assert area_and_centre(mesh_of(text, tmp_path).corners) == pytest.approx(
        area_and_centre(theirs)
    )
