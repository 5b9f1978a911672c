import jax
import numpy as np
import pytest

from vdm.nets import Autoencoder, codebook


def test_codes_find_clusters_and_dead_ones_move_when_the_clusters_do():
    @jax.jit
    def step(book, latents, keys):
        sums = codebook.sums(book, latents, codebook.nearest(book, latents), keys, offers=1)
        return codebook.updated(book, sums)

    book, random = codebook.blank(8, 8), np.random.default_rng(0)
    for centres in (np.eye(8)[:4], -np.eye(8)[2:]):
        for i in range(1500):
            latents = centres[random.integers(len(centres), size=(4, 16))]
            book = step(book, latents, jax.random.split(jax.random.key(i), 4))
        assert (centres @ book["codes"].T).max(axis=1) == pytest.approx(1, abs=1e-3)


def test_use_is_logged_as_a_share_and_a_perplexity():
    figures = codebook.figures({"use": np.array([5.0, 5, 5, 0.001, 0])})
    assert figures == pytest.approx({"codes_used": 0.6, "code_perplexity": 3}, rel=1e-3)


@pytest.mark.parametrize("is_local", [False, True])
def test_only_a_local_encoder_keeps_a_pixel_to_its_own_latent(is_local):
    network = Autoencoder(3, 4, 8, 1, (1, 2), patch_size=2, local_encoder=is_local)
    pictures = np.zeros((2, 12, 16, 3), np.float32)
    pictures[1, 7, 8] = 1
    encode = jax.jit(lambda x: network.init_with_output(jax.random.key(0), x, method="encode")[0])
    plain, changed = np.asarray(encode(pictures))
    moved = np.argwhere(abs(plain - changed).max(axis=-1) > 1e-6).tolist()
    assert plain.shape == (3, 4, 8) and (moved == [[1, 2]]) == is_local
