import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

from tests.tasks.test_variational import product_precisions
from vdm.optim.soap import soap
from vdm.runtime import cost
from vdm.training.optimizer import OPTIMIZERS


def descend(optimizer, loss, params, steps):
    @jax.jit
    def step(params, state, number):
        updates, state = optimizer.update(jax.grad(loss)(params, number), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for number in range(steps):
        params, state = step(params, state, number)
    return params


def test_without_rotations_it_is_adamw():
    rng = np.random.default_rng(0)
    shapes = {"a": (4, 5), "b": (4, 5), "bias": (5,), "c": ()}
    params = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def loss(p, _):
        return ((p["a"] * p["b"] + p["bias"]) ** 2).sum() + p["c"] ** 4

    mask = {name: name != "bias" for name in params}
    args = {"b1": 0.8, "b2": 0.9, "weight_decay": 0.3, "mask": mask}
    ours = descend(soap(0.05, longest_axis=3, refresh_every=3, **args), loss, params, 10)
    theirs = descend(optax.adamw(0.05, **args), loss, params, 10)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)


@pytest.mark.parametrize(("axis", "whiten"), [(0, False), (2, False), (2, True)])
def test_it_solves_a_regression_whose_correlated_inputs_stall_adam(axis, whiten):
    rng = np.random.default_rng(0)
    target = rng.normal(size=(8, 3, 8))
    mixing = np.geomspace(1, 0.03, 8)[:, None] * stats.ortho_group.rvs(8, random_state=rng)

    def loss(weights, step):
        inputs = jax.random.normal(jax.random.key(step), (16, 8)) @ mixing
        return jnp.mean(jnp.tensordot(inputs, weights - target, (1, axis)) ** 2)

    def distance(optimizer):
        return np.mean((descend(optimizer, loss, jnp.zeros(target.shape), 400) - target) ** 2)

    rate = optax.linear_schedule(0.1, 0, 400)
    ours = distance(soap(rate, eps=1e-15, whiten=whiten))
    assert ours < 0.25 * distance(optax.adam(rate, 0.95, 0.99, 1e-15))


def test_the_eigendecompositions_count_by_how_often_they_run():
    def flops(every):
        optimizer, x = soap(1.0, refresh_every=every), np.zeros((50, 50), np.float32)
        return cost.flops(jax.make_jaxpr(optimizer.update)(x, optimizer.init(x), x))

    # Two decompositions, two changes of basis, and two moments turned along two axes.
    refresh = (2 * 9 + 2 * 2 + 4 * 2) * 50**3
    np.testing.assert_allclose(flops(1) - flops(10), 0.9 * refresh, rtol=0.02)


def precisions_in(optimizer):
    """The arrays' axes take each form of the rotation, and are long enough for Adafactor's."""
    params = [jax.ShapeDtypeStruct(x, np.float32) for x in [(3, 130, 140), (140, 130), (5,)]]
    jaxpr = jax.make_jaxpr(optimizer.update)(params, jax.eval_shape(optimizer.init, params), params)
    return {precision for _, precision in product_precisions(jaxpr.jaxpr)}


def test_every_product_keeps_float32_on_an_accelerator():
    assert precisions_in(soap(0.1)) == {(jax.lax.Precision.HIGHEST,) * 2}


def test_no_other_optimiser_that_has_a_name_leaves_a_product_to_the_accelerator():
    for name in OPTIMIZERS:
        assert precisions_in(getattr(optax, name)(0.1)) <= {(jax.lax.Precision.HIGHEST,) * 2}, name
