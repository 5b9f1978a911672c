"""Reads a checkpoint onto the devices. Every host calls these functions."""

import functools

import jax
import numpy as np
from flax import traverse_util

from vdm.io.storage import AnyPath
from vdm.runs import checkpoints, shards
from vdm.runs.checkpoints import Arrays, DamagedError
from vdm.runtime import devices, hosts


def restore(step_dir: AnyPath, wanted: Arrays) -> Arrays:
    """Returns the stored arrays that have a wanted path and shape, with the wanted sharding.

    Of a sharded state each host reads its own part. Otherwise process 0 alone reads.
    """
    is_sharded = not all(x.sharding.is_fully_replicated for x in wanted.values())

    def regions_of(path: shards.Path, shape: tuple[int, ...]) -> set[shards.Region]:
        if path not in wanted or wanted[path].shape != shape:
            return set()
        by_device = wanted[path].sharding.addressable_devices_indices_map(shape)
        return {shards.region_of(slices, shape) for slices in by_device.values()}

    def read_own() -> tuple[dict[shards.Path, dict[shards.Region, np.ndarray]], str]:
        read = functools.partial(checkpoints.read_regions, regions_of=regions_of)
        try:
            is_reading = is_sharded or hosts.is_process_0()
            return checkpoints.read_by_another(read, step_dir) if is_reading else {}, ""
        except DamagedError as error:
            return {}, error.reason

    found, damage = hosts.on_each(read_own)
    if damage := hosts.first_text(damage):
        raise DamagedError(step_dir, damage)
    if is_sharded:
        return {path: _assembled(found.pop(path), wanted[path]) for path in list(found)}
    return from_process_0({path: x for path, one in found.items() for x in one.values()}, wanted)


def from_process_0(arrays: Arrays, wanted: Arrays) -> Arrays:
    """Returns process 0's whole arrays on the devices, with the wanted shardings."""
    arrays = traverse_util.flatten_dict(hosts.broadcast(traverse_util.unflatten_dict(arrays)))
    return {path: devices.put(x, wanted[path]) for path, x in arrays.items()}


def _assembled(regions: dict[shards.Region, np.ndarray], place: jax.ShapeDtypeStruct) -> jax.Array:
    return devices.from_shards(place, lambda slices: regions[shards.region_of(slices, place.shape)])
