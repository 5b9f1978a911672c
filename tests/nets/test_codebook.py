import jax
import numpy as np
import pytest

from vdm.nets import codebook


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
