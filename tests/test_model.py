import numpy as np
import pytest

import vdm
from tests.support import PARTS, parts, toy


@pytest.fixture(scope="module")
def model(digits_run):
    return vdm.load(digits_run.result["workdir"])


def test_a_sample_depends_only_on_its_seed_and_number(model, digits_run):
    in_twos = vdm.load(digits_run.result["workdir"], {"training": {"batch_size_eval": 2}})
    samples = model.sample(5, seed=1)
    assert samples.shape == (5, 8, 8, 1) and samples.dtype == np.uint8 and samples.max() <= 16
    np.testing.assert_array_equal(in_twos.sample(3, seed=1), samples[:3])
    assert (model.sample(5, seed=2) != samples).any()
    assert len({sample.tobytes() for sample in samples}) == 5


def test_bits_per_dim_follows_each_images_true_information(tmp_path):
    config = toy({"model.network": f"{PARTS}:Exact", "training.num_steps_train": 0})
    config["training"]["batch_size_eval"] = 4000
    vdm.Experiment(config).train_and_evaluate(tmp_path)
    images = parts.Independent(test=6).load()["test"]["images"]
    bits = vdm.load(tmp_path, trust_code=True).bits_per_dim(images, draws=20_000)
    truth = -np.log2(parts.bumps(16))[images].mean(axis=(1, 2, 3))
    assert np.ptp(truth) > 0.4
    np.testing.assert_allclose(bits, truth, atol=0.1)


def test_predict_noise_takes_one_gamma_or_one_each_and_any_size(model):
    z = np.random.default_rng(0).normal(size=(3, 5, 9, 1))
    np.testing.assert_array_equal(model.predict_noise(z, -2), model.predict_noise(z, [-2] * 3, 0))
    assert model.predict_noise(z, -2).shape == z.shape


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: m.bits_per_dim(np.zeros((2, 8, 8, 1))), "float64"),
        (lambda m: m.bits_per_dim(np.full((2, 8, 8, 1), 255)), "from 0 to 16"),
        (lambda m: m.bits_per_dim(np.zeros((2, 1, 8, 8), int)), "shape"),
        (lambda m: m.bits_per_dim(np.zeros((0, 8, 8, 1), int)), "empty"),
        (lambda m: m.predict_noise(np.zeros((2, 8, 8, 3)), 0), "must be"),
        (lambda m: m.predict_noise(np.zeros((2, 8, 8, 1)), [0, 1, 2]), "3 values for 2"),
        (lambda m: m.sample(0), "nothing to draw"),
    ],
)
def test_bad_arguments_are_named(model, call, words):
    with pytest.raises(vdm.UserError, match=words):
        call(model)
