"""The keys that buy more bits per FLOP. None may stop the loss from being a bound."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import vdm
from tests.support import EVERY_OPTION, PARTS, as_flags, parts, toy, train
from tests.support.variational import batch_and_context, task_and_variables

ENTROPY = stats.entropy(parts.bumps(16), base=2)


@pytest.mark.parametrize(
    ("source", "levels", "entropy", "slack"),
    [("Independent", 16, ENTROPY, 0.06), ("RandomBytes", 256, 8, 0.15)],
)
@pytest.mark.parametrize("network", ["gated", "axial"])
@pytest.mark.slow
def test_with_every_option_training_nears_the_entropy_from_above(
    network, source, levels, entropy, slack, main, tmp_path
):
    changes = {
        "model.network": network,
        "data.dataset": f"{PARTS}:{source}",
        "data.args": {"levels": levels, "image_shape": (4, 6, 2), "train": 8000, "test": 16_000},
        "model.vocab_size": levels,
        "model.sm_n_embd": 16,
        "model.sm_n_layer": 2,
        "model.sm_pdrop": 0,
        "training.num_steps_train": 3000,
        "training.batch_size_train": 16,
        "training.batch_size_eval": 500,
        "training.eval_repeats": 2000,
        "optimizer.lr_schedule": "linear",
    }
    result = main(*as_flags(toy(EVERY_OPTION | changes)), f"--workdir={tmp_path}").result
    assert result["eval_bpd_stderr"] < 0.02 and result["skipped_steps"] == 0
    assert entropy - 3 * result["eval_bpd_stderr"] < result["eval_bpd"] < entropy + slack


def some_inputs(task, count=8):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    noise = jax.tree.map(lambda x: 0.2 * rng.standard_normal(x.shape, np.float32), shapes.params)
    variables = jax.jit(task.init)(jax.random.key(0))
    variables = variables.replace(params=jax.tree.map(np.add, variables.params, noise))
    batch = {"images": rng.integers(1, 15, (count, 4, 4, 1)), "conditioning": np.zeros(count)}
    keys = jax.random.split(jax.random.key(1), count)
    return variables, batch, vdm.Context(keys, (np.arange(count) + 0.3) / count)


def test_two_images_that_give_the_same_z_get_the_same_prediction():
    axial = {"model.network": "axial", "model.sm_n_layer": 2, "model.guesses": 2}
    task = vdm.Experiment(toy(EVERY_OPTION | axial)).task
    variables, batch, _ = some_inputs(task)
    t, eps = np.linspace(0.3, 0.9, 8), np.random.default_rng(1).normal(size=(8, 4, 4, 1))
    alpha, sigma, gamma = task._after_warp(variables.params)(t).against(eps)
    z = alpha * ((batch["images"] + 0.5) / 8 - 1) + sigma * eps
    predicted = jax.jit(task.predict_noise)(variables, z, gamma.ravel(), {})

    bound = jax.jit(task.bound)
    for shift in (-1, 0, 1):
        other, other_eps = (
            batch | {"images": batch["images"] + shift},
            eps - shift / 8 * alpha / sigma,
        )
        expected = np.sum((other_eps - predicted) ** 2, axis=(1, 2, 3))
        found = bound(variables, other, t, other_eps, eps).squared_error
        np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize("timesteps", [0, 10])
def test_a_pinned_shape_trains_on_the_square_and_all_else_on_the_bound(timesteps):
    changes = {"model.gamma_type": "learnable_pinned", "model.sm_n_timesteps": timesteps}
    task = vdm.Experiment(toy(changes | {"model.importance_sampling": "fixed"})).task
    variables, batch, context = some_inputs(task)

    def loss(params):
        return task.loss(variables.replace(params=params), batch, context)

    expected = jax.jit(jax.grad(lambda p: 3 * loss(p).total.sum()))(variables.params)
    if not timesteps:
        squares = jax.grad(lambda p: 3 * jnp.sum(loss(p).metrics["bpd_diff"].total ** 2))
        expected["gamma"]["log_slopes"] = jax.jit(squares)(variables.params)["gamma"]["log_slopes"]
    found, _ = jax.jit(task.gradient)(variables, batch, context, 3.0)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())

    ends = variables.params["gamma"]["ends"]
    pinned = task.schedule(variables.params)(np.array([0.0, 1.0])).gamma
    np.testing.assert_allclose(pinned, [*ends["b"], *(ends["b"] + ends["w"])], atol=1e-5)


def test_without_importance_weights_the_network_trains_on_the_draws_and_reports_the_bound():
    def gradient(has_weights):
        keys = {"model.importance_sampling": "fixed", "model.importance_weights": has_weights}
        task = vdm.Experiment(toy(keys | {"model.sm_pdrop": 0})).task
        variables, batch, context = some_inputs(task, count=1)
        return jax.jit(task.gradient)(variables, batch, context.replace(training=True), 1.0)

    (weighted, bound), (plain, loss) = gradient(True), gradient(False)
    # The one uniform is 0.3. Of the draws, 97% are normal in γ, cut to its range.
    normal = stats.truncnorm((-13.3 + 8) / 3.5, (5 + 8) / 3.5, -8, 3.5)
    gamma = optimize.brentq(lambda x: 0.97 * normal.cdf(x) + 0.03 * (x + 13.3) / 18.3 - 0.3, -13, 5)
    density = 0.97 * 18.3 * normal.pdf(gamma) + 0.03
    ratio = optax.tree.norm(plain["score_model"]) / optax.tree.norm(weighted["score_model"])
    assert ratio == pytest.approx(density, rel=0.02)
    np.testing.assert_allclose(loss.total, bound.total, rtol=1e-6)
    jax.tree.map(np.testing.assert_allclose, plain["gamma"], weighted["gamma"])


def per_example_bounds(changes, steps):
    """Of the exact denoiser, after only the times or the schedule's shape have been learned."""
    keys = {"data.args": {"image_shape": (8, 8, 3)}, "model.network": f"{PARTS}:Exact"}
    task, variables = task_and_variables(keys | {"model.gamma_type": "fixed"} | changes)
    shape_alone = optax.selective_transform(
        optax.adam(optax.linear_schedule(0.1, 0, steps)),
        freeze_mask=jax.tree.map_with_path(lambda at, _: "ends" in str(at), variables.params),
    )

    @jax.jit
    def step(variables, state, batch, context):
        grads, loss = task.gradient(variables, batch, context.replace(training=True), 1.0)
        updates, state = shape_alone.update(grads, state)
        params = optax.apply_updates(variables.params, updates)
        return vdm.Variables(params, stats=task.update_stats(variables.stats, loss.stats)), state

    state = shape_alone.init(variables.params)
    for seed in range(1, steps + 1):
        variables, state = step(variables, state, *batch_and_context(task, 32, seed))
    return np.asarray(jax.jit(task.loss)(variables, *batch_and_context(task, 2000)).total, float)


