import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vdm.nets import kernels
from vdm.nets.attention import Attention, Tokens, favor, rotary_angles
from vdm.nets.ddpm_unet import DdpmUNet
from vdm.nets.transformers import DiT, UViT

SHARED = {"head_width": 8, "classes": 3, "dropout": 0.5}
NETWORKS = {
    "unet": DdpmUNet(32, 0, (1, 1), (), **SHARED),
    "dit": DiT(16, 1, 2, **SHARED),
    "uvit": UViT(16, 2, 2, favor_features=8, **SHARED),
    "rotary uvit": UViT(16, 2, 2, rotary=True, qk_norm=True, **SHARED),
}


def inputs():
    random = np.random.default_rng(0)
    z, text, reference = (
        random.standard_normal(s, np.float32) for s in [(2, 4, 6, 3), (2, 4, 5), (2, 3, 7)]
    )
    condition = {"labels": np.array([0, 1]), "text": text, "reference": reference}
    return z, np.float32([10, 500]), condition | {"text_mask": np.arange(4) < [[2], [3]]}


def disturbed(network):
    """Layers that start at zero would hide all before them."""
    random, shapes = (
        np.random.default_rng(1),
        jax.eval_shape(network.init, jax.random.key(0), *inputs(), None),
    )
    return jax.tree.map(lambda x: 0.3 * random.standard_normal(x.shape, np.float32), shapes)


@pytest.mark.parametrize("name", NETWORKS)
def test_an_output_follows_the_time_and_each_condition_but_no_padding_or_other_example(name):
    apply, variables = jax.jit(NETWORKS[name].apply), disturbed(NETWORKS[name])
    z, time, condition = inputs()
    plain = apply(variables, z, time, condition, None)

    def moved(z=z, time=time, **changes):
        return np.abs(apply(variables, z, time, condition | changes, None) - plain).max((1, 2, 3))

    is_real = condition["text_mask"][..., None]
    assert moved(time=time + 20).min() > 1e-3 and moved(labels=np.array([3, 2])).min() > 1e-3
    assert moved(text=np.where(is_real, -1, 1) * condition["text"]).min() > 1e-3
    assert moved(reference=-condition["reference"]).min() > 1e-3
    assert moved(text=np.where(is_real, 1, -9) * condition["text"]).max() < 1e-5
    first, second = moved(z=z * np.float32([1, -1])[:, None, None, None])
    assert first < 1e-6 and second > 1e-3


@pytest.mark.parametrize("name", NETWORKS)
def test_half_precision_and_remat_keep_the_output_and_dropout_changes_it(name):
    variables, keys = disturbed(NETWORKS[name]), jax.random.split(jax.random.key(0), 2)

    def output(keys, **settings):
        return jax.jit(NETWORKS[name].clone(**settings).apply)(variables, *inputs(), keys)

    plain, half = output(keys), output(keys, dtype=jnp.float16, remat=True)
    assert half.dtype == jnp.float32
    assert 0 < np.linalg.norm(half - plain) < 0.02 * np.linalg.norm(plain)
    assert np.linalg.norm(output(None) - plain) > 0.04 * np.linalg.norm(plain)


def test_favor_nears_softmax_attention_as_its_features_grow():
    q, k, v = 0.6 * np.random.default_rng(0).standard_normal((3, 2, 12, 2, 8), np.float32)
    is_real = np.arange(12) < [[12], [5]]
    weights = np.exp(np.einsum("nqhc,nkhc->nqhk", q, k) / 8**0.5) * is_real[:, None, None]
    exact = np.einsum("nqhk,nkhc->nqhc", weights / weights.sum(-1, keepdims=True), v)
    np.testing.assert_allclose(kernels.attend_heads(q, k, v, is_real), exact, atol=1e-5)
    few, many = (np.abs(favor(q, k, v, is_real, count) - exact).mean() for count in (64, 16384))
    assert many < few / 5 and many < 0.005
    assert np.isfinite(favor(100 * q, 100 * k, v, is_real, 64)).all()


def test_rotary_attention_is_that_of_complex_numbers_and_knows_only_distances():
    random = np.random.default_rng(0)
    x, places = random.standard_normal((1, 6, 8), np.float32), np.argwhere(np.ones((2, 3)))
    layers = {n: {"kernel": np.eye(8), "bias": np.zeros(8)} for n in ("q", "k", "v", "out")}
    params = layers | {"q_norm": {"scale": np.ones(8)}, "k_norm": {"scale": np.ones(8)}}

    def attended(places):
        angles = rotary_angles(places, 8, 0)
        tokens = Tokens(x, angles=angles)
        return Attention(0, qk_norm=True).apply({"params": params}, x, tokens, angles)[0]

    unit = x[0] / np.sqrt(np.mean(x[0] ** 2, axis=1, keepdims=True))
    turns = np.exp(1j * places[..., None] * [1, 1e-3**0.5]).reshape(6, 4)
    turned = (unit[:, :4] + 1j * unit[:, 4:]) * turns
    expected = jax.nn.softmax((turned @ turned.conj().T).real / 8**0.5) @ x[0]
    for shift in ((0, 0), (5, -9)):
        np.testing.assert_allclose(attended(places + shift), expected, atol=1e-5)


def test_a_dit_with_rotary_positions_has_the_same_weights_and_another_output():
    plain, variables = NETWORKS["dit"], disturbed(NETWORKS["dit"])
    first, second = (x.apply(variables, *inputs(), None) for x in (plain, plain.clone(rotary=True)))
    assert np.abs(first - second).max() > 1e-3
