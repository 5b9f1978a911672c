"""A model of counted n-grams, and its exact denoiser for masked tokens.

The model backs off (Katz 1987): p(c | s) is stored if the n-gram sc is kept, and is otherwise
weight(s)·p(c | s without its first token). That is a Markov chain, whose state is the longest
kept n-gram that the text ends in. So the forward-backward algorithm (Rabiner 1989) gives each
place's distribution given all visible tokens, in a time that is linear in the number of n-grams.
With that denoiser every order of drawing gives the same likelihood, so the bound has no gap.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

LONGEST = 8
_PRIOR_COUNT = 4  # A context is smoothed as if the shorter one had given so many more tokens.
_LEAST_COUNT = 2
_CANDIDATES = 4  # For each n-gram that is wanted, so many of every length are weighed.
# At each token this much mass forgets its context, which outweighs the rounding errors.
_RESTART = 1e-6
_LARGEST_WEIGHT, _TINY = 100, 1e-30
_IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

State = list[jax.Array]


class _Counted(NamedTuple):
    """The n-grams of one length. Without its last token each is `prefix`, and without its first
    `suffix`. Those are places among the n-grams that are one shorter."""

    token: np.ndarray
    prefix: np.ndarray
    suffix: np.ndarray
    occurrences: np.ndarray


class Level(NamedTuple):
    """Also has each one's p(token | prefix), what backing off would give in its place, and the
    weight of backing off from the n-gram itself. Unused entries are all zeros."""

    token: Any
    prefix: Any
    suffix: Any
    chance: Any
    backed_off: Any
    weight: Any


def blank(choices: int, sizes: Sequence[int]) -> list[Level]:
    """`sizes` are the numbers of n-grams of two tokens, three tokens, and so on."""
    types = (np.int32,) * 3 + (np.float32,) * 3
    return [Level(*(np.zeros(size, kind) for kind in types)) for size in (choices, *sizes)]


def best_sizes(tokens: np.ndarray, choices: int, total: int) -> tuple[int, ...]:
    """Returns how many of the `total` most useful n-grams have each length, from two tokens on."""
    gains = _gains(_count(tokens, choices, total, LONGEST), len(tokens))[1:]
    lengths = np.repeat(np.arange(len(gains)), [len(gain) for gain in gains])
    best = lengths[np.argsort(-np.concatenate([[], *gains]), kind="stable")[:total]]
    sizes = np.bincount(best, minlength=1)
    sizes[0] += total - len(best)
    return tuple(sizes.tolist())


def fit(tokens: np.ndarray, choices: int, sizes: Sequence[int]) -> list[Level]:
    """Returns the model of those sizes for one long text."""
    counted = _count(tokens, choices, sum(sizes), 1 + len(sizes))
    kept = _pruned(counted, _gains(counted, len(tokens)), (choices, *sizes))
    levels = blank(choices, sizes)
    contexts, shorter = np.array([len(tokens)]), np.array([1 / choices])
    for length, (grams, level) in enumerate(zip(kept, levels, strict=False)):
        lower, used = shorter[grams.suffix], slice(len(grams.token))
        chance = (grams.occurrences + _PRIOR_COUNT * lower) / (
            contexts[grams.prefix] + _PRIOR_COUNT
        )
        level.token[used], level.prefix[used], level.suffix[used], _ = grams
        level.chance[used], level.weight[used] = chance, 1
        if length:
            # The tokens that aren't kept share what the kept ones leave.
            left, left_below = (
                np.maximum(1 - np.bincount(grams.prefix, x, len(contexts)), 1e-9)
                for x in (chance, lower)
            )
            weight = np.minimum(left / left_below, _LARGEST_WEIGHT)
            levels[length - 1].weight[: len(weight)] = weight
            level.backed_off[used] = weight[grams.prefix] * lower
        contexts, shorter = grams.occurrences, chance
    return levels


def _count(tokens: np.ndarray, choices: int, wanted: int, longest: int) -> list[_Counted]:
    """Returns every token, and the most frequent n-grams of each greater length."""
    import pandas as pd  # It is slow to import, but its hashing is many times as fast as a sort.

    zeros, counts = np.zeros(choices, int), np.bincount(tokens, minlength=choices)
    levels = [_Counted(np.arange(choices), zeros, zeros, counts)]
    grams = tokens.astype(np.int32)  # Entry i is the n-gram that begins at token i, or −1.
    while len(levels) < longest and len(grams) > 1:
        # Two neighbours overlap in all but a token, and so are the next one's prefix and suffix.
        known = len(levels[-1].token) + 1
        which, found = pd.factorize((grams[:-1] + 1) * np.int64(known) + (grams[1:] + 1), sort=True)
        prefix, suffix = (x - 1 for x in np.divmod(found, known))
        counts, room = np.bincount(which) * (prefix >= 0) * (suffix >= 0), _CANDIDATES * wanted
        least = np.partition(counts, -room)[-room] if len(counts) > room else 0
        if not (is_kept := counts >= max(least, _LEAST_COUNT)).any():
            break
        prefix, suffix = prefix[is_kept], suffix[is_kept]
        levels.append(_Counted(levels[-1].token[suffix], prefix, suffix, counts[is_kept]))
        grams = np.where(is_kept, np.cumsum(is_kept) - 1, -1).astype(np.int32)[which]
    return levels


def _gains(levels: list[_Counted], tokens: int) -> list[np.ndarray]:
    """Returns the nats that each n-gram saves over its suffix (Stolcke 1998), or that a longer one
    saves which needs it."""
    gains, contexts = [np.full(len(levels[0].token), np.inf)], levels[0].occurrences
    shorter = (contexts + 0.01) / (tokens + 0.02)
    for grams in levels[1:]:
        seen, q = contexts[grams.prefix], shorter[grams.suffix]
        p = (grams.occurrences + 0.01) / (seen + 0.02)
        divergence = p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))
        gains.append(np.where(p > q, seen * divergence, 0))  # Backing off serves the others.
        contexts, shorter = grams.occurrences, p
    for length in range(len(levels) - 1, 0, -1):
        for needed in (levels[length].prefix, levels[length].suffix):
            np.maximum.at(gains[length - 1], needed, gains[length])
    return gains


def _pruned(
    levels: list[_Counted], gains: list[np.ndarray], sizes: Sequence[int]
) -> list[_Counted]:
    kept, places = [], np.zeros(1, int)
    for grams, gain, size in zip(levels, gains, sizes, strict=False):
        grams = grams._replace(prefix=places[grams.prefix], suffix=places[grams.suffix])
        possible = np.flatnonzero((grams.prefix >= 0) & (grams.suffix >= 0))
        chosen = np.sort(possible[np.argsort(-gain[possible], kind="stable")[:size]])
        kept.append(_Counted(*(x[chosen] for x in grams)))
        places = np.full(len(gain), -1)
        places[chosen] = np.arange(len(chosen))
    return kept


# The rest runs on the devices, for one example. An n-gram's entry in a state is the chance that
# the text so far ends in it, where a longer state counts with the weights that lead down to it.


def start(levels: Sequence[Level]) -> State:
    """Returns the state before any token, which holds only the restart that each step adds."""
    return [jnp.zeros(len(level.token)) for level in levels]


def after(levels: Sequence[Level], state: State, tokens: jax.Array) -> State:
    """Returns the state after those tokens too. One that isn't in the vocabulary is masked."""
    return _forward(levels, state, tokens)[0]


