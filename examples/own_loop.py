"""Trains a flow onto two moons in a loop of its own, and samples it: python examples/own_loop.py"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import make_moons

from vdm import diffusion, optim

FLOW = diffusion.Parametrisation("flow", diffusion.Flow())
MLP = nn.Sequential([*(x for _ in range(3) for x in (nn.Dense(64), nn.swish)), nn.Dense(2)])


def network(params: optax.Params) -> diffusion.Network:
    return lambda z, time: jnp.asarray(MLP.apply(params, jnp.column_stack([z, time / 1000])))


def train(points: jax.Array, steps: int = 3000) -> diffusion.Denoiser:
    objective = diffusion.Objective(FLOW)
    optimiser = optax.chain(optim.soap(optax.linear_schedule(1e-2, 0, steps)), optim.ema(0.99))

    def step(carried: tuple, key: jax.Array) -> tuple:
        (params, state), (batch_key, loss_key) = carried, jax.random.split(key)
        x = jax.random.choice(batch_key, points, (512,))
        grads = jax.grad(lambda own: objective.loss(network(own), loss_key, x).mean())(params)
        updates, state = optimiser.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    params = MLP.init(jax.random.key(0), jnp.zeros((1, 3)))
    keys = jax.random.split(jax.random.key(1), steps)
    (_, state), _ = jax.lax.scan(step, (params, optimiser.init(params)), keys)
    return FLOW.denoiser(network(optax.tree.get(state, "average")))


def sample(denoiser: diffusion.Denoiser, count: int) -> jax.Array:
    z, keys = (
        jax.random.normal(jax.random.key(2), (count, 2)),
        jax.random.split(jax.random.key(3), count),
    )
    return diffusion.ancestral(
        denoiser, FLOW.schedule, diffusion.uniform_grid(FLOW.schedule, 500), z, keys
    )


if __name__ == "__main__":
    moons = jnp.array(make_moons(20_000, noise=0.05, random_state=0)[0])
    distances = jnp.linalg.norm(sample(train(moons), 1000)[:, None] - moons, axis=-1).min(axis=1)
    print(f"{jnp.mean(distances < 0.03):.1%} of the samples lie on the moons")
