"""A trained model's bound and its ODE's likelihood as tasks, to be scored as a loss is."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from vdm.data.windows import SCORED
from vdm.diffusion import noise, times
from vdm.diffusion.bound import bound_noise
from vdm.diffusion.schedules import require_one_gamma
from vdm.tasks.protocols import WithDensity
from vdm.tasks.task import Average, Batch, Context, Loss, Task, Variables, scored_share


class _Likelihood(Task):
    loss_name = "bpd"

    def __init__(self, task: WithDensity) -> None:
        super().__init__(task.config, task.source)
        self._task: Any = task
        self._per_dim = 1 / (math.prod(task.source.image_shape) * math.log(2))

    def example_spec(self) -> Any:
        return self._task.example_spec()

    def init(self, key: jax.Array) -> Variables:
        return self._task.init(key)


class BoundTask(_Likelihood):
    """Evaluates a model's variational bound. `with_map` adds the metric `bits_per_pixel`."""

    def __init__(self, task: WithDensity, timesteps: int, with_map: bool = False) -> None:
        super().__init__(task)
        self._timesteps, self._with_map = timesteps, with_map

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        density = self._task.density(variables, batch, self._timesteps)
        t, weight = context.uniforms, jnp.ones_like(context.uniforms)
        if density.masses is not None:
            t, weight = times.draw(t, density.masses)
        images = batch["images"]
        if SCORED in batch:
            require_one_gamma(density.schedule, "Scoring pictures of any size")
        draws, share = bound_noise(context.keys, images.shape[1:]), scored_share(batch)
        bound = density.bound(images, t, *draws, batch.get(SCORED))
        bits = {
            "bpd_latent": self._per_dim * bound.latent,
            "bpd_recon": self._per_dim * bound.reconstruction,
            "bpd_diff": self._per_dim * weight * bound.diffusion,
        }
        metrics = {name: Average(term, share) for name, term in bits.items()}
        if self._with_map:
            weight = weight.reshape(-1, *[1] * (images.ndim - 1))
            nats = bound.ends_by_value + weight * bound.diffusion_by_value
            metrics["bits_per_pixel"] = Average(nats.sum(axis=-1) / math.log(2))
        return Loss(jnp.sum(jnp.stack(list(bits.values())), axis=0), share, metrics)


class OdeTask(_Likelihood):
    """Evaluates a model's likelihood under its probability flow ODE.

    Each example has its own step sizes, so its figure doesn't depend on the batch.
    """

    def __init__(self, task: WithDensity, settings: ConfigDict) -> None:
        super().__init__(task)
        self._how = (settings.ode_draws, settings.ode_tolerance, settings.ode_trace == "exact")

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        from vdm.diffusion import ode  # diffrax is slow to import.

        def one(example: Batch, key: jax.Array) -> ode.Likelihood:
            density = self._task.density(variables, jax.tree.map(lambda x: x[None], example), 0)
            return ode.log_likelihood(density, example["images"], key, *self._how)

        found = jax.vmap(one)(batch, noise.fold_in(context.keys, 0))
        return Loss(-self._per_dim * found.log_prob, metrics={"calls": Average(found.calls)})
