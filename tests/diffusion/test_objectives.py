"""Schedules, prediction types and objectives, against their papers' own forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from vdm.diffusion.fixed_schedules import FIXED_SCHEDULES
from vdm.diffusion.objectives import OBJECTIVES
from vdm.diffusion.predictions import PREDICTIONS, Parametrisation
from vdm.diffusion.schedules import time_of

T = jnp.array([0.02, 0.3, 0.55, 0.9])


def test_schedules_have_their_papers_values():
    def squares(name, t):
        return float(FIXED_SCHEDULES[name]()(t).alpha) ** 2

    product = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    found = [squares("linear", t) for t in (0.001, 0.5, 1)]
    assert found == pytest.approx(product[[0, 499, 999]], rel=1e-5)
    cosines = np.cos(np.array([0.508, 0.008]) / 1.008 * np.pi / 2) ** 2
    assert squares("discrete_cosine", 0.5) == pytest.approx(cosines[0] / cosines[1], rel=1e-5)
    assert squares("exponential", 0.25) == pytest.approx(np.exp(-3), rel=1e-5)
    assert squares("cosine", 1 / 3) == pytest.approx(0.75, abs=1e-3)
    assert squares("square_root", 0.2) == pytest.approx(0.8, abs=1e-5)
    log_sigma = np.log(FIXED_SCHEDULES["edm"]()(T).sigma)
    np.testing.assert_allclose(log_sigma, stats.norm.ppf(T, -1.2, 1.2), atol=1e-3)
    for name in ("karras", "log_spaced", "edm"):
        ends = FIXED_SCHEDULES[name]()(jnp.array([0, 1e-12, 1])).sigma
        np.testing.assert_allclose(ends, [0, 0.002, 80], rtol=1e-4)


@pytest.mark.parametrize("name", FIXED_SCHEDULES)
def test_a_shift_moves_gamma_and_the_slope_and_the_inverse_fit(name):
    plain, shifted = FIXED_SCHEDULES[name](), FIXED_SCHEDULES[name](shift=4.0)
    np.testing.assert_allclose(shifted(T).gamma - plain(T).gamma, 2 * np.log(4), atol=1e-5)
    np.testing.assert_allclose(shifted.size(*shifted(T)[:2]), plain.size(*plain(T)[:2]), rtol=1e-5)
    np.testing.assert_allclose(time_of(shifted, shifted(T).gamma), T, atol=1e-5)
    rise = (shifted(T).gamma - shifted(T - 2e-4).gamma) / 2e-4
    np.testing.assert_allclose(shifted.gamma_slope(T), rise, rtol=0.02)


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_a_network_that_gives_its_target_gives_back_x_and_the_noise(prediction):
    x, eps = np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)
    refused = set()
    for name in ("linear", "cosine", "karras", "flow"):
        schedule = FIXED_SCHEDULES[name]()
        try:
            how = Parametrisation(prediction, schedule)
        except ValueError:
            refused.add(name)
            continue
        alpha, sigma, _ = schedule(T).against(x)
        target = how.target(schedule(T), x, eps)
        found = how.denoiser(lambda *_, target=target: target)(alpha * x + sigma * eps, T)
        np.testing.assert_allclose(found, (x, eps), atol=2e-4)
    expected = {"eps": {"flow"}, "edm": {"flow"}, "flow": {"linear", "cosine", "karras"}}
    assert refused == expected.get(prediction, set())


@pytest.mark.parametrize("name", ["edm", "linear"])
def test_edms_preconditioning_is_that_of_its_table(name):
    def network(z, time):
        return jnp.sin(z) + time[:, None]

    schedule, z = FIXED_SCHEDULES[name](), jnp.linspace(-2, 2, 12).reshape(4, 3)
    alpha, sigma, _ = schedule(T).against(z)
    y, s = z / alpha, sigma / alpha
    q = s**2 + 0.25
    expected = 0.25 / q * y + s * 0.5 / q**0.5 * network(y / q**0.5, jnp.log(s[:, 0]) / 4)
    found = Parametrisation("edm", schedule).denoiser(network)(z, T).x
    np.testing.assert_allclose(found, expected, atol=1e-5)


def sech(x):
    return 1 / np.cosh(x)


def edm_weighting(snr):
    return stats.norm.pdf(snr, 2.4, 2.4) * (np.exp(-snr) + 0.25)


@pytest.mark.parametrize(
    ("objective", "schedule", "prediction", "weighting"),
    [
        ("bound", "karras", "x", np.ones_like),
        ("bound", "flow", "flow", np.ones_like),
        ("simple", "cosine", "eps", lambda snr: sech(snr / 2)),
        ("simple", "cosine", "v", lambda snr: np.exp(-snr / 2)),
        ("simple", "flow", "flow", lambda snr: np.exp(-snr / 2)),
        (
            "logit_normal",
            "flow",
            "flow",
            lambda s: stats.norm.pdf(s, 0, 2) * (1 + np.exp(-s / 2)) ** 2,
        ),
        ("sigmoid", "cosine", "v", lambda snr: 1 / (1 + np.exp(snr - 2))),
        ("min_snr", "cosine", "v", lambda snr: sech(snr / 2) * np.minimum(1, 5 * np.exp(-snr))),
        ("p2", "cosine", "x", lambda snr: sech(snr / 2) / (1 + np.exp(snr))),
        ("edm", "edm", "edm", edm_weighting),
        ("edm", "cosine", "v", edm_weighting),
    ],
)
def test_an_objective_has_the_weighting_that_kingma_and_gao_list(
    objective, schedule, prediction, weighting
):
    """The loss of an output whose ε̂ is off by 1, times the density of the log SNR."""
    with jax.enable_x64():
        process = FIXED_SCHEDULES[schedule]()
        how = Parametrisation(prediction, process)
        ours, uniforms = OBJECTIVES[objective](how), jnp.linspace(0.1, 0.9, 9)
        t, later = ours.times(uniforms), ours.times(uniforms + 1e-6)
        density = 1e-6 / (process(later).gamma - process(t).gamma)
        eps_error = how.denoiser(lambda z, _: z + 1)(jnp.zeros((9, 1)), t).eps[:, 0]
        found = ours.weight_on_output(t) / eps_error**2 * density
        ratios = np.asarray(found / weighting(-np.asarray(process(t).gamma)))
    np.testing.assert_allclose(ratios, 0.5 if objective == "bound" else ratios[0], rtol=2e-3)


@pytest.mark.parametrize("schedule", ["linear", "edm", "flow"])
def test_the_outermost_draws_have_finite_weights(schedule):
    how, uniforms = Parametrisation("v", FIXED_SCHEDULES[schedule]()), jnp.array([0, 1 - 2**-24])
    for objective in (make(how) for make in OBJECTIVES.values()):
        t = objective.times(uniforms)
        assert np.isfinite(objective.weight_on_output(t)).all() and (t > 0).all()


def test_discrete_training_draws_each_step_equally_often():
    schedule = FIXED_SCHEDULES["linear"](steps=50)
    t = OBJECTIVES["simple"](Parametrisation("eps", schedule)).times((jnp.arange(200) + 0.5) / 200)
    np.testing.assert_allclose(schedule.network_time(t), np.arange(200) // 4, atol=1e-4)
