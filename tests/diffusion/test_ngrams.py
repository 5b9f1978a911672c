"""The counted n-grams, against a back-off model that reads the tables one token at a time."""

import collections
import itertools

import jax
import numpy as np
import pytest

from vdm.diffusion import ngrams

CHOICES = MASK = 3


def markov(count, seed=0):
    random = np.random.default_rng(seed)
    edges, tokens = random.dirichlet([0.3] * CHOICES, (CHOICES,) * 3).cumsum(-1), [0, 0, 0]
    for u in random.random(count):
        tokens.append(int(edges[*tokens[-3:]].searchsorted(u)))
    return np.array(tokens)


def as_dict(levels):
    """By each n-gram: its chance, and the weight of backing off from it."""
    found, shorter = {}, [()]
    for level in levels:
        grams = [(*shorter[p], t) for p, t in zip(level.prefix, level.token, strict=True)]
        for gram, suffix, chance, weight in zip(
            grams, level.suffix, level.chance, level.weight, strict=True
        ):
            if chance:
                assert shorter[suffix] == gram[1:]
                found[gram] = (float(chance), float(weight))
        shorter = grams
    return found


def chance(model, before, token):
    if (*before, token) in model:
        return model[*before, token][0]
    return model.get(before, (0, 1))[1] * chance(model, before[1:], token)


@pytest.fixture(scope="module")
def levels():
    return ngrams.fit(markov(5000), CHOICES, (6, 9, 7, 40))


def test_the_counts_are_the_texts_and_every_context_sums_to_one(levels):
    tokens, model = tuple(markov(5000).tolist()), as_dict(levels)
    counts = collections.Counter(tokens[i : i + n] for n in range(1, 6) for i in range(5004 - n))
    assert collections.Counter(map(len, model)).keys() == {1, 2, 3, 4, 5}
    for gram in (gram for gram in model if len(gram) > 1 and counts[gram[:-1]] > 200):
        assert model[gram][0] == pytest.approx(counts[gram] / counts[gram[:-1]], abs=0.02)
    for before in itertools.product(range(CHOICES), repeat=4):
        assert sum(chance(model, before, token) for token in range(CHOICES)) == pytest.approx(1)


@pytest.mark.parametrize("known", [0, 3])
def test_the_posterior_is_that_of_enumeration(levels, known):
    model, every = as_dict(levels), np.array(list(itertools.product(range(CHOICES), repeat=7)))
    joint = [np.prod([chance(model, tuple(x[:i]), x[i]) for i in range(7)]) for x in every.tolist()]

    @jax.jit
    def ours(tokens):
        state = ngrams.after(levels, ngrams.start(levels), tokens[:known])
        return ngrams.posterior(levels, state, tokens[known:])

    random = np.random.default_rng(known)
    for text in markov(137)[:140].reshape(-1, 7):
        tokens = np.where(
            (random.random(7) < random.random()) & (np.arange(7) >= known), MASK, text
        )
        for place, found in enumerate(np.asarray(ours(tokens)), known):
            fits = ((every == tokens) | (tokens == MASK) | (np.arange(7) == place)).all(axis=1)
            expected = np.bincount(every[:, place], joint * fits)
            np.testing.assert_allclose(found, expected / expected.sum(), atol=2e-3)


def test_a_text_that_the_counts_rule_out_still_gets_distributions():
    levels = ngrams.fit(np.tile([0, 1, 2], 10**5), 5, (3, 3, 3))
    tokens = np.random.default_rng(0).integers(6, size=500)
    found = np.asarray(ngrams.posterior(jax.device_put(levels), ngrams.start(levels), tokens))
    assert (found > 0).all() and np.allclose(found.sum(axis=1), 1)


@pytest.mark.parametrize("count", [1, 2, 5000])
def test_the_sizes_add_up_and_go_where_the_text_has_structure(count):
    sizes = ngrams.best_sizes(markov(count)[:count], CHOICES, 60)
    assert sum(sizes) == 60 and min(sizes) > 0
    assert len(sizes) == (3 if count == 5000 else 1)  # The chain's n-grams have four tokens.
