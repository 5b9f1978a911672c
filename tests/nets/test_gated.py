import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from vdm.nets.gated import GatedNet


def random_network(shape, **options):
    """With random weights throughout, since the real start gives zero."""
    net = GatedNet(4, 2, gamma_min=-13.3, gamma_max=5.0, outputs=3, **options)
    rng = np.random.default_rng(0)
    z, scalar = rng.standard_normal((2, *shape), np.float32), np.zeros(2, np.float32)
    shapes = jax.eval_shape(net.init, jax.random.key(0), z, scalar, scalar)
    variables = jax.tree.map(lambda x: 0.15 * rng.standard_normal(x.shape, np.float32), shapes)

    @jax.jit
    def predict(z=z, gamma=0.0, conditioning=0.0, keys=None):
        return net.apply(variables, z, scalar + gamma, scalar + conditioning, keys)

    return predict, z


@pytest.mark.parametrize("shape", [(5, 7, 2), (1, 1, 5)])
def test_any_shape_works_and_the_output_follows_gamma_and_the_conditioning(shape):
    predict, _ = random_network(shape)
    assert predict().shape == (2, *shape[:2], 3)
    assert np.abs(predict(gamma=-3.0) - predict()).max() > 0.01
    assert np.abs(predict(conditioning=1.0) - predict()).max() > 0.01


def test_a_pixel_reaches_one_further_with_each_block_and_not_round_the_edge():
    predict, z = random_network((7, 6, 1))
    moved = z.copy()
    moved[0, 3, 0] += 3
    expected = np.zeros((2, 7, 6), bool)
    expected[0, 1:6, :3] = True
    np.testing.assert_array_equal((predict(moved) != predict(z)).any(axis=-1), expected)


def test_the_gradient_matches_finite_differences_with_dropout_and_remat():
    predict, z = random_network((3, 4, 2), dropout=0.3, remat=True)
    keys = jax.random.split(jax.random.key(0), 2)
    assert np.abs(predict(keys=keys) - predict()).max() > 0.01
    check_grads(lambda z: predict(z, keys=keys), (z,), 1, ["rev"], eps=1e-3, atol=0.01, rtol=0.01)
