import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from vdm.diffusion import masking

CHOICES, PLACES, MASK = 3, 4, 3
EVERY = np.array(list(itertools.product(range(CHOICES), repeat=PLACES)))
TRUTH = np.random.default_rng(0).dirichlet(np.ones(len(EVERY)) * 2)
KEYS = jax.random.split(jax.random.key(0), 100_000)


def exact_logits(tokens, _):
    fits = ((tokens[:, None] == EVERY) | (tokens[:, None] == MASK)).all(axis=-1)
    return jnp.log(jnp.einsum("ne,epc->npc", fits * TRUTH, np.eye(CHOICES)[EVERY]))


def p_value(steps, order_noise, first=MASK):
    """Of a χ² test that the decoded sequences follow the truth, given their first token."""
    start = jnp.full((len(KEYS), PLACES), MASK).at[:, 0].set(first)
    drawn = masking.decode(exact_logits, start, MASK, KEYS, steps, order_noise=order_noise)
    counts = np.bincount(np.ravel_multi_index(drawn.T, [CHOICES] * PLACES), minlength=len(EVERY))
    fits = (EVERY[:, 0] == first) | (first == MASK)
    return stats.chisquare(counts[fits], len(KEYS) * TRUTH[fits] / TRUTH[fits].sum()).pvalue


def test_one_token_a_step_in_random_order_recovers_the_distribution():
    assert p_value(PLACES, None) > 0.01 and p_value(PLACES - 1, None, first=1) > 0.01


def test_parallel_steps_and_confidence_do_not():
    assert p_value(1, None) < 1e-6 and p_value(PLACES, 0.0) < 1e-6


@pytest.mark.parametrize("steps", [1, 2, 7, 30])
def test_no_mask_is_left_and_no_given_token_changes(steps):
    random = np.random.default_rng(steps)
    given = np.where(random.random((40, 9)) < np.linspace(0, 1, 40)[:, None], MASK, 1)
    logits = random.normal(size=(40, 9, CHOICES)) * 50
    drawn = np.asarray(masking.decode(lambda *_: logits, jnp.array(given), MASK, KEYS[:40], steps))
    assert (drawn < MASK).all() and (drawn[given == 1] == 1).all()


def test_the_masked_share_is_a_cosine_at_even_places():
    uniforms = np.tile([0, 1 / 3, 2 / 3, 0.9999], 500)
    masks = np.asarray(masking.cosine_mask(KEYS[:2000], uniforms, 20))
    assert masks.sum(axis=1).tolist() == [20, 17, 10, 1] * 500
    np.testing.assert_allclose(masks.mean(axis=0), 0.6, atol=0.03)
