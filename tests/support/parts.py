"""A user's own parts. Tests name them as `parts.py:Name`."""

import dataclasses
import os
import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import vdm
from vdm.nets import kernels


def bumps(levels):
    """A lopsided distribution over the levels, with two modes."""
    x = (np.arange(levels) + 0.5) / levels
    density = np.exp(-(((x - 0.25) / 0.08) ** 2)) + 0.5 * np.exp(-(((x - 0.7) / 0.15) ** 2))
    return density / density.sum()


@dataclasses.dataclass
class Independent(vdm.Source):
    """Every value is drawn alone from `bumps`, so the entropy is known."""

    levels: int = 16
    image_shape: tuple = (4, 4, 1)
    train: int = 40
    test: int = 37

    def load(self):
        rng = np.random.default_rng(0)
        return {
            name: {"images": rng.choice(self.levels, (n, *self.image_shape), p=bumps(self.levels))}
            for name, n in (("train", self.train), ("test", self.test))
        }


class Exact(nn.Module):
    """E[ε | z] for `Independent`, by Bayes' rule."""

    levels: int = 16

    def __call__(self, z, gamma, conditioning, training):
        gamma = gamma[:, None, None, None, None]
        alpha, sigma = jnp.sqrt(nn.sigmoid(-gamma)), jnp.sqrt(nn.sigmoid(gamma))
        x = (2 * jnp.arange(self.levels) + 1) / self.levels - 1
        eps = (z[..., None] - alpha * x) / sigma
        return jnp.sum(nn.softmax(np.log(bumps(self.levels)) - eps**2 / 2) * eps, axis=-1)


class Tiny(nn.Module):
    """Compiles in no time, and has dropout."""

    width: int
    dropout: float

    @nn.compact
    def __call__(self, z, gamma, conditioning, training):
        h = nn.Dense(self.width)(z) + nn.Dense(self.width)(gamma[:, None] / 10)[:, None, None]
        h = nn.Dropout(self.dropout, deterministic=not training)(nn.tanh(h))
        return nn.Dense(z.shape[-1])(h)


class Grey(nn.Module):
    """Returns one channel, whatever it is given."""

    def __call__(self, z, gamma, conditioning, training):
        return z[..., :1]


class Unconditional(nn.Module):
    def __call__(self, z, gamma):
        return z


class Counting(nn.Module):
    @nn.compact
    def __call__(self, t):
        return t + self.variable("batch_stats", "calls", jnp.zeros, ()).value


class Falling(nn.Module):
    """The log signal-to-noise ratio: γ with the wrong sign."""

    def __call__(self, t):
        return 10 - 15 * t


def stay(denoiser, schedule, times, z, keys, value):
    return jnp.full_like(z, value) * schedule(times[-1]).alpha


class Regression(vdm.Task):
    """Predicts every bright value from a constant. It uses the whole seam, and doesn't sample."""

    keys = {"model.threshold": vdm.Key(5, "Values above this count.", at_least=0)}

    def example_spec(self):
        return {"images": jax.ShapeDtypeStruct(self.source.image_shape, np.float32)}

    def init(self, key):
        params = {"bias": jnp.ones(()), "gain": jnp.ones(()), "held": jnp.full((), 2.0)}
        stats = {"fitted_mean": jnp.zeros(()), "seen": jnp.zeros(())}
        return vdm.Variables(params, frozen={"offset": jnp.full((), 0.5)}, stats=stats)

    def prepare(self, variables, train):
        mean = variables.stats["fitted_mean"] + train[:]["images"].mean()
        return variables.replace(stats={**variables.stats, "fitted_mean": mean})

    def loss(self, variables, batch, context):
        params, values = variables.params, batch["images"].reshape(len(context.keys), -1)
        guess = params["bias"] + params["gain"] * params["held"] + variables.frozen["offset"]
        bright = values > self.config.model.threshold
        return vdm.Loss(
            total=jnp.sum(bright * (values - guess) ** 2, axis=1),
            weight=bright.sum(axis=1),
            metrics={"uniform": vdm.Average(context.uniforms)},
            stats={"seen": jnp.float32(len(values))},
        )

    def update_stats(self, stats, sums):
        return {**stats, "seen": stats["seen"] + sums["seen"]}

    def label(self, path):
        name = path[-1]
        return vdm.Label(decayed=name != "bias", trained=name != "held", averaged=name != "gain")


