from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import linalg
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import polynomial_kernel

import vdm
from tests.support import as_flags, images, metrics, shared, toy, train
from tests.support.data import Loaded, encoded, photo, write_folder
from vdm.data import signatures
from vdm.data.dataset import Split
from vdm.evaluation import copies, distances
from vdm.evaluation.base import Evaluation

RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(size=(700, 5)), 0.4 + RANDOM.normal(size=(600, 5)) @ RANDOM.normal(size=(5, 5))


def test_the_frechet_distance_is_that_of_the_usual_formula_and_holds_for_few_examples():
    first, second = np.cov(A.T), np.cov(B.T)
    spread = np.trace(first + second - 2 * linalg.sqrtm(first @ second))
    assert distances.frechet(A, B) == pytest.approx(np.sum((A.mean(0) - B.mean(0)) ** 2) + spread)
    assert distances.frechet(A[:3], A[:3] + 2) == pytest.approx(5 * 2**2)


def test_kid_is_the_unbiased_estimate():
    def within(x):
        return polynomial_kernel(x)[~np.eye(len(x), dtype=bool)].mean()

    expected = within(A) + within(B) - 2 * polynomial_kernel(A, B).mean()
    assert distances.kernel(A, B) == pytest.approx(expected)
    alike = [
        distances.kernel(*np.random.default_rng(i).normal(size=(2, 10, 5))) for i in range(400)
    ]
    assert abs(np.mean(alike)) < 3 * np.std(alike) / 20


def test_a_dropped_mode_costs_recall_and_no_precision():
    in_real = cdist(A, B) < np.sort(cdist(B, B))[:, 5]
    in_drawn = cdist(B, A) < np.sort(cdist(A, A))[:, 5]
    expected = {"precision": in_real.any(1), "recall": in_drawn.any(1), "coverage": in_real.any(0)}
    expected = {name: x.mean() for name, x in expected.items()} | {"density": in_real.sum() / 3500}
    assert distances.by_neighbours(A, B) == pytest.approx(expected)
    found = distances.by_neighbours(A[:300], np.vstack([A[300:500], A[500:] + 50]))
    assert found["precision"] > 0.9 and 0.42 < found["recall"] <= 0.5


