import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from vdm.nets.axial import AxialNet


def random_network(shape, depth=1, **options):
    """With random weights throughout, since the real start gives zero."""
    sizes = {"channels": 1, "outputs": 2, "line_size": 2, "line_hidden": 4, "code_size": 4}
    net = AxialNet(4, depth, gamma_min=-13.3, gamma_max=5.0, **sizes, **options)
    rng = np.random.default_rng(0)
    z, scalar = rng.standard_normal((2, *shape), np.float32), np.zeros(2, np.float32)
    shapes = jax.eval_shape(net.init, jax.random.key(0), z, scalar, scalar)
    variables = jax.tree.map(lambda x: 0.2 * rng.standard_normal(x.shape, np.float32), shapes)
    return jax.jit(lambda z, keys=None: net.apply(variables, z, scalar, scalar, keys)), z


@pytest.mark.parametrize("shape", [(9, 12, 2), (1, 1, 5)])
def test_a_pixel_reaches_the_far_corner_of_its_own_image_and_no_other_image(shape):
    predict, z = random_network(shape)
    moved = z.copy()
    moved[0, 0, 0] += 3
    change = np.abs(predict(moved) - predict(z))
    assert change.shape == (2, *shape[:2], 2)
    assert change[0, -1, -1].min() > 1e-5 and not change[1].any()


def test_the_gradient_matches_finite_differences_with_pooling_dropout_and_remat():
    predict, z = random_network((3, 3, 2), depth=4, dropout=0.3, remat=True)
    keys = jax.random.split(jax.random.key(0), 2)
    check_grads(lambda z: predict(z, keys), (z,), 1, ["rev"], eps=1e-3, atol=0.01, rtol=0.01)
