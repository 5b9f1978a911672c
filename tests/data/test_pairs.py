"""Pairs: how an input finds its target, or is made of it, and stays with it."""

import numpy as np
import pytest
from scipy import ndimage

import vdm
from tests.support import data
from tests.support.arrays import HERE, Loaded, measured, saved
from tests.support.data import encoded, photo, write_folder

FIELDS = measured(40, (8, 12)).astype(float)


def halved(x):
    return (x[:, ::2, ::2] + x[:, 1::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, 1::2]) / 4


def folders(path, count=40):
    files = {f"target/{i}.png": encoded(photo(i)) for i in range(count)}
    files |= {f"input/{i}.bmp": encoded(255 - photo(i)[..., 0], "BMP") for i in range(count)}
    return write_folder(path, files)


def test_rows_stay_paired_through_splits_windows_and_flips(tmp_path):
    inputs = saved(tmp_path / "inputs.npy", halved(FIELDS)[..., 1])
    keys = {"input_path": inputs, "crop": (4,), "validation_size": 8, "flip": True}
    loaded = Loaded(saved(tmp_path / "targets.npy", FIELDS), **keys)
    drawn = loaded.batches(20)
    held = [{n: loaded.field(n, split) for n in drawn} for split in ("validation", "test")]
    for pairs in (drawn, *held):
        np.testing.assert_allclose(pairs["inputs"], halved(pairs["images"])[..., 1:])
    columns = {x: column for (_, _, column), x in np.ndenumerate(FIELDS[..., 1])}
    assert {columns[x[0, 1, 1]] - columns[x[0, 0, 1]] for x in drawn["images"]} == {1, -1}


def test_files_are_paired_by_name(tmp_path):
    loaded = Loaded(folders(tmp_path) / "target", input_path=tmp_path / "input")
    assert loaded.source.input_layout.shape == (32, 32, 1) and len(loaded.splits["test"])
    for split in loaded.splits:
        targets = loaded.field("images", split)
        np.testing.assert_array_equal(loaded.field("inputs", split), 255 - targets[..., :1])


def test_one_file_may_hold_both_sides(tmp_path, caplog):
    np.savez(path := tmp_path / "both.npz", fine=FIELDS, coarse=halved(FIELDS))
    loaded = Loaded(path, input_path=path, image_column="fine", input_column="coarse")
    np.testing.assert_array_equal(loaded.field("inputs"), halved(loaded.field()))
    assert "Not used" not in caplog.text


@pytest.mark.parametrize(
    ("gone", "words"),
    [("input/7.bmp", r"7\.png has no input"), ("target/7.png", r"7\.bmp has no target")],
)
def test_a_missing_partner_is_named(gone, words, tmp_path):
    (folders(tmp_path) / gone).unlink()
    with pytest.raises(vdm.UserError, match=words):
        Loaded(tmp_path / "target", input_path=tmp_path / "input")


def test_rows_must_be_as_many(tmp_path):
    with pytest.raises(vdm.UserError, match="40 targets, but its inputs are 39"):
        Loaded(saved(tmp_path / "x.npy", FIELDS), input_path=saved(tmp_path / "y.npy", FIELDS[1:]))


@pytest.mark.parametrize("load", [Loaded, data.Loaded])
def test_folders_of_inputs_and_targets_are_never_mixed(load, tmp_path):
    with pytest.raises(vdm.UserError, match=r"look like pairs\. Use --config=pairs"):
        load(folders(tmp_path, 4))


def degraded(tmp_path, name, **args):
    loaded = Loaded(saved(tmp_path / "x.npy", FIELDS), degrade=name, degrade_args=args, crop=(8,))
    pairs = loaded.batches(20)
    return pairs["images"], pairs["inputs"]


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("downsample", {"factor": 2}, halved),
        ("blur", {"deviation": 1.5}, lambda x: ndimage.gaussian_filter(x, (0, 1.5, 1.5, 0))),
        (
            "mask",
            {"share": 0.25, "at_end": True},
            lambda x: x * np.r_[[1] * 6, [np.nan] * 2][:, None, None],
        ),
        (f"{HERE}:reversed_in_time", {"gain": 2.0}, lambda x: 2 * x[:, ::-1]),
    ],
)
def test_an_input_is_made_of_the_window_that_is_drawn(name, args, expected, tmp_path):
    targets, inputs = degraded(tmp_path, name, **args)
    np.testing.assert_allclose(inputs, expected(targets))


def test_noise_and_masks_are_new_at_each_visit_and_the_same_in_each_run(tmp_path):
    targets, inputs = degraded(tmp_path, "noise", deviation=3.0)
    added = (inputs - targets).reshape(len(targets), -1)
    assert added.std() == pytest.approx(3, rel=0.03) and len(set(added[:, 0].round(6))) == len(
        added
    )
    np.testing.assert_array_equal(degraded(tmp_path, "noise", deviation=3.0)[1], inputs)
    assert np.isnan(degraded(tmp_path, "mask", share=0.3)[1]).mean() == pytest.approx(0.3, abs=0.02)


def test_grey_is_pillows(tmp_path):
    from PIL import Image

    loaded = Loaded(folders(tmp_path) / "target", degrade="grey")
    theirs = [Image.fromarray(x).convert("L") for x in loaded.field()]
    np.testing.assert_allclose(loaded.field("inputs")[..., 0], np.array(theirs, float), atol=1)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"degrade": "downsample", "degrade_args": {"factor": 5}}, "doesn't divide"),
        ({"degrade": "noise"}, "data.degrade_args.deviation"),
        ({"degrade": "grey"}, "needs three channels"),
        ({"degrade": "blur", "degrade_args": {"sigma": 1.0}}, "sigma"),
        ({"degrade_args": {"factor": 2}}, "data.degrade"),
    ],
)
def test_a_degradation_that_cannot_be_is_named(keys, words, tmp_path):
    with pytest.raises(vdm.UserError, match=words):
        Loaded(saved(tmp_path / "x.npy", FIELDS), **keys)
