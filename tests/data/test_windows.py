"""Pictures of any size, cut into windows."""

import numpy as np
import pytest
from PIL import Image

import vdm
from tests.support import toy, train
from tests.support.data import encoded, photo, write_folder
from vdm.data import windows
from vdm.data.batching import training_batches


@pytest.mark.parametrize("seed", range(40))
def test_each_pixel_belongs_to_one_window_and_lies_deep_in_it(seed):
    random = np.random.default_rng(seed)
    window, size = random.choice([1, 3, 8, 13, 32, 50], 2), random.integers(1, 140, 2)
    count = windows.counts(size, window).prod()
    start, first, stop = windows.located(np.arange(count), size, window)
    owners = np.zeros(size, int)
    for (top, left), (bottom, right) in zip(first, stop, strict=True):
        owners[top:bottom, left:right] += 1
    assert (owners == 1).all() and (stop > first).all()
    margin = np.minimum(window // 8, 4)
    assert ((first - start >= margin) | (first == 0)).all()
    assert ((start + window - stop >= margin) | (stop == size)).all()
    assert not (start[:, window >= 32] % 8).any()


@pytest.fixture(params=[0, 1e-9], ids=["cached", "streamed"])
def loaded(request, tmp_path):
    """The pictures as Pillow reads them, by name, and the training split."""
    sizes = [(70, 45), (33, 100), (9, 20), (32, 32)]
    pictures = {
        f"{i}.png": np.array(Image.fromarray(photo(i)).resize(size)) for i, size in enumerate(sizes)
    }
    files = {f"train/{name}": encoded(x) for name, x in pictures.items()}
    write_folder(tmp_path / "data", files | {"test/other.png": encoded(photo(9))})
    keys = {"data.dataset": "files", "data.path": str(tmp_path / "data"), "data.channels": 3}
    keys |= {"model.vocab_size": 256} | ({"data.cache_gb": request.param} if request.param else {})
    split = vdm.Experiment(toy(keys)).dataset.splits["train"]
    return [pictures[name.split("/")[-1]] for name in split.column("names")[:]], split


def test_the_windows_that_cover_a_folder_hold_each_of_its_pixels_once(loaded):
    pictures, split = loaded
    cover = windows.Cover(split)
    rows = cover.split.rows
    batch, found = cover.split[rows], [np.zeros(x.shape, int) for x in pictures]
    for owner, (top, left), image, scored in zip(
        cover.owners(rows), cover.located(rows)[0], batch["images"], batch["scored"], strict=True
    ):
        y, x = np.nonzero(scored[..., 0])
        found[owner][top + y, left + x] += image[y, x]
    assert all(map(np.array_equal, found, pictures))
    assert batch["scored"].sum() == windows.pixels_in(split.columns["images"]) == 7654


def test_training_draws_every_place_and_scores_only_the_pictures_own_pixels(loaded):
    pictures, split = loaded
    row = [x.shape[:2] for x in pictures].index((45, 70))
    batch = split.all_fields(np.full(300, row), np.random.default_rng(0).random(300))
    filled = np.pad(pictures[row], ((0, 32), (0, 32), (0, 0)), constant_values=128)
    places = {
        filled[top : top + 32, left : left + 32].tobytes(): (top, left)
        for top in range(45)
        for left in range(70)
    }
    drawn = [places[image.tobytes()] for image in batch["images"]]
    assert set(drawn) == {(top, left) for top in (0, 8, 16) for left in range(0, 48, 8)}
    areas = [min(45 - top, 32) * min(70 - left, 32) for top, left in drawn]
    assert batch["scored"].sum(axis=(1, 2, 3)).tolist() == areas


def test_the_usual_window_shrinks_to_pictures_that_do_not_fill_it(tmp_path, caplog):
    write_folder(tmp_path, {f"data/{i}.png": encoded(photo(i)[:12, :14]) for i in range(12)})
    keys = {"data.dataset": "files", "data.path": str(tmp_path / "data"), "data.channels": 3}
    keys |= {"model.vocab_size": 256}
    train(toy(keys), tmp_path / "run")
    assert vdm.load(tmp_path / "run", trust_code=True).sample(1, steps=2).shape == (1, 12, 14, 3)
    assert train(toy(keys), tmp_path / "run")["start_step"] == 4
    assert "fills a window" not in caplog.text
    assert vdm.Experiment(toy(keys | {"data.crop": 13})).dataset
    assert "--config.data.crop=12,13" in caplog.text


def test_the_scored_pixels_of_a_batch_flip_and_turn_with_their_picture(tmp_path):
    dark = {f"{i}.png": encoded(photo(i)[:11, :13] // 4) for i in range(12)}
    keys = {"data.dataset": "files", "data.path": str(write_folder(tmp_path, dark)), "data.crop": 8}
    keys |= {"data.channels": 3, "data.flip": True, "data.turn": True, "model.vocab_size": 256}
    experiment = vdm.Experiment(toy(keys))
    source, split = experiment.task.source, experiment.dataset.splits["train"]
    with training_batches(source, split, 200, 0, range(1), prefetch=1) as batches:
        (batch,) = batches
    assert np.array_equal(batch["scored"], batch["images"][..., :1] < 64)
    assert not batch["scored"][:, 0].all() and not batch["scored"][:, :, 0].all()
