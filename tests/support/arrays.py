"""Gaussian measurements whose law is known, and small models of them."""

from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

import vdm
from vdm.data.batching import training_batches

HERE = Path(__file__)
MEANS, SCALES, CORRELATION = np.array([5.0, -3000.0]), np.array([0.01, 100.0]), 0.8
SMALL = {
    "task": "denoising",
    "data.dataset": "arrays",
    "model.network": "dit",
    "model.width": 8,
    "model.depth": 1,
    "model.schedule": "cosine",
    "model.prediction": "v",
    "training.num_steps_train": 3,
    "training.num_steps_lr_warmup": 0,
    "training.batch_size_train": 8,
    "training.batch_size_eval": 8,
    "training.eval_repeats": 1,
    "optimizer.learning_rate": 0.01,
    "statistics.count": 0,
    "sample.count": 0,
    "sample.steps": 4,
}


def covariance(length):
    return CORRELATION ** abs(np.subtract.outer(*[np.arange(length)] * 2))


def standard(count, size, channels=2, seed=0):
    """Each value has deviation 1, and that correlation with its neighbour along every axis."""
    x = np.random.default_rng(seed).normal(size=(count, *size, channels))
    for axis, length in enumerate(size, 1):
        x = np.moveaxis(np.tensordot(np.linalg.cholesky(covariance(length)), x, (1, axis)), 0, axis)
    return x


def measured(count, size, seed=0):
    return (MEANS + SCALES * standard(count, size, seed=seed)).astype(np.float32)


def saved(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, values)
    return path


def config(path, changes=None):
    keys = SMALL | {"data.path": str(path)} | (changes or {})
    keys = {name: str(x) if isinstance(x, Path) else x for name, x in keys.items()}
    return traverse_util.unflatten_dict(keys, sep=".")


def paired(folder, changes=None):
    """Windows of fields with gaps, and inputs of half their size in one channel."""
    targets = measured(24, (12, 12))
    targets[:, 0, 0] = np.nan
    keys = {"data.input_path": saved(folder / "inputs.npy", targets[:, ::2, ::2, 1])}
    keys |= {"data.crop": (8,), "data.test_share": 0.2}
    return config(saved(folder / "targets.npy", targets), keys | (changes or {}))


class Loaded:
    def __init__(self, path, **keys):
        self.experiment = vdm.Experiment(config(path, {f"data.{n}": x for n, x in keys.items()}))
        self.source, self.splits = self.experiment.task.source, self.experiment.dataset.splits

    def field(self, name="images", split="train"):
        return self.splits[split].column(name)[:]

    def batches(self, steps=5):
        """Returns the targets, and any inputs, as training draws them."""
        with training_batches(self.source, self.splits["train"], 8, 1, range(steps), 1) as batches:
            every = list(batches)
        names = every[0].keys() & {"images", "inputs"}
        return {name: np.concatenate([batch[name] for batch in every]) for name in names}


class KnowsSeries(nn.Module):
    """Predicts x exactly for series of `standard`, with the flow's schedule."""

    def __call__(self, z, time, condition, keys):
        t, (powers, basis) = time[:, None, None] / 1000, np.linalg.eigh(covariance(z.shape[1]))
        gains = (1 - t) * powers[:, None] / ((1 - t) ** 2 * powers[:, None] + t**2)
        return jnp.einsum("ik,nkc,jk,njc->nic", basis, gains, basis, z)


def reversed_in_time(x, random, gain):
    return gain * x[::-1]
