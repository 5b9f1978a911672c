import io

import numpy as np
import pytest
import trimesh
from PIL import Image
from trimesh.transformations import rotation_matrix, scale_and_translate

from tests.support.shapes import box
from vdm.geometry import mesh_files, voxels
from vdm.geometry.mesh import Mesh, Points
from vdm.geometry.rendering import render


def voxelised(mesh, path, resolution=8, up_axis="y"):
    mesh.export(path)
    return voxels.voxelised(mesh_files.read(path, up_axis).mesh, resolution)


def at(shape, *place):
    (feats,) = shape.feats[(shape.coords == place).all(axis=1)]
    return feats


@pytest.mark.parametrize("ending", ["glb", "gltf", "obj", "ply", "stl"])
def test_a_box_anywhere_becomes_its_shell(ending, tmp_path):
    mesh = box((80, 35, 55)).apply_translation((300, -7, 2))
    shape, shell = voxelised(mesh, tmp_path / f"box.{ending}"), np.zeros((8, 8, 8))
    shell[:, 2:6, 1:7], shell[1:7, 3:5, 2:6] = 1, 0
    np.testing.assert_array_equal(voxels.occupancy(shape.coords, 8), shell)
    colour = (0.7, 0.7, 0.7) if ending == "stl" else (1, 0, 0)
    np.testing.assert_allclose(at(shape, 3, 5, 3), (*colour, 0, 1, 0), atol=1e-6)
    np.testing.assert_allclose(at(shape, 0, 3, 3), (*colour, -1, 0, 0), atol=1e-6)


def test_a_sphere_fills_the_cells_that_it_crosses(tmp_path):
    shape = voxelised(trimesh.creation.icosphere(4), tmp_path / "ball.ply", 16)
    centres = np.abs(np.indices((16,) * 3) - 7.5)
    near, far = (np.linalg.norm(centres + half, axis=0) for half in (-0.5, 0.5))
    found = voxels.occupancy(shape.coords, 16) > 0
    assert found[(near < 7.8) & (far > 8.2)].all() and not found[(near > 8) | (far < 7.95)].any()
    outward = (shape.coords - 7.5) / np.linalg.norm(shape.coords - 7.5, axis=1, keepdims=True)
    assert np.sum(outward * shape.feats[:, 3:], axis=1).min() > 0.98


def test_points_have_the_area_and_the_centre_of_any_triangle():
    corners = np.random.default_rng(0).normal(size=(20, 3, 3)) * [1, 0.1, 0.001]
    mesh = Mesh(corners, corners)
    points = Points(*map(np.concatenate, zip(*mesh.points(0.002), strict=True)))
    areas = np.bincount(points.faces, points.areas)
    np.testing.assert_allclose(areas, trimesh.triangles.area(corners))
    mean = points.areas @ points.at(corners) / areas.sum()
    np.testing.assert_allclose(mean, areas @ corners.mean(axis=1) / areas.sum(), atol=0.02)


def test_a_scenes_transforms_count_and_a_mirror_keeps_normals_outward(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(box(), transform=scale_and_translate(1, (-1.6, 0, 0)))
    scene.add_geometry(
        box(colour=(0, 0, 128)), transform=scale_and_translate((-1, 1, 1), (1.6, 0, 0))
    )
    shape = voxelised(scene, tmp_path / "two.glb", 16)
    assert set(shape.coords[:, 0]) == {0, 1, 2, 3, 12, 13, 14, 15}
    np.testing.assert_allclose(at(shape, 0, 7, 7), (1, 0, 0, -1, 0, 0), atol=1e-6)
    # glTF's linear 128 is sRGB's 188.
    np.testing.assert_allclose(at(shape, 15, 7, 7), (0, 0, 188 / 255, 1, 0, 0), atol=0.002)


@pytest.mark.parametrize("ending", ["glb", "obj"])
def test_a_flat_open_mesh_takes_its_textures_colours(ending, tmp_path):
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    picture = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (90, 90, 90)]], np.uint8)
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=Image.fromarray(picture))
    visual = trimesh.visual.TextureVisuals(square, material)
    mesh = trimesh.Trimesh(np.pad(square, ((0, 0), (0, 1))), [[0, 1, 2], [0, 2, 3]], visual=visual)
    shape = voxelised(mesh, tmp_path / f"flat.{ending}")
    assert len(shape.coords) == 64
    found = [[at(shape, x, y, 4)[:3] for x in (1, 6)] for y in (6, 1)]
    np.testing.assert_allclose(found, picture / 255, atol=1e-6)
    if ending == "obj":
        (texture,) = tmp_path.glob("*.png")
        (tmp_path / "deeper").mkdir()
        moved, material = (
            file.rename(tmp_path / "deeper" / file.name)
            for file in (tmp_path / "flat.obj", *tmp_path.glob("*.mtl"))
        )
        material.write_text(f"newmtl material_0\nmap_Kd -s 1 1 1 ..\\{texture.name}\n")
        assert mesh_files.read(moved, "y", root=tmp_path).mesh.textures
        assert texture.name in mesh_files.read(moved, "y").missing[0]  # which is outside


@pytest.mark.parametrize("colour", ["", " 0 1 0"])
def test_texture_coordinates_without_a_texture_hide_no_colour(colour, tmp_path):
    vertices = "".join(f"v {x} {y} 0{colour}\nvt {x} {y}\n" for x, y in ((0, 0), (1, 0), (0, 1)))
    (tmp_path / "a.obj").write_text(vertices + "f 1/1 2/2 3/3\n")
    mesh, has_colour, *_ = mesh_files.read(tmp_path / "a.obj", "y")
    assert has_colour == bool(colour)
    np.testing.assert_allclose(mesh.tints[0, 0], (0, 1, 0) if colour else 0.7)


def test_either_up_axis_gives_the_same_voxels(tmp_path):
    cone = trimesh.creation.cone(0.3, 1)  # along z
    lying = voxelised(cone, tmp_path / "z.ply", up_axis="z")
    standing = cone.apply_transform(rotation_matrix(-np.pi / 2, (1, 0, 0)))
    np.testing.assert_array_equal(lying.coords, voxelised(standing, tmp_path / "y.ply").coords)
    assert np.sum(lying.coords[:, 1] == 0) > np.sum(lying.coords[:, 1] == 7)


def test_a_glb_of_voxels_has_their_volume_and_their_colour():
    coords = np.argwhere(np.random.default_rng(0).random((6, 6, 6)) < 0.4)
    cubes = voxels.cubes(coords, np.tile([1, 188 / 255, 0], (len(coords), 1)), 6)
    mesh = trimesh.load_mesh(io.BytesIO(mesh_files.glb_bytes(cubes)), "glb")
    assert mesh.volume == pytest.approx(len(coords) / 6**3, rel=1e-5)
    scene = trimesh.load_scene(io.BytesIO(mesh_files.glb_bytes(cubes)), "glb")
    (part,) = scene.geometry.values()
    assert (part.visual.vertex_attributes["color"][:, :3] == (255, 128, 0)).all()


def test_a_picture_has_no_holes_and_shows_what_is_nearest():
    coords = np.argwhere(np.ones((4, 4, 4)))
    is_seen = (coords == 3).any(axis=1)  # the top, the right and the front
    picture = render(voxels.cubes(coords, np.eye(3)[np.where(is_seen, 0, 2)], 4), 32).astype(int)
    assert (picture[8:24, 8:24, 1:] == 0).all() and (picture[8:24, 8:24, 0] > 120).all()
    assert (picture[0, 0] == 255).all() and picture[6, 16, 0] > picture[22, 22, 0]
