import json
import shutil

import numpy as np
import pytest
from PIL import Image

import vdm
from tests.support import as_flags, shapes, shared


@pytest.fixture
def look(main, tmp_path):
    def run(data, changes=None):
        flags = as_flags(shapes.config("sparse_flow", data, changes))
        return main(*flags, "--mode=data", f"--output={tmp_path}/look")

    return run


def splits_of(data, changes=None):
    return vdm.Experiment(shapes.config("sparse_flow", data, changes)).dataset.splits


def test_broken_and_overfull_meshes_are_reported_and_the_rest_previewed(look, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    for i in range(6):
        shapes.box((1, 0.2, 0.1 + i / 8)).export(data / f"{i}.glb")
    (data / "0.txt").write_text("a <plank>")
    shapes.box().export(data / "cube.stl")
    (data / "cut.glb").write_bytes((data / "0.glb").read_bytes()[:300])
    (data / "points.obj").write_text("v 0 0 0\nv 1 1 1\n")
    (data / "line.obj").write_text("v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n")
    assert "4 of 10 shapes can't be used" in look(data, {"data.max_voxels": 288}).stderr

    keys = {"data.max_voxels": 288, "data.max_damaged": 0.5, "data.test_share": 0}
    result = look(data, keys).result
    reasons = {item["file"]: item["reason"] for item in result["skipped"]}
    assert "296 voxels" in reasons.pop("cube.stl") and "no faces" in reasons.pop("points.obj")
    assert "no area" in reasons.pop("line.obj") and list(reasons) == ["cut.glb"]
    examples = np.load(tmp_path / "look/examples.npz")
    assert examples["captions"][0] == "a <plank>" and examples["images"].shape == (6, 8, 8, 3)
    red, green, _ = np.asarray(Image.open(tmp_path / "look/preview-voxels.png")).T.astype(int)
    assert np.mean(red > green + 100) > 0.05 and (tmp_path / "look/preview-sizes.png").exists()


def test_a_table_gives_captions_and_pictures_from_inside_the_folder(look, tmp_path):
    data = shapes.boxes(tmp_path / "data", 4)
    (data / "metadata.jsonl").unlink()
    for file in (data / "own.png", tmp_path / "outside.png"):
        Image.new("RGB", (20, 20), (1, 2, 3)).save(file)
    rows = ["mesh,image,caption", "0.ply,own.png,first", "1.ply,,second", "2,,third"]
    (data / "metadata.csv").write_text("\n".join([*rows, "3.ply,../outside.png,fourth"]))
    (warning,) = look(data).result["warnings"]
    assert "../outside.png (there is no such file" in warning
    examples = np.load(tmp_path / "look/examples.npz")
    assert list(examples["captions"]) == ["first", "second", "third", "fourth"]
    assert (examples["images"][0] == (1, 2, 3)).all() and examples["images"][1, 0, 0, 0] == 255


def test_trellis_files_are_read_and_wrong_ones_named(look, tmp_path):
    data, random = tmp_path / "data", np.random.default_rng(0)
    data.mkdir()
    coords = np.array([[7, 0, 1], [0, 3, 2], [0, 3, 1]], np.uint8)
    feats = random.normal(size=(3, 5)).astype(np.float16)
    np.savez_compressed(data / "abc.npz", coords=coords, feats=feats)
    np.savez(data / "far.npz", coords=coords + 1, feats=feats)
    np.savez(data / "twice.npz", coords=coords[[0, 1, 0]], feats=feats)
    np.savez(data / "narrow.npz", coords=coords, feats=feats[:, :2])
    np.savez(data / "pickled.npz", coords=coords, feats=feats.astype(object))
    assert "Set data.features" in look(data).stderr

    keys = {"data.features": 5, "data.max_damaged": 1}
    reasons = [item["reason"] for item in look(data, keys).result["skipped"]]
    for reason, words in zip(reasons, ("resolution", "(n, 5)", "read", "twice"), strict=True):
        assert words in reason
    batch = splits_of(data, keys)["train"][:]
    assert batch["sizes"] == [3] and not batch["feats"][0, 3:].any()
    np.testing.assert_array_equal(batch["coords"][0, :3], coords[::-1])
    np.testing.assert_array_equal(batch["feats"][0, :3], feats[::-1])

    (data / "latents").mkdir()
    (data / "abc.npz").rename(data / "latents/abc.npz")
    (data / "metadata.csv").write_text('sha256,captions\nabc,"[""a chair"", ""a seat""]"')
    assert list(splits_of(data, keys)["train"].column("captions")[:]) == ["a chair"]


def test_a_repainted_copy_stays_with_its_original_but_changes_the_fingerprint(tmp_path):
    random, data = np.random.default_rng(0), tmp_path / "data"
    data.mkdir()
    for i in range(20):
        extents = random.uniform(0.1, 1, 3)
        shapes.box(extents).export(data / f"{i}-a.ply")
        shapes.box(7 * extents, (0, 9, 9)).apply_translation((5, 1, 2)).export(data / f"{i}-b.glb")
    splits = splits_of(data, {"data.test_share": 0.4, "data.validation_size": 6})
    groups = [{name.split("-")[0] for name in s.column("names")[:]} for s in splits.values()]
    assert len(groups) == 3 and sum(map(len, groups)) == 20

    before = splits_of(data)["train"].fingerprint
    shapes.box(extents, (0, 255, 0)).export(data / "19-a.ply")
    assert splits_of(data)["train"].fingerprint != before


@pytest.mark.slow
def test_kenneys_equal_geometries_never_straddle_the_split(tmp_path):
    data = shutil.copytree(shared("data/kenney-shapes"), tmp_path / "data")
    rows = map(json.loads, (data / "metadata.jsonl").read_text().splitlines())
    geometry = {row["file_name"]: row["geometry_id"] for row in rows}
    splits = splits_of(data, {"data.resolution": 16, "data.max_voxels": 4096})
    train, test = ({geometry[name] for name in s.column("names")[:]} for s in splits.values())
    assert len(train | test) == 852 and not train & test
