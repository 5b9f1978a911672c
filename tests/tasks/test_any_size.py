"""Training on windows, and scoring and compressing whole pictures."""

import csv

import numpy as np
import pytest
from scipy import stats

import vdm
from tests.support import PARTS, as_flags, long_command, parts, shared, toy, train
from tests.support.data import encoded, write_folder

SIZES = [(37, 50), (8, 8), (5, 70), (64, 21)]


def write_pictures(folder, draw, repeats=1):
    sizes = enumerate(SIZES * repeats)
    pictures = {f"{i}.png": draw((*size, 1)).astype(np.uint8) for i, size in sizes}
    write_folder(folder, {name: encoded(x[..., 0]) for name, x in pictures.items()})
    return pictures


def of_files(folder, changes):
    keys = {"data.dataset": "files", "data.path": str(folder), "data.channels": 1, "data.crop": 8}
    return toy(keys | changes)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """A run of the exact denoiser, its test pictures, and the true bits/dim of each."""
    folder, random = tmp_path_factory.mktemp("exact"), np.random.default_rng(0)

    def draw(shape):
        return 17 * random.choice(16, shape, p=parts.bumps(16))

    write_pictures(folder / "data/train", draw)
    pictures = {name: x // 17 for name, x in write_pictures(folder / "data/test", draw).items()}
    keys = {"data.levels": 16, "model.network": f"{PARTS}:Exact", "model.gamma_type": "fixed"}
    keys |= {"model.importance_sampling": "fixed", "model.importance_centre": -3.5}
    keys |= {"training.num_steps_eval": 0, "training.batch_size_eval": 256}
    train(of_files(folder / "data", keys), folder / "run")
    return folder, pictures, {n: -np.log2(parts.bumps(16))[x].mean() for n, x in pictures.items()}


def test_the_bound_of_a_split_is_that_of_its_own_pixels_each_counted_once(exact, main):
    folder, pictures, truths = exact
    flags = (f"--checkpoint={folder}/run", "--trust_code", "--config.training.eval_repeats=200")
    result = main("--mode=eval", *flags).result
    truth = np.average(list(truths.values()), weights=[x.size for x in pictures.values()])
    assert result["examples"] == 4 and result["eval_bpd_stderr"] < 0.02
    assert result["eval_bpd"] == pytest.approx(truth, abs=4 * result["eval_bpd_stderr"])


def test_each_picture_of_a_folder_or_of_a_list_has_its_own_bound_and_map(exact, main, tmp_path):
    folder, pictures, truths = exact
    flags = (f"--checkpoint={folder}/run", "--trust_code", f"--output={tmp_path}")
    assert main("--mode=eval", *flags, f"--input={folder}/data/test").code == 0
    with next(tmp_path.rglob("scores.csv")).open() as file:
        found = {row["name"]: float(row["bpd"]) for row in csv.DictReader(file)}
    assert found == pytest.approx(truths, abs=0.25)

    scores = vdm.load(folder / "run", trust_code=True).score(list(pictures.values()), draws=4096)
    assert (abs(scores[0] - list(truths.values())) < 4 * scores[1]).all() and scores[1].max() < 0.15
    for picture, bits, by_pixel in zip(pictures.values(), scores[0], scores[2], strict=True):
        own = by_pixel[: len(picture), : picture.shape[1]]
        assert own.mean() == pytest.approx(bits, rel=1e-4)
        assert np.isfinite(by_pixel).sum() == picture.size
        surprise = -np.log2(parts.bumps(16))[picture]
        assert np.corrcoef(own.ravel(), surprise.ravel())[0, 1] > 0.5


def test_a_task_of_one_size_says_which_key_gives_it(exact, main):
    flags = ("--config=pictures", f"--config.data.path={exact[0]}/data", "--dry_run")
    finished = main(*flags, "--config.data.image_size=0")
    assert finished.code == 2 and "data.image_size=32" in finished.stderr


def test_folder_sizes_itself_by_its_budget_and_keeps_what_is_given():
    def size(budget, **model):
        config = vdm.load_config("folder")
        config.training.budget, config.data.path = budget, "unread"
        config.model.update(model)
        return vdm.Experiment(config).dry_run()

    small, large = size("1e12"), size("1e15")
    assert 0.99e12 < small["train_flops"] <= 1e12 and large["parameters"] > 10 * small["parameters"]
    assert size("1e15", sm_n_embd=16)["parameters"] < large["parameters"] / 10


@pytest.mark.slow
@pytest.mark.parametrize(("levels", "slack"), [(16, 0.1), (256, 0.2)], ids=["bumps", "bytes"])
def test_a_network_trained_on_windows_never_scores_under_the_entropy(levels, slack, main, tmp_path):
    random, shares = np.random.default_rng(0), parts.bumps(16) if levels == 16 else np.ones(256)

    def draw(shape):
        return 255 // (levels - 1) * random.choice(levels, shape, p=shares / shares.sum())

    write_pictures(tmp_path / "data/train", draw, repeats=100)
    write_pictures(tmp_path / "data/test", draw, repeats=25)
    keys = {f"model.{name}": x for name, x in vdm.load_config("folder").model.to_dict().items()}
    keys |= {"model.vocab_size": levels, "data.levels": levels, "model.sm_n_embd": 16}
    keys |= {"model.sm_n_layer": 2, "model.sm_pdrop": 0, "training.num_steps_train": 2000}
    keys |= {"training.batch_size_eval": 500, "training.num_steps_eval": 0}
    keys |= {"training.eval_repeats": 2000, "optimizer.lr_schedule": "linear"}
    flags = as_flags(of_files(tmp_path / "data", keys))
    result, entropy = main(*flags, f"--workdir={tmp_path}").result, stats.entropy(shares, base=2)
    assert result["eval_bpd_stderr"] < 0.02 and result["skipped_steps"] == 0
    assert entropy - 3 * result["eval_bpd_stderr"] < result["eval_bpd"] < entropy + slack


@pytest.mark.slow
def test_folder_beats_jpeg_xl_on_whole_photographs(optimised, tmp_path):
    flags = (f"--config.data.path={shared('data/kodak')}", "--config.training.budget=4e12")
    trained = long_command("--config=folder", *flags, f"--workdir={tmp_path}").result
    result = long_command("--mode=eval", f"--checkpoint={trained['workdir']}").result
    assert result["examples"] == 6 and result["eval_bpd"] < 2.55  # JPEG XL has 2.78.
