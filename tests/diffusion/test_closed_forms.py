"""Importance sampling, the grid of levels and the linear start."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import vdm
from tests.support import toy
from vdm.diffusion import times
from vdm.diffusion.bound import VdmLevels


@pytest.mark.parametrize("seed", range(3))
def test_any_density_leaves_the_mean_unchanged(seed):
    masses = np.random.default_rng(seed).exponential(size=times.BINS) ** 4 * (seed > 0)
    t, weight = jax.jit(times.draw)((np.arange(200_000) + 0.5) / 200_000, masses)
    assert np.mean(weight * np.exp(3 * t)) == pytest.approx(np.expm1(3) / 3, rel=1e-3)
    assert 0 <= t.min() <= t.max() <= 1 and weight.max() < 34


def test_the_fixed_density_is_normal_in_gamma_whatever_the_schedule():
    def gamma(t):
        return -20 + 30 * t**2

    t, _ = times.draw((np.arange(10_000) + 0.5) / 10_000, times.bump(gamma(times.edges()), -6, 2))
    assert stats.kstest(gamma(t), stats.norm(-6, 2).cdf).statistic < 0.03


@pytest.mark.parametrize("count", [2, 17, 256])
def test_the_grid_gives_the_mean_over_all_levels(count):
    rng = np.random.default_rng(0)
    centres, spacing = np.linspace(-1, 1, 2 * count + 1)[1::2], 2 / count
    mean, deviation = rng.uniform(-1.2, 1.2, 999), spacing * rng.uniform(0.2, 0.58, 999)
    truth = (
        special.softmax(stats.norm.logpdf(centres[:, None], mean, deviation), axis=0).T @ centres
    )
    found = VdmLevels(count).posterior_mean(mean, deviation**2)
    np.testing.assert_allclose(found, truth, atol=2e-3 * spacing)

    wide = VdmLevels(count).posterior_mean(mean, 4 * spacing**2)
    np.testing.assert_allclose(wide, mean.clip(centres[0], centres[-1]), atol=1e-6)


def test_the_linear_start_is_the_exact_denoiser_of_a_gaussian_field():
    """A field on a grid with free edges has the DCT as its eigenbasis. No DCT is used here."""
    rng, shape = np.random.default_rng(0), (3, 5, 2)

    def laplacian(size):
        differences = np.diff(np.eye(size), axis=0)
        return differences.T @ differences

    stiffness = np.kron(laplacian(3), np.eye(5)) + np.kron(np.eye(3), 3 * laplacian(5))
    covariance = np.kron(
        np.linalg.inv(stiffness + 0.5 * np.eye(15)), [[0.02, 0.015], [0.015, 0.03]]
    )
    mean = np.tile([0.1, -0.2], 15)
    levels = np.floor((rng.multivariate_normal(mean, covariance, 100_000) + 1) * 128)

    class Train:
        columns = {}

        def __len__(self):
            return len(levels)

        def __getitem__(self, rows):
            return {"images": levels[rows].reshape(-1, *shape)}

    changes = {"data.args": {"image_shape": shape, "levels": 256}, "model.vocab_size": 256}
    changes |= {"model.network": "gated", "model.sm_n_layer": 0, "model.linear_start": True}
    task = vdm.Experiment(toy(changes)).task
    variables = task.prepare(jax.jit(task.init)(jax.random.key(0)), Train())

    gamma, z = np.array([-7.0, -4.0, 0.0]), 0.3 * rng.normal(size=(3, 30))
    found = jax.jit(task.predict_noise)(variables, z.reshape(3, *shape), gamma, {})
    for g, one, eps in zip(gamma, z, found, strict=True):
        y = one / special.expit(-g) ** 0.5
        truth = np.exp(g / 2) * np.linalg.solve(covariance + np.exp(g) * np.eye(30), y - mean)
        np.testing.assert_allclose(eps.ravel(), truth, atol=0.02 * np.abs(truth).max())
    with pytest.raises(vdm.UserError, match="was fitted to"):
        task.predict_noise(variables, np.zeros((1, 4, 4, 2)), gamma[:1], {})
