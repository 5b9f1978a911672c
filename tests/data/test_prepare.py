"""The entry of `prepare`: each source's keys, what it imports, and the listing of given files."""

import json
import subprocess
import sys

import numpy as np
import pytest

import vdm
from tests.support import ROOT, shared
from tests.support.arrays import measured, saved
from tests.support.data import data_config, tile, write_folder
from vdm import prepare
from vdm.config.keys import OWN
from vdm.config.sources import DATA_KEYS
from vdm.data.dataset import Field, fingerprint
from vdm.legacy.splits import sampled_fingerprint
from vdm.prepare import folders
from vdm.prepare.entries import Ignored

READ_CIFAR10 = """
import json, sys
from vdm import prepare
from vdm.config.keys import declared, frozen
from vdm.config.sources import DATA_KEYS

source = prepare.build_source(frozen(declared(DATA_KEYS), {"data.path": sys.argv[1]}).data)
prepare.load_dataset(source, {}, 0).splits["test"].column("signatures")[:8]
print(json.dumps(list(sys.modules)))
"""


def test_cifar10_imports_no_other_formats_reader():
    command = [sys.executable, "-c", READ_CIFAR10, shared("data/cifar10-mini")]
    modules = set(json.loads(subprocess.check_output(command, cwd=ROOT)))
    libraries = "imagecodecs pandas xarray pyarrow sklearn trimesh tensorflow_datasets bracex"
    readers = [f"vdm.prepare.{name}" for name in ("files", "arrays", "series", "given", "decoding")]
    assert "vdm.prepare.named" in modules
    assert not modules & {*libraries.split(), *readers}


def test_every_source_declares_its_keys():
    assert DATA_KEYS["data.dataset"].parts.keys() == {*prepare.SOURCES, OWN}


@pytest.mark.parametrize(
    ("dataset", "key", "value", "readers"),
    [
        ("digits", "split_by", "patient", "files, arrays, shapes, tfds:NAME"),
        ("digits", "crop", (8,), "files, arrays, tfds:NAME"),
        ("files", "url", "http://127.0.0.1/a", "cifar10, .*"),
        ("arrays", "caption", "a tile", "files, shapes, tfds:NAME"),
        ("tfds:mnist", "eval_path", "test", "files, arrays, shapes, text"),
        ("mine.py:Tiles", "test_share", 0.5, "files, arrays, series, shapes, text, tfds:NAME"),
    ],
)
def test_another_sources_key_is_refused(dataset, key, value, readers):
    with pytest.raises(
        vdm.UserError, match=rf"{key} is set, but has no meaning .* for {readers}\."
    ):
        vdm.Experiment({"data": {"dataset": dataset, key: value}})


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"value_range": (1, 0)}, "the lower first"),
        ({"value_range": (1,)}, "the lower first"),
        ({"levels": 1}, "at least 2"),
        ({"degrade_args": {"factor": 2}}, "data.degrade isn't"),
        ({"channel_axis": "none"}, "is for data.dataset=arrays"),
        ({"dataset": "digits", "path": "pictures"}, "reads no files"),
        ({"dataset": "cifar_10"}, "Did you mean cifar10"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(keys, words):
    with pytest.raises(vdm.UserError, match=words):
        prepare.build_source(data_config(**{"dataset": "files", "image_size": 4} | keys))


def test_what_reading_found_builds_the_source_without_its_files(tmp_path):
    path = saved(tmp_path / "x.npy", measured(30, (8, 6)))
    first = prepare.build_source(data_config(dataset="arrays", path=path, flip=True))
    path.unlink()
    layout = json.loads(json.dumps(first.found["data.layout"]))
    again = prepare.build_source(data_config(dataset="arrays", path=path, layout=layout))
    assert again.layout == first.layout and again.image_shape == (8, 6, 2)


def test_large_data_is_also_known_by_the_fingerprint_of_a_sample():
    class Large(vdm.Source):
        image_shape = (1, 1, 1)

        def load(self):
            return {"train": {"images": images}}

    images = np.zeros((100_001, 1, 1, 1), np.uint8)
    spec = {"images": Field((1, 1, 1), np.uint8)}
    before = prepare.load_dataset(Large(), spec, 0)
    images[1] = 1  # Every second row is sampled.
    after = prepare.load_dataset(Large(), spec, 0)
    assert after.is_named_by(before.sampled_fingerprint)
    assert not after.is_named_by(before.fingerprint)
    assert after.fingerprint == fingerprint([{"images": images}])
    assert sampled_fingerprint([{"images": images[:100_000]}]) is None


def test_given_images_are_in_the_order_of_their_paths_and_all_else_is_reported(tmp_path):
    names = ["a/b.png", "a.png", "out/preview.png"]
    others = {"out/preview.json": "{}", ".git/a.png": tile(7), "Thumbs.db": ""}
    write_folder(tmp_path, {name: tile(i) for i, name in enumerate(names)} | others)
    (tmp_path / "link").symlink_to("a")
    found = list(folders.images_in(tmp_path, "--input"))
    assert [x.name for x in found if not isinstance(x, Ignored)] == names
    left_out = [x.name for x in found if isinstance(x, Ignored)]
    assert left_out == [".git", "Thumbs.db", "link", "out/preview.json"]
