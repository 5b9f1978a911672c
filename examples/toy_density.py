"""Your own data source, network and metric, and a task that plots: a flow onto two moons.

vdm --config=examples/toy_density.py
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from scipy.spatial import distance
from sklearn.datasets import make_moons

import vdm

_PLOT_PIXELS, _POINTS_PER_SAMPLE = 96, 512


class Moons(vdm.Source):
    image_shape = (_PLOT_PIXELS, _PLOT_PIXELS, 1)  # Every source has one.

    def load(self) -> dict[str, Any]:
        def split(count: int, seed: int) -> dict[str, np.ndarray]:
            return {"points": make_moons(count, noise=0.05, random_state=seed)[0] - (0.5, 0.25)}

        return {"train": split(20_000, 0), "test": split(2000, 1)}


class Velocity(nn.Module):
    @nn.compact
    def __call__(self, z: jax.Array, t: jax.Array) -> jax.Array:
        h = jnp.column_stack([z, t])
        for _ in range(3):
            h = nn.swish(nn.Dense(64)(h))
        return nn.Dense(2)(h)


class Flow(vdm.Task):
    """Rectified flow. A sample is a cloud of points, and is shown as a scatter plot."""

    def example_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {"points": jax.ShapeDtypeStruct((2,), np.float32)}

    def init(self, key: jax.Array) -> vdm.Variables:
        return vdm.Variables(Velocity().init(key, jnp.zeros((1, 2)), jnp.zeros(1))["params"])

    def loss(self, variables: vdm.Variables, batch: Any, context: vdm.Context) -> vdm.Loss:
        x, t = batch["points"], context.uniforms
        eps = jax.vmap(lambda key: jax.random.normal(key, (2,)))(context.keys)
        velocity = Velocity().apply({"params": variables.params}, x + t[:, None] * (eps - x), t)
        return vdm.Loss(jnp.mean((velocity - (eps - x)) ** 2, axis=1))

    def default_sample_steps(self) -> int:
        return 50

    def sample(self, variables: vdm.Variables, keys: jax.Array, steps: int) -> jax.Array:
        def step(i: jax.Array, z: jax.Array) -> jax.Array:
            t = jnp.full(len(z), 1 - i / steps)
            return z - jnp.asarray(Velocity().apply({"params": variables.params}, z, t)) / steps

        def cloud(key: jax.Array) -> jax.Array:
            return jax.lax.fori_loop(
                0, steps, step, jax.random.normal(key, (_POINTS_PER_SAMPLE, 2))
            )

        return jax.vmap(cloud)(keys)

    def render(self, samples: np.ndarray) -> np.ndarray:
        edges = np.linspace(-2, 2, _PLOT_PIXELS + 1)
        counts = np.array([np.histogram2d(-y, x, edges)[0] for x, y in samples.mT])
        return np.where(counts[..., None], 0, 255).astype(np.uint8)


def gap(samples: np.ndarray, examples: dict[str, np.ndarray]) -> float:
    """The mean distance from a real point to the nearest drawn one."""
    return distance.cdist(examples["points"], samples[0]).min(axis=1).mean()


def get_config() -> ConfigDict:
    config = vdm.default_config(f"{__file__}:Flow")
    config.data.dataset = f"{__file__}:Moons"
    config.metric.function = f"{__file__}:gap"
    config.sample.count = 4
    config.training.num_steps_train = 3000
    config.training.batch_size_train = 256
    config.training.steps_per_logging = 100
    config.training.steps_per_eval = config.training.steps_per_sample = 750
    config.optimizer.learning_rate = 1e-2
    config.optimizer.lr_schedule = "cosine"
    return config
