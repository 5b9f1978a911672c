"""What can be known about the machine, and set up for it, before JAX starts."""

import ctypes
import math
import os
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from vdm.runtime import accelerators

_TUNABLES = (
    # XLA maps its scratch space anew in each call, and with small pages the faults take a third of
    # a step.
    "glibc.malloc.hugetlb=1",
    # Cached scraps of its products' aligned buffers fragment the heap, which malloc then searches.
    "glibc.malloc.tcache_count=0",
    "glibc.malloc.mxfast=0",
)


def processor() -> str:
    table = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", table.read_text()) if table.exists() else None
    return named[1] if named else platform.machine()


def cores() -> list[int]:
    """Returns the numbers of the cores that this process may use."""
    return sorted(
        os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    )


def restart_tuned_for_cpu() -> None:
    """Starts this process again with settings that are read only at a start. A GLIBC_TUNABLES of
    the user's own, even an empty one, prevents that."""
    is_plain_start = sys.orig_argv[1:] == sys.argv  # A debugger or a profiler adds arguments.
    may_tune = sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ
    if is_plain_start and may_tune and not accelerators.find():
        # After each small eigendecomposition, OpenBLAS's threads would spin on XLA's cores.
        settings = {"OPENBLAS_NUM_THREADS": "1", "GLIBC_TUNABLES": ":".join(_TUNABLES)}
        os.execve(sys.executable, [sys.executable, *sys.argv], settings | dict(os.environ))


def return_freed_memory() -> None:
    """Gives freed memory back to the system.

    glibc keeps what other threads have freed, which after compiling can be a gigabyte.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def divide_cpu(most: int, batch_sizes: Iterable[int]) -> None:
    """Has JAX make up to `most` devices of the cores, as many as the batches divide among."""
    common = math.gcd(*batch_sizes)
    make_cpu_devices(max(n for n in range(1, min(most, len(cores())) + 1) if common % n == 0))


def make_cpu_devices(count: int) -> None:
    """Has JAX make that many, unless their number is settled already."""
    import jax
    from jax._src import xla_bridge  # Whether JAX has started has no public name.

    is_chosen = jax.config.values["jax_num_cpu_devices"] >= 0
    is_chosen |= "device_count" in os.environ.get("XLA_FLAGS", "")
    if not (is_chosen or xla_bridge.backends_are_initialized()):
        jax.config.update("jax_num_cpu_devices", count)
