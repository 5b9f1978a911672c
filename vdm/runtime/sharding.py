"""Where the training state lies: whole on every device, or divided among a group of them (FSDP).

Under FSDP a step gathers the weights, and each device keeps its shard of the gradient. That is
stage 3 of ZeRO (Rajbhandari et al. 2020).
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from vdm.errors import MachineError, UserError
from vdm.io.logs import log
from vdm.runtime import cost, devices, hosts
from vdm.runtime.devices import AXES, BY_DEVICE, GROUP, REPLICAS, WHOLE


@dataclasses.dataclass(frozen=True)
class Sharding:
    """How the training state is laid over the devices.

    Each array is cut along its first axis that divides by `group_size`, or else stays whole.

    `like` is always a tree of the whole arrays' shapes.
    """

    group_size: int = 1

    @classmethod
    def named(cls, name: str, fsdp_devices: int) -> "Sharding":
        if name == "replicated":
            if fsdp_devices:
                log.warning("training.fsdp_devices is unused without training.sharding=fsdp.")
            return cls()
        count = devices.count()
        if fsdp_devices > count:
            log.info(f"training.fsdp_devices is {fsdp_devices}, but the group has only {count}.")
        size = min(fsdp_devices or count, count)
        if count % size:
            raise UserError(
                f"training.fsdp_devices is {size}, but {count} devices don't divide into groups of "
                f"that size. Use a divisor of {count}, or 0 for one group."
            )
        return cls(size)

    @property
    def is_sharded(self) -> bool:
        return self.group_size > 1

    @property
    def spans_hosts(self) -> bool:
        """Whether saving and restoring take every host."""
        return self.is_sharded and hosts.count() > 1

    def specs(self, like: Any) -> Any:
        def spec(x: Any) -> PartitionSpec:
            axis = self._axis(x)
            return WHOLE if axis is None else PartitionSpec(*[None] * axis, GROUP)

        return jax.tree.map(spec, like)

    def shapes(self, like: Any) -> Any:
        """Returns the shapes, each with its sharding."""
        return jax.tree.map(
            lambda x, spec: devices.shapes(x, spec, self.group_size), like, self.specs(like)
        )

    def bytes_per_device(self, like: Any) -> int:
        return cost.tree_bytes(self.shard_shapes(like))

    def shard_map(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        mesh = devices.mesh(self.group_size)
        return jax.shard_map(
            function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def all_gather(self, shards: Any, like: Any) -> Any:
        """Inside `shard_map`: returns the whole arrays."""

        def one(x: jax.Array, whole: Any) -> jax.Array:
            axis = self._axis(whole)
            return x if axis is None else jax.lax.all_gather(x, GROUP, axis=axis, tiled=True)

        return jax.tree.map(one, shards, like)

    def reduce_scatter(self, tree: Any) -> Any:
        """Inside `shard_map`: returns this device's shard of its group's sum.

        An array that stays whole is left for `all_reduce`.
        """

        def one(x: jax.Array) -> jax.Array:
            if (axis := self._axis(x)) is None:
                return x
            return jax.lax.psum_scatter(x, GROUP, scatter_dimension=axis, tiled=True)

        return jax.tree.map(one, tree)

    def all_reduce(self, shards: Any, like: Any) -> Any:
        """Inside `shard_map`: completes the sum over all devices that `reduce_scatter` began."""

        def one(x: jax.Array, whole: Any) -> jax.Array:
            if self._axis(whole) is None:
                return jax.lax.psum(x, AXES)
            return jax.lax.psum(x, REPLICAS) if self.group_size < devices.count() else x

        return jax.tree.map(one, shards, like)

    def shard_shapes(self, like: Any) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype),
            self.shapes(like),
        )

    def replicated(self, tree: Any) -> Any:
        """Returns the arrays whole on every device, for evaluating and sampling."""
        if not self.is_sharded:
            return tree
        everywhere = NamedSharding(devices.mesh(self.group_size), WHOLE)
        return jax.block_until_ready(jax.jit(_same, out_shardings=everywhere)(tree))

    def _axis(self, x: Any) -> int | None:
        axes = (i for i, length in enumerate(x.shape) if length and length % self.group_size == 0)
        return next(axes, None) if self.is_sharded else None


def of(shapes: Any) -> Any:
    """Returns the sharding of each shape."""
    return jax.tree.map(lambda x: x.sharding, shapes)


class ReplicaCheck:
    """Checks that devices agree on what they hold in common. A faulty chip or link shows here."""

    def __init__(self, sharding: Sharding, like: Any) -> None:
        specs = sharding.specs(like)

        def checksums(state: Any) -> jax.Array:
            pairs = list(zip(jax.tree.leaves(state), jax.tree.leaves(specs), strict=True))
            whole = _checksum([x for x, spec in pairs if spec == WHOLE])
            return jnp.stack([whole, _checksum([x for x, spec in pairs if spec != WHOLE])])[None]

        self._checksums = jax.jit(sharding.shard_map(checksums, (specs,), BY_DEVICE))
        self._group_size = sharding.group_size

    def __call__(self, state: Any, step: int) -> None:
        if devices.count() == 1:
            return
        of_whole, of_shards = hosts.fetch(self._checksums(state)).T
        by_replica = of_shards.reshape(-1, self._group_size)
        is_odd = _is_odd(of_whole) | np.apply_along_axis(_is_odd, 0, by_replica).ravel()
        if is_odd.any():
            raise MachineError(
                f"At step {step} the devices no longer hold the same weights: those numbered "
                f"{np.flatnonzero(is_odd).tolist()} differ from the rest, which points to faulty "
                "hardware. This state wasn't saved. The same command carries on from the last "
                "checkpoint."
            )


def _is_odd(checksums: np.ndarray) -> np.ndarray:
    values, counts = np.unique(checksums, return_counts=True)
    return checksums != values[counts.argmax()]


def _checksum(arrays: list[jax.Array]) -> jax.Array:
    """Returns a number that changes if any bit of the arrays does."""
    total = jnp.uint32(0)
    for x in arrays:
        x = x.astype(jnp.uint8) if x.dtype == bool else x
        bits = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
        total = 31 * total + bits.sum(dtype=jnp.uint32)
    return total


def _same(tree: Any) -> Any:
    return tree
