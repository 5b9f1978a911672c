"""The sampler and the grid of times that a config names, for any Gaussian diffusion."""

from typing import Any

import jax
from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.config.keys import Key, checked
from vdm.diffusion import noise
from vdm.diffusion.grids import GRIDS
from vdm.diffusion.samplers import SAMPLERS
from vdm.diffusion.schedules import Schedule
from vdm.errors import UserError

_OUR_ARGUMENTS = {
    "eta": Key(0.0, "", at_least=0, at_most=1),
    "rho": Key(7.0, "", above=0),
    "warp": Key(3.0, "", above=0),
}


def keys(sampler: str) -> dict[str, Key]:
    return {
        "sample.sampler": Key(
            sampler,
            "[A sampler](diffusion.md#samplers), or your own.",
            changes_weights=False,
            is_part=True,
        ),
        "sample.sampler_args": Key(
            {}, "Arguments for the sampler, such as `ddim`'s `eta`.", changes_weights=False
        ),
        "sample.grid": Key(
            "uniform",
            "The times that it visits: `uniform`, `leading`, `karras` or `warped`.",
            choices=tuple(GRIDS),
            changes_weights=False,
        ),
        "sample.grid_args": Key(
            {}, "`karras`'s `rho`, or `warped`'s `warp`.", changes_weights=False
        ),
    }


class ConfiguredSampler:
    """The sampler and the grid of times that a config names. `run` is the sampler."""

    def __init__(self, sample: ConfigDict) -> None:
        self.run, self._grid = _bound(sample, "sampler", SAMPLERS), _bound(sample, "grid", GRIDS)

    def times(self, schedule: Schedule, steps: int, start: float = 1.0) -> jax.Array:
        return self._grid(schedule, steps, start)


def starting_noise(keys: jax.Array, shape: tuple[int, ...], asked: Any) -> jax.Array:
    """Returns the `noise` that is asked for, or else fresh noise."""
    if "noise" not in asked:
        return noise.normal(keys, shape)
    if asked["noise"].shape[1:] != shape:
        raise UserError(
            f"Each sample's noise is {asked['noise'].shape[1:]} with its channels last, but this "
            f"model starts from {shape}."
        )
    return asked["noise"]


def _bound(sample: ConfigDict, key: str, ours: Any) -> Any:
    args = sample[f"{key}_args"].to_dict()
    bound = plugins.bind(
        plugins.find(f"sample.{key}", sample[key], ours), f"sample.{key}_args", args
    )
    for name in args if sample[key] in ours else ():
        if name not in _OUR_ARGUMENTS:
            raise UserError(f"sample.{key}_args.{name} can't be set.")
        checked(f"sample.{key}_args.{name}", _OUR_ARGUMENTS[name], args[name])
    return bound