def test_the_inception_score_counts_the_classes_of_a_sure_classifier():
    assert distances.inception_score(99 * np.eye(7)[np.arange(7000) // 1000]) == pytest.approx(
        7, 0.01
    )
    assert distances.inception_score(np.ones((50, 7))) == pytest.approx(1)


def copy_rate_against(train):
    columns = {"images": train, "signatures": signatures.of_pictures(train)}
    find = copies.Copies(Split(columns, np.arange(len(train)), {}), 256)

    def rate(samples):
        find.add_to(found := Evaluation(), samples)
        return found.scalars["eval_copy_rate"]

    return rate


def test_copies_are_caught_and_fresh_pictures_are_not(monkeypatch):
    monkeypatch.setattr(copies, "_ROWS_AT_ONCE", 512)
    photos = np.stack([photo(i) for i in range(1000)])
    rate = copy_rate_against(photos[:600])
    noisy = (photos[450:600, :, ::-1] + RANDOM.normal(0, 12, (150, 32, 32, 3))).clip(0, 255)
    assert rate(noisy.astype(np.uint8)) == 1 and 0 < rate(photos[600:]) < 0.03
    assert rate(np.full((5, 32, 32, 3), 128, np.uint8)) == 0
    of_few = copy_rate_against(photos[450:460])
    assert of_few(noisy[:10].astype(np.uint8)) == 1 and of_few(photos[600:]) == 0


@pytest.mark.slow
def test_emoji_with_noise_are_copies_though_emoji_have_twins_of_their_own(main, tmp_path):
    path = shared("data/openmoji-captions")
    flags = ("--config=folder", f"--config.data.path={path}", "--config.distances.encoder=")
    flags += ("--config.data.image_size=32",)
    flags += ("--config.data.validation_share=0",)  # Those would be no training examples.
    found = Loaded(path)
    trained, random = found.field("images", "train")[::6], np.random.default_rng(0)
    sets = {s: np.rint(trained + random.normal(0, s, trained.shape)).clip(0, 255) for s in (2, 8)}
    rates = {}
    for name, pictures in (sets | {"test": found.field("images", "test")}).items():
        files = {f"{i}.png": encoded(np.uint8(x)) for i, x in enumerate(pictures)}
        folder = write_folder(tmp_path / str(name), files)
        rates[name] = main("--mode=eval", *flags, f"--input={folder}").result["eval_copy_rate"]
    assert min(rates[2], rates[8]) > 0.9 and rates["test"] <= 0.03


def test_a_model_in_training_and_the_folder_of_its_samples_are_judged_alike(main, tmp_path):
    judged = {"distances.encoder": images.dinov2(tmp_path / "dino"), "distances.image_size": 8}
    keys = judged | {"distances.count": 12, "sample.steps": 3, "data.args": {"levels": 256}}
    flags = as_flags(toy(keys | {"model.vocab_size": 256, "training.num_steps_train": 0}))
    trained = main(*flags, f"--workdir={tmp_path}").result
    run = f"--checkpoint={trained['workdir']}"
    assert metrics(trained["workdir"])[-1]["eval_fd_dinov2"] == trained["eval_fd_dinov2"] > 0
    main("--mode=sample", run, "--trust_code", f"--output={tmp_path}/o", "--config.sample.count=12")
    folder = main("--mode=eval", *flags, f"--input={tmp_path}/o").result
    assert folder["distance_samples"] == trained["distance_samples"] == 12
    for name in ("fd", "kid", "precision", "recall"):
        assert folder[f"eval_{name}_dinov2"] == pytest.approx(trained[f"eval_{name}_dinov2"])


def test_the_data_itself_is_at_no_distance(main, tmp_path):
    (tmp_path / "all" / "inner").mkdir(parents=True)
    for i, image in enumerate(images.Shades().load()["train"]["images"]):
        Image.fromarray(image).save(tmp_path / "all" / "inner" / f"{i}.png")
    keys = {"distances.encoder": images.dinov2(tmp_path / "dino"), "distances.image_size": 8}
    flags = ("--mode=eval", *as_flags(images.denoising(keys)))
    result = main(*flags, f"--input={tmp_path}/all").result
    assert result["eval_fd_dinov2"] == pytest.approx(0, abs=1e-8)
    assert (result["eval_precision_dinov2"], result["distance_examples"]) == (1, 48)
    assert "6 pictures or more" in main(*flags, f"--input={tmp_path}/all/inner/0.png").stderr
    assert "holds no image" in main(*flags, f"--input={tmp_path}/dino").stderr


def test_an_evaluation_gives_the_copy_rate_and_samples_come_as_adms_npz(main, tmp_path):
    keys = {"distances.encoder": "", "distances.count": 8}
    keys |= {"model.conditions": ("class",), "model.classes": 3, "eval.bound": False}
    keys |= {"model.network": f"{images.HERE}:KnowsShades", "model.prediction": "x"}
    keys |= {"training.num_steps_train": 0, "training.batch_size_eval": 256}
    train(images.denoising(keys), tmp_path / "run")
    run = (f"--checkpoint={tmp_path}/run", "--trust_code")
    result = main("--mode=eval", *run).result
    assert result["eval_copy_rate"] == 0 and Path(result["output"], "nearest_pairs.png").exists()
    result = main("--mode=sample", *run, "--config.sample.count=3", "--config.sample.npz").result
    stored, last = np.load(result["npz"]), Image.open(f"{result['output']}/00002.png")
    np.testing.assert_array_equal(stored["arr_0"][2], last.convert("RGB"))
    assert stored["arr_0"].dtype == np.uint8 and stored["arr_1"].tolist() == [0, 1, 2]

    (tmp_path / "inception.pth").touch()
    mistakes = {
        "inception=" + str(tmp_path / "inception.pth"): "pickle",
        "reference=x.npz": "needs",
    }
    for key, words in mistakes.items():
        assert words in main("--mode=eval", *run, f"--config.distances.{key}").stderr


def test_a_run_gives_the_copy_rate_once_of_as_many_samples_as_it_can_afford(tmp_path):
    keys = {"copies.count": 64, "sample.steps": 2, "training.steps_per_eval": 2}
    result = train(toy(keys), tmp_path)
    assert result["eval_copy_rate"] < 0.2 and result["eval_copy_samples"] == 16
    evaluations = [row for row in metrics(tmp_path) if "eval_bpd" in row]
    assert [row["step"] for row in evaluations if "eval_copy_rate" in row] == [4]
    assert len(evaluations) > 1 and vdm.load_config("pictures").copies.count
