"""A noise schedule of your own, with a learned parameter.

python main.py --config.model.gamma_type=examples/warped_schedule.py:Warped \
    --config.model.gamma_args.warp=0.5
"""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Warped(nn.Module):
    """A line with a learned start, bent by a learned `warp` while its ends stay in place."""

    gamma_min: float  # These two names receive the config's values.
    gamma_max: float
    warp: float = 0.0

    @nn.compact
    def __call__(self, t: jax.Array) -> jax.Array:
        start = self.param("start", nn.initializers.constant(self.gamma_min), ())
        odds = jnp.exp(self.param("warp", nn.initializers.constant(self.warp), ()))
        return start + (self.gamma_max - start) * odds * t / (1 + (odds - 1) * t)
