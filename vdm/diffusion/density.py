"""A Gaussian diffusion model as a distribution over images.

Dividing z by √(α² + σ²) makes any schedule variance-preserving, and changes neither γ nor ε. So
for its likelihood every such model is a VDM, with a decoder of its own.
"""

import dataclasses
from collections.abc import Callable

import jax

from vdm.diffusion.bound import Bound, variational_bound
from vdm.diffusion.discretisation import DdpmLevels, VdmLevels
from vdm.diffusion.schedules import VariancePreserving, noise_denoiser


@dataclasses.dataclass(frozen=True)
class Density:
    """A diffusion model as its likelihood needs it.

    Attributes:
      schedule: From the latent that is decoded, at t = 0, to the one that the prior N(0, 1) gives.
      predict_noise: From z and one γ per example to ε̂.
      steps: The transitions between latents, or 0 in continuous time.
      masses: Where times are best drawn, for `times.draw`. None is uniform.
      is_wide: A step down has the variance of q(z_t | z_s), and not that of q(z_s | z_t, x).
    """

    schedule: VariancePreserving
    predict_noise: Callable[[jax.Array, jax.Array], jax.Array]
    decoder: VdmLevels | DdpmLevels
    steps: int
    masses: jax.Array | None = None
    is_wide: bool = False

    def bound(self, examples: jax.Array, t: jax.Array, eps: jax.Array, eps_0: jax.Array) -> Bound:
        denoiser = noise_denoiser(self.predict_noise, self.schedule)
        return variational_bound(
            denoiser,
            self.schedule,
            self.decoder,
            examples,
            t,
            eps,
            eps_0,
            self.steps,
            is_wide=self.is_wide,
        )
