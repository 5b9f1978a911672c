"""What can be known about the machine, and set up for it, before JAX starts."""

import math
import os
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path

# The device file that each kind of accelerator's driver makes, and the extra that lets JAX use it.
_ACCELERATORS = (
    ("an NVIDIA GPU", "nvidia[0-9]*", "cuda"),
    ("a TPU", "accel[0-9]*", "tpu"),
)
_TUNABLES = (
    # XLA maps its scratch space anew in each call, and with small pages the faults take a third of
    # a step.
    "glibc.malloc.hugetlb=1",
    # Cached scraps of its products' aligned buffers fragment the heap, which malloc then searches.
    "glibc.malloc.tcache_count=0",
    "glibc.malloc.mxfast=0",
)


def accelerators(device_files: Path = Path("/dev")) -> list[tuple[str, str]]:
    """Returns each kind of accelerator in this machine, with the extra that installs its JAX."""
    return [(kind, extra) for kind, files, extra in _ACCELERATORS if any(device_files.glob(files))]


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
    is_plain_start = sys.orig_argv[1:] == sys.argv  # and not by a debugger or a profiler
    may_tune = sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ
    if is_plain_start and may_tune and not accelerators():
        # After each small eigendecomposition, OpenBLAS's threads would spin on XLA's cores.
        settings = {"OPENBLAS_NUM_THREADS": "1", "GLIBC_TUNABLES": ":".join(_TUNABLES)}
        os.execve(sys.executable, [sys.executable, *sys.argv], settings | dict(os.environ))


def leave_accelerators_alone() -> None:
    """Keeps this process on the CPU, so that it takes no accelerator from one that trains."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def divide_cpu(most: int, batch_sizes: Iterable[int]) -> None:
    """Has JAX make up to `most` devices of the cores, unless their number is settled already."""
    import jax
    from jax._src import xla_bridge  # whether JAX has started has no public name

    is_chosen = jax.config.values["jax_num_cpu_devices"] >= 0
    is_chosen |= "device_count" in os.environ.get("XLA_FLAGS", "")
    if not (is_chosen or xla_bridge.backends_are_initialized()):
        common = math.gcd(*batch_sizes)
        count = max(n for n in range(1, min(most, len(cores())) + 1) if common % n == 0)
        jax.config.update("jax_num_cpu_devices", count)