class Remembers(vdm.Task):
    """Notes every label that it trains on. Its loss is the share of examples with such a label."""

    def example_spec(self):
        return {
            "images": jax.ShapeDtypeStruct(self.source.image_shape, np.uint8),
            "labels": jax.ShapeDtypeStruct((), np.int32),
        }

    def init(self, key):
        return vdm.Variables({"bias": jnp.ones(())}, stats={"seen": jnp.zeros(256)})

    def loss(self, variables, batch, context):
        is_known = variables.stats["seen"][batch["labels"]] > 0
        total = is_known + context.training * variables.params["bias"] ** 2
        return vdm.Loss(total, stats={"seen": jax.nn.one_hot(batch["labels"], 256).sum(axis=0)})

    def update_stats(self, stats, sums):
        return {"seen": stats["seen"] + sums["seen"]}


class Weighted(Regression):
    """Its loss has a weight, and it doesn't say so."""

    keys = Regression.keys | {
        "model.weight": vdm.Key(1.0, "Multiplies the loss."),
        "model.start": vdm.Key(1.0, "The first bias."),
    }

    def init(self, key):
        variables = super().init(key)
        return variables.replace(
            params=variables.params | {"bias": jnp.full((), self.config.model.start)}
        )

    def loss(self, variables, batch, context):
        loss = super().loss(variables, batch, context)
        return loss.replace(total=self.config.model.weight * loss.total)


class Miscalculating(Regression):
    """Its loss is 1% too high, but for the plain layers."""

    def loss(self, variables, batch, context):
        loss = super().loss(variables, batch, context)
        return loss.replace(total=loss.total * (1 if kernels.backend() == "plain" else 1.01))


def scaled(gamma, gain):
    return jnp.full_like(gamma, gain)


def brightness(samples, examples):
    return np.mean(samples)


@dataclasses.dataclass
class Poisoned(Independent):
    """Some training batches hold NaN: about `share` of them."""

    share: float = 0.25

    def augment(self, batch, uniforms):
        return {"images": batch["images"] * (np.nan if uniforms[0, 0] < self.share else 1.0)}


class Squares(Regression):
    """The same on all values, so that a NaN reaches the loss. It computes in `context.dtype`."""

    def loss(self, variables, batch, context):
        params, values = variables.params, batch["images"].reshape(len(context.keys), -1)
        guess = (params["bias"] + params["gain"] * params["held"]).astype(context.dtype)
        errors = (values.astype(context.dtype) - guess).astype(jnp.float32)
        return vdm.Loss(jnp.mean(errors**2, axis=1), stats={"seen": jnp.float32(len(values))})


def endless(denoiser, schedule, times, z, keys, marker):
    """A sampler whose one device call doesn't end while the file `marker` exists."""

    def wait(z):
        print("the sampler is running", file=sys.stderr, flush=True)
        while os.path.exists(marker):
            time.sleep(0.05)
        return z

    return jax.pure_callback(wait, z, z)


def halving(learning_rate, by=2.0):
    return optax.sgd(learning_rate / by)


class ExactVelocity(Exact):
    def __call__(self, z, gamma, conditioning, training):
        eps, gamma = super().__call__(z, gamma, conditioning, training), gamma[:, None, None, None]
        alpha, sigma = jnp.sqrt(nn.sigmoid(-gamma)), jnp.sqrt(nn.sigmoid(gamma))
        return alpha * eps - sigma * (z - sigma * eps) / alpha


@dataclasses.dataclass
class RandomBytes(vdm.Source):
    levels: int = 256
    image_shape: tuple = (4, 4, 1)
    train: int = 40
    test: int = 37

    def load(self):
        rng = np.random.default_rng(0)
        return {
            name: {"images": rng.integers(self.levels, size=(n, *self.image_shape))}
            for name, n in (("train", self.train), ("test", self.test))
        }