@pytest.fixture(scope="module")
def with_linear_gamma():
    return per_example_bounds({}, 0)


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({"model.gamma_type": "learnable_pinned"}, 300),
        ({"model.importance_sampling": "adaptive"}, 30),
        (
            {
                "model.importance_sampling": "fixed",
                "model.importance_centre": -3.5,
                "model.importance_deviation": 2.5,
                "model.network": f"{PARTS}:ExactVelocity",
                "model.prediction": "v",
            },
            0,
        ),
    ],
    ids=["pinned", "adaptive", "fixed and v"],
)
def test_the_variance_falls_fourfold_and_the_mean_stays(changes, steps, with_linear_gamma):
    bounds = per_example_bounds(changes, steps)
    assert bounds.var() < with_linear_gamma.var() / 4
    assert bounds.mean() == pytest.approx(ENTROPY, abs=4 * stats.sem(bounds))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.network": "gated", "model.network_args.kernels": 0}, "must be at least 1"),
        ({"model.network": "gated", "model.network_args.kernel": 2}, "Did you mean kernels"),
        ({"model.network": "axial"}, "Set model.linear_start too"),
        (EVERY_OPTION | {"model.network": "axial", "model.sm_n_embd": 6}, "a multiple of 4"),
        ({"optimizer.name": "soap", "optimizer.args.refresh_every": 0}, "whole number above 0"),
    ],
)
def test_a_mistake_is_named(changes, words, main):
    finished = main("--dry_run", *as_flags(toy(changes)))
    assert finished.code == 2 and words in finished.stderr


class OwnUNet(vdm.nets.UNet):
    pass


def test_a_key_of_the_unet_is_reported_with_another_network_and_reaches_a_users(main):
    flags = ("--dry_run", "--config.model.sm_n_layer=0", "--config.model.with_attention")
    assert "has no meaning" in main(*as_flags(toy({"model.network": "gated"})), *flags).stderr
    own = {"model.network": f"{__file__}:OwnUNet", "model.with_attention": True}
    assert vdm.Experiment(toy(own)).task.predictor.network.attention_everywhere


def test_a_network_without_outputs_runs_without_the_closed_form_parts(caplog):
    plain = vdm.Experiment(toy()).dry_run()
    assert (
        vdm.Experiment(toy({"model.linear_start": True, "model.level_grid": True})).dry_run()
        == plain
    )
    assert "no field named outputs" in caplog.text


@pytest.mark.slow
def test_the_unet_takes_the_closed_form_parts_and_samples(tmp_path):
    changes = {"model.network": "unet", "model.sm_n_layer": 0, "model.sm_n_timesteps": 5}
    train(toy(changes | {"model.linear_start": True, "model.level_grid": True}), tmp_path)
    samples = vdm.load(tmp_path, trust_code=True).sample(64)
    assert samples.mean() == pytest.approx(parts.bumps(16) @ np.arange(16), abs=1)
