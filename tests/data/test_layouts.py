"""The layouts of WebDataset and Hugging Face. The slow tier reads them with those libraries too."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import vdm
from tests.support.data import Loaded, numbers_of, tile, write_folder, write_parquet_of, write_tar

CAPTIONS = {i: f"tile {i}" for i in range(12)}


def loaded(path, **keys):
    return Loaded(path, image_size=4, **keys)


def examples(found, field="captions", *splits):
    numbers = numbers_of(found.field("images", *splits))
    return sorted(zip(numbers, found.field(field, *splits).tolist(), strict=True))


def write_shards(folder):
    for shard in range(4):
        members = {}
        for i in range(4 * shard, 4 * shard + 4):
            members |= {f"v1.0/k{i}.photo.png": tile(i), f"v1.0/k{i}.depth.png": tile(100 + i)}
            members |= {f"v1.0/k{i}.words.txt": f"tile {i}", f"v1.0/k{i}.cls": str(i % 3)}
        write_tar(folder / f"{shard:05}.tar", members)
    return f"{folder}/{{00000..00002}}.tar"


def test_a_range_names_shards_and_a_key_ends_at_the_first_dot(tmp_path):
    pattern = write_shards(tmp_path)
    with pytest.raises(vdm.UserError, match=r"one example to WebDataset.*data\.image_column"):
        loaded(pattern)
    found = loaded(pattern, image_column="photo.png")
    assert examples(found) == [*CAPTIONS.items()]
    assert examples(found, "labels") == [(i, i % 3) for i in range(12)]
    assert len(found.facts["ignored"]) == 12
    with pytest.raises(vdm.UserError, match=r"there is no .*00004\.tar"):
        loaded(pattern.replace("00002}", "00004}"), image_column="photo.png")


def test_failed_downloads_in_parquet_are_no_damage(tmp_path):
    cells = [tile(i) for i in range(12)] + [None] * 30
    write_parquet_of(
        tmp_path / "00000.parquet", jpg=cells, caption=[*CAPTIONS.values()] + [""] * 30
    )
    found = loaded(tmp_path)
    assert examples(found) == [*CAPTIONS.items()]
    assert [*found.skipped.values()] == ["its row has no image"] * 30


def write_image_folder(folder, kind, column):
    for split, rows in {"train": range(9), "evaluation": range(9, 12)}.items():
        write_folder(folder / split, {f"{i}.png": tile(i) for i in rows})
        table = {column: [f"{i}.png" for i in rows], "text": [CAPTIONS[i] for i in rows]}
        if kind == "parquet":
            write_parquet_of(folder / split / "metadata.parquet", **table)
        else:
            lines = map(json.dumps, pa.table(table).to_pylist())
            write_folder(folder / split, {"metadata.jsonl": "\n".join(lines)})
    return folder


IMAGE_FOLDERS = [("parquet", "file_name"), ("jsonl", "photo_file_name")]


@pytest.mark.parametrize(("kind", "column"), IMAGE_FOLDERS)
def test_an_image_folder_has_its_captions_and_its_splits(kind, column, tmp_path):
    found = loaded(write_image_folder(tmp_path, kind, column))
    assert examples(found) == [*CAPTIONS.items()] and not found.facts["ignored"]
    assert [i for i, _ in examples(found, "captions", "test")] == [9, 10, 11]


@pytest.mark.parametrize("cache_gb", [1, 1e-9])
@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_files_are_read_or_streamed(writer, cache_gb, tmp_path):
    cells = [{"bytes": tile(i), "path": None} for i in CAPTIONS]
    table = pa.table({"image": cells, "text": [*CAPTIONS.values()]})
    with writer(tmp_path / "data-00000-of-00001.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=5)
    assert examples(loaded(tmp_path, cache_gb=cache_gb)) == [*CAPTIONS.items()]


def test_two_configs_are_pooled_only_on_request(tmp_path):
    for i, config in enumerate(("cropped", "full")):
        cells = [tile(12 * i + j) for j in range(12)]
        write_parquet_of(tmp_path / config / "train-00000-of-00001.parquet", image=cells)
    with pytest.raises(vdm.UserError, match="configs: cropped, full"):
        loaded(tmp_path)
    assert sorted(numbers_of(loaded(tmp_path / "full").field("images"))) == list(range(12, 24))
    assert len(loaded(f"{tmp_path}/**").field("images")) == 24


@pytest.mark.slow
def test_shards_are_as_webdataset_reads_them(tmp_path):
    import webdataset

    pattern = write_shards(tmp_path)
    theirs = [*webdataset.WebDataset(pattern, shardshuffle=False)]
    numbers = numbers_of(np.stack([Image.open(io.BytesIO(x["depth.png"])) for x in theirs]))
    ours = loaded(pattern, image_column="depth.png")
    for field, key, kind in (("captions", "words.txt", bytes.decode), ("labels", "cls", int)):
        assert examples(ours, field) == [*zip(numbers, [kind(x[key]) for x in theirs], strict=True)]


def assert_as_in_datasets(ours, theirs, image, field, column):
    assert ours.splits.keys() == theirs.keys()
    for name, split in theirs.items():
        numbers = numbers_of(np.stack([*split[image]]))
        assert examples(ours, field, name) == sorted(zip(numbers, split[column], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "column"), IMAGE_FOLDERS)
def test_an_image_folder_is_as_datasets_reads_it(kind, column, tmp_path):
    import datasets

    folder = write_image_folder(tmp_path / "data", kind, column)
    theirs = datasets.load_dataset("imagefolder", data_dir=folder, cache_dir=tmp_path / "cache")
    image = "image" if column == "file_name" else "photo"
    assert_as_in_datasets(loaded(folder), theirs, image, "captions", "text")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrow", "parquet"])
def test_what_datasets_saves_is_as_it_reads_it(kind, tmp_path):
    import datasets

    names = ["train/dog", "train/ant", "train/cat", "test/cat"] * 4
    write_folder(tmp_path / "data", {f"{name}/{i}.png": tile(i) for i, name in enumerate(names)})
    theirs = datasets.load_dataset(
        "imagefolder", data_dir=tmp_path / "data", cache_dir=tmp_path / "cache", drop_labels=False
    )
    theirs.save_to_disk(tmp_path / "arrow", num_shards={"train": 2, "test": 1})
    for name, split in datasets.load_from_disk(tmp_path / "arrow").items():
        split.to_parquet(tmp_path / "parquet" / "data" / f"{name}-00000-of-00001.parquet")
    for ours in (loaded(tmp_path / kind), loaded(tmp_path / "data")):
        assert_as_in_datasets(ours, theirs, "image", "labels", "label")
        assert ours.facts["classes"] == theirs["train"].features["label"].names
