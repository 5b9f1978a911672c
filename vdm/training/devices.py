"""The one file that knows pmap. Arrays on the devices have a leading axis, one entry a device."""

import collections
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vdm.errors import UserError
from vdm.logs import log

_AXIS = "batch"
# The device file that each kind of accelerator's driver makes, and the extra that lets JAX use it.
_ACCELERATORS = (
    ("an NVIDIA GPU", "nvidia[0-9]*", "cuda"),
    ("a TPU", "accel[0-9]*", "tpu"),
)


def count() -> int:
    return jax.local_device_count()


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def describe() -> str:
    kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    return ", ".join(f"{number} × {kind}" for kind, number in kinds.items())


def announce(device_files: Path = Path("/dev")) -> None:
    """Logs the devices, as a warning if the machine has an accelerator that isn't among them."""
    line = f"Devices: {describe()} (JAX {jax.__version__})"
    for accelerator, pattern, extra in _ACCELERATORS:
        if is_cpu() and any(device_files.glob(pattern)):
            log.warning(
                f"{line}, but this machine has {accelerator}, which is unused. Install JAX for it "
                f"with `pip install '.[{extra}]'` in the checkout, and leave JAX_PLATFORMS unset."
            )
            return
    log.info(line)


def require_one_host() -> None:
    if jax.process_count() > 1:
        raise UserError(
            f"JAX sees {jax.process_count()} processes, but vdm runs on the devices of one host."
        )


def share(batch_size: int, key: str) -> int:
    """Each device's part of a global batch."""
    if batch_size % count():
        raise UserError(
            f"{key} is {batch_size}, which doesn't divide among {count()} devices. Use a multiple "
            f"of {count()}, such as {batch_size + -batch_size % count()}."
        )
    return batch_size // count()


def parallel(
    function: Callable[..., Any], donate: tuple[int, ...] = (), axis_name: str = _AXIS
) -> Any:
    """`function` run on every device, each with its own entry of every argument."""
    return jax.pmap(function, axis_name, donate_argnums=donate)


def index() -> jax.Array:
    """Inside `parallel`: this device's number."""
    return jax.lax.axis_index(_AXIS)


def add_over_devices(tree: Any) -> Any:
    """Inside `parallel`: the sum over all devices."""
    return jax.lax.psum(tree, _AXIS)


def put(tree: Any) -> Any:
    """Host arrays with a leading device axis, each entry on its device."""
    # The very sharding of pmap's outputs, or the second call would compile again.
    mesh = Mesh(np.array(jax.local_devices()), (_AXIS,))
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec(_AXIS)))


def replicate(tree: Any) -> Any:
    # Real copies: on the CPU a device may adopt the host's memory, and donation would overwrite it.
    return put(jax.tree.map(lambda x: np.repeat(np.asarray(x)[None], count(), axis=0), tree))


def scatter(batch: Any) -> Any:
    """A global batch, cut into consecutive parts, one on each device."""
    return put(jax.tree.map(lambda x: x.reshape(count(), -1, *x.shape[1:]), batch))


def gather(tree: Any) -> Any:
    """The inverse of `scatter`, on the host."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.device_get(tree))


def first(tree: Any) -> Any:
    """A host copy of the first device's entry, which outlives the donation of `tree`."""
    # x[0] would compile and run a gather.
    shards = jax.device_get(jax.tree.map(lambda x: x.addressable_shards[0].data, tree))
    return jax.tree.map(lambda x: np.array(x[0]), shards)
