import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from vdm.nets.axial import AxialNet, EquivariantBlock
from vdm.nets.gated import Setting


def random_network(shape, depth=1, **options):
    """With random weights throughout, since the real start gives zero."""
    sizes = {"channels": 1, "outputs": 2, "line_size": 2, "line_hidden": 4, "code_size": 4}
    net = AxialNet(8, depth, gamma_min=-13.3, gamma_max=5.0, **sizes, **options)
    rng = np.random.default_rng(0)
    z, scalar = rng.standard_normal((2, *shape), np.float32), np.zeros(2, np.float32)
    key = jax.random.key(0)
    shapes = jax.eval_shape(functools.partial(net.init, revise=jnp.tanh), key, z, scalar, scalar)
    variables = jax.tree.map(lambda x: 0.2 * rng.standard_normal(x.shape, np.float32), shapes)
    return jax.jit(lambda z, keys=None: net.apply(variables, z, scalar, scalar, keys, jnp.tanh)), z


@pytest.mark.parametrize("shape", [(9, 12, 2), (1, 1, 5)])
def test_a_pixel_reaches_the_far_corner_of_its_own_image_and_no_other_image(shape):
    predict, z = random_network(shape)
    moved = z.copy()
    moved[0, 0, 0] += 3
    change = np.abs(predict(moved) - predict(z))
    assert change.shape == (2, *shape[:2], 2)
    assert change[0, -1, -1].min() > 1e-5 and not change[1].any()


def test_without_line_codes_a_pixel_reaches_as_far_as_there_are_blocks():
    predict, z = random_network((9, 12, 2), depth=2, line_codes=False)
    moved = z.copy()
    moved[0, 0, 0] += 3
    is_changed = np.abs(predict(moved) - predict(z))[0].max(axis=-1) > 0
    assert is_changed[:3, :3].all() and is_changed.sum() == 9


def test_the_gradient_matches_finite_differences_with_pooling_guesses_dropout_and_remat():
    predict, z = random_network((3, 3, 2), depth=4, guesses=2, dropout=0.3, remat=True)
    keys = jax.random.split(jax.random.key(0), 2)
    check_grads(lambda z: predict(z, keys), (z,), 1, ["rev"], eps=1e-3, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("reads_along_rows", [False, True])
def test_a_block_commutes_with_turning_and_with_negating(reads_along_rows):
    block, rng = EquivariantBlock(4, reads_along_rows, 2, 0.0), np.random.default_rng(0)
    x, context = (rng.standard_normal((1, 2, 2, n, 12), np.float32) for n in (3, 1))
    setting = Setting(*rng.standard_normal((2, 1, 3), np.float32))
    shapes = jax.eval_shape(block.init, jax.random.key(0), x, context, setting, None)
    variables = jax.tree.map(lambda x: 0.3 * rng.standard_normal(x.shape, np.float32), shapes)
    apply = jax.jit(lambda x, context: block.apply(variables, x, context, setting, None))

    signs = np.float32([1, -1])
    assert np.abs(apply(x, context) - x).max(axis=(0, 3, 4)).min() > 0.1
    for changed in (
        lambda x: signs[:, None, None, None] * x[..., ::-1],
        lambda x: signs[:, None, None] * x,
    ):
        expected = changed(np.asarray(apply(x, context)))
        np.testing.assert_allclose(apply(changed(x), changed(context)), expected, atol=1e-4)
