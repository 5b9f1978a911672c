"""How much memory a device has for arrays, and how many examples fit into it."""

import math
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import psutil

from vdm.errors import UserError
from vdm.runtime import accelerators, cost, devices, hosts, sizes

GB = 1e9
# A CPU gains no speed from larger micro-batches, and compiling needs gigabytes of its own.
_CPU_SHARE, _CPU_MOST = 0.4, 4 * GB
ACCELERATOR_SHARE = 0.85
_MOST_OF_THE_POOL = 0.93  # The rest is lost to fragmentation.


def budget_bytes(memory_gb: float) -> float:
    """Returns what one device's arrays may take.

    It follows the machine's size and not its load, so that the same command gives the same layout,
    and with it the same bits. Hosts must share a layout, so the smallest counts.
    """
    return memory_gb * GB or -1e6 * hosts.maximum([-int(_own_budget_bytes() / 1e6)])[0]


def _own_budget_bytes() -> float:
    if devices.is_cpu():
        return min(_CPU_SHARE * host_bytes(), _CPU_MOST) / devices.local_count()
    if stats := jax.local_devices()[0].memory_stats():
        pool = accelerators.gpu_pool() if jax.default_backend() == "gpu" else 1
        return min(ACCELERATOR_SHARE / pool, _MOST_OF_THE_POOL) * stats["bytes_limit"]
    raise UserError("The device doesn't report its memory. Set --config.training.memory_gb.")


def capacity_bytes() -> float:
    """Returns all the memory that one device has, past which no layout can help."""
    if devices.is_cpu():
        return host_bytes() / devices.local_count()
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def require_room(what: str, needed: float) -> None:
    if needed > (room := capacity_bytes()):
        raise sizes.too_large(what, needed, room, "a device has")


def fitting_batch_size(
    jaxpr_for: Callable[[int], Any], variables: Any, wanted: int, budget: float
) -> int:
    """Returns the global batch size, of at most about `wanted`, at which a forward pass fits.

    `jaxpr_for` traces that pass for one device's number of examples.
    """
    share = -(-wanted // devices.count())
    needed = cost.peak_bytes(jaxpr_for(share))
    require_room("One example of this size", cost.SURE_SHARE * needed / share)
    # The training state may be resident too: weights, their EMA and Adam's two moments.
    room = max(budget - 4 * cost.tree_bytes(variables), needed / share)
    pieces = -(-needed // room) if needed else 1
    return devices.count() * int(-(-share // pieces))


def host_bytes() -> int:
    """Returns the machine's memory, or a lower limit from a container, Slurm or `ulimit -v`."""
    limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
    limits += [int(text) for file in _cgroup_limit_files() if (text := file.read_text()) != "max\n"]
    return min(limit for limit in limits if limit > 0)


def _cgroup_limit_files() -> list[Path]:
    membership = Path("/proc/self/cgroup")
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in ("", "memory"):  # version 2, version 1
            name = "memory.limit_in_bytes" if controller else "memory.max"
            for level in (Path(group), *Path(group).parents):
                files.append(Path("/sys/fs/cgroup", controller, level.relative_to("/"), name))
    return [file for file in files if file.exists()]
