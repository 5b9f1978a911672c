"""A network that only corrects the denoiser of a Gaussian model of the data."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from vdm.diffusion import spectrum as spectra
from vdm.diffusion.predictions import Parametrisation
from vdm.diffusion.schedules import Prediction


@dataclasses.dataclass(frozen=True)
class FromLinearStart(Parametrisation):
    """A prediction that corrects the denoiser of a Gaussian with the data's spectrum.

    The network is given z whitened, and as a third argument the Gaussian's x̂.

    A small network then needn't pass z through, nor learn the data's spectrum.
    """

    spectrum: Any = None

    def output(self, network: Any, z: jax.Array, t: jax.Array) -> jax.Array:
        guess, whitened = self._guess(z, t)
        correction = network(whitened, self.network_time(t), guess.x / self.sigma_data)
        return self.target(self.schedule(t), *guess) + correction

    def linear(self, z: jax.Array, t: jax.Array) -> Prediction:
        """Returns the Gaussian's own denoiser."""
        return self._guess(z, jnp.broadcast_to(t, z.shape[:1]))[0]

    def _guess(self, z: jax.Array, t: jax.Array) -> tuple[Prediction, jax.Array]:
        mean, colours, power = (self.spectrum[name] for name in ("mean", "colours", "power"))
        alpha, sigma, _ = self.schedule(t).against(z)
        planes = jnp.moveaxis(z - alpha * mean, -1, 1)
        coefficients = spectra.dct(spectra.mix_channels(planes, colours))
        variance = alpha**2 * power + sigma**2

        def filtered(response: jax.Array) -> jax.Array:
            planes = spectra.dct(response * coefficients, inverse=True)
            return jnp.moveaxis(spectra.mix_channels(planes, colours.T), 1, -1)

        guess = Prediction(mean + filtered(alpha * power / variance), filtered(sigma / variance))
        return guess, filtered(jax.lax.rsqrt(variance))