def posterior(levels: Sequence[Level], state: State, tokens: jax.Array) -> jax.Array:
    """Returns [places, choices]: each place's distribution, given the state and the other visible
    tokens."""
    _, past = _forward(levels, state, tokens)
    _, carry_back = jax.vjp(lambda state: _advanced(levels, state, 0.0), state)

    def step(future: State, of_place: Any) -> tuple[State, jax.Array]:
        (ahead, scale), token = of_place
        joint = jnp.zeros(len(levels[0].token))
        for level, before, behind in zip(levels, ahead, future, strict=True):
            joint = _added(joint, level.token, before * behind)
        return carry_back(_agreeing(levels, future, token, scale))[0], joint

    _, joint = jax.lax.scan(step, _masses(levels), (past, tokens), reverse=True)
    joint = jnp.where(jnp.isfinite(joint) & (joint > _TINY), joint, _TINY)
    return joint / joint.sum(axis=-1, keepdims=True)


def _forward(levels: Sequence[Level], state: State, tokens: jax.Array) -> tuple[State, Any]:
    masses = _masses(levels)

    def step(state: State, token: jax.Array) -> tuple[State, Any]:
        ahead = _advanced(levels, state, _RESTART)
        kept = _agreeing(levels, ahead, token, 1.0)
        total = sum(map(_dot, kept, masses))
        scale = 1 / (jnp.abs(total) + _TINY)
        return _agreeing(levels, ahead, token, scale), (ahead, scale)

    return jax.lax.scan(step, state, tokens)


def _advanced(levels: Sequence[Level], state: State, restart: float) -> State:
    """Returns the state after one more token of any kind.

    Each n-gram takes its chance from its prefix. Its suffix has been given `backed_off` of that
    same mass, and so gives it back.
    """
    shorter = [(_dot(state[0], levels[0].weight) + restart)[None], *state[:-1]]
    found, from_longer = [], jnp.zeros_like(state[-1])
    for level, contexts in zip(levels[::-1], shorter[::-1], strict=True):
        context = contexts.at[level.prefix].get(**_IN_BOUNDS)
        found.append(level.chance * context + from_longer)
        handed_down = level.weight * found[-1] - level.backed_off * context
        from_longer = _added(jnp.zeros_like(contexts), level.suffix, handed_down)
    return found[::-1]


def _agreeing(levels: Sequence[Level], state: State, token: jax.Array, scale: Any) -> State:
    is_masked = (token < 0) | (token >= len(levels[0].token))
    return [
        jnp.where(is_masked | (level.token == token), scale * x, 0)
        for level, x in zip(levels, state, strict=True)
    ]


def _masses(levels: Sequence[Level]) -> State:
    """A state's total chance is its product with these."""
    return [jnp.ones(len(levels[0].token)), *(1 - jnp.asarray(x.weight) for x in levels[1:])]


def _added(sums: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    return sums.at[places].add(values, **_IN_BOUNDS)


def _dot(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.dot(x, y, precision="highest")
