"""Data parallelism: runs a function on every device, and moves arrays to and from the devices.

Arrays on the devices have a leading axis, with one entry for each device of every host.
"""

import collections
import functools
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vdm.errors import MachineError, UserError
from vdm.io.logs import log
from vdm.io.progress import progress
from vdm.runtime import hosts, machine

_AXIS = "batch"
# By default XLA drops optimization barriers on a CPU before it fuses, and uses 256-bit vectors.
_FOR_CPU = {"xla_disable_hlo_passes": "cse_barrier_expander", "xla_cpu_prefer_vector_width": 512}
_DETERMINISTIC = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}


def count() -> int:
    return jax.device_count()


def local_count() -> int:
    return jax.local_device_count()


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def describe() -> str:
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    on_hosts = f" on {hosts.count()} hosts" if hosts.count() > 1 else ""
    return ", ".join(f"{number} × {kind}" for kind, number in kinds.items()) + on_hosts


def model_name() -> str:
    """Returns the model name of the first accelerator, or of the processor."""
    return machine.processor() if is_cpu() else jax.local_devices()[0].device_kind


def announce(device_files: Path = Path("/dev")) -> None:
    """Logs the devices, as a warning if the machine has an accelerator that isn't among them."""
    line = f"Devices: {describe()} (JAX {jax.__version__})"
    for accelerator, extra in machine.accelerators(device_files) if is_cpu() else ():
        log.warning(
            f"{line}, but this machine has {accelerator}, which is unused. Install JAX for it with "
            f"`pip install '.[{extra}]'` in the checkout, and leave JAX_PLATFORMS unset."
        )
        return
    log.info(line)


def share(batch_size: int, key: str) -> int:
    """Returns each device's part of a global batch size."""
    if batch_size % count():
        raise UserError(
            f"{key} is {batch_size}, which doesn't divide among {count()} devices. Use a multiple "
            f"of {count()}, such as {batch_size + -batch_size % count()}."
        )
    return batch_size // count()


def compiler_options(deterministic: bool) -> dict[str, Any]:
    return {**(_FOR_CPU if is_cpu() else {}), **(_DETERMINISTIC if deterministic else {})}


class Parallel:
    """A function that runs on every device, each with its own entry of every argument.

    It is compiled once, by `compile` or by the first call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        donate: tuple[int, ...] = (),
        deterministic: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        def on_one_device(*arguments: Any) -> Any:
            result = function(*jax.tree.map(lambda x: x[0], arguments))
            return jax.tree.map(lambda x: x[None], result)

        sharding = _sharding()
        mesh, spec = sharding.mesh, sharding.spec
        mapped = jax.shard_map(
            on_one_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        self._jitted = jax.jit(mapped, out_shardings=sharding, donate_argnums=donate)
        self._options = compiler_options(deterministic) | dict(options or {})
        self._compiled: Any = None
        self._by_jaxpr: dict[Any, Any] = {}
        self._compiling = threading.Lock()

    def jaxpr(self, *shapes: Any) -> Any:
        """Traces it for one device's arguments. Compiling for the same shapes reuses the trace."""
        traced = self._jitted.trace(*on_all_devices(shapes)).jaxpr
        return next(x.params["jaxpr"] for x in traced.eqns if x.primitive.name == "shard_map")

    def compile_ahead(self, *shapes: Any) -> None:
        """Spares a first call with these shapes on each device its wait. Any thread may do that."""
        self._executable(*on_all_devices(shapes))

    def compile(self, *arguments: Any) -> None:
        with progress("Compiling"):
            self._compiled = self._executable(*arguments)

    def _executable(self, *arguments: Any) -> Any:
        with self._compiling:
            traced = self._jitted.trace(*arguments)
            if traced.jaxpr not in self._by_jaxpr:
                self._by_jaxpr[traced.jaxpr] = traced.lower().compile(self._options or None)
            return self._by_jaxpr[traced.jaxpr]

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled is None:
            self.compile(*arguments)
        return self._compiled(*arguments)


def on_all_devices(shapes: Any) -> Any:
    """Returns the shapes that `replicate` would give."""

    def stacked(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count(), *x.shape), x.dtype, sharding=_sharding())

    return jax.tree.map(stacked, shapes)


def for_one_call(function: Callable[..., Any]) -> Any:
    """Compiles with little effort. For a CPU, optimising would take far longer than the call."""
    return jax.jit(
        function, compiler_options={"xla_backend_optimization_level": 0} if is_cpu() else None
    )


def on_one(function: Callable[..., Any], is_tuned: bool) -> Any:
    """Compiles for this host's first device, with kernels that give the same bits every time.

    Unless `is_tuned`, those are the bits that XLA's own settings give on a CPU.
    """
    return jax.jit(
        function, compiler_options=compiler_options(True) if is_tuned else _DETERMINISTIC
    )


def index() -> jax.Array:
    """Inside `Parallel`: this device's number."""
    return jax.lax.axis_index(_AXIS)


def add_over_devices(tree: Any) -> Any:
    """Inside `Parallel`: the sum over all devices."""
    return jax.lax.psum(tree, _AXIS)


def put(tree: Any) -> Any:
    """Host arrays with an entry for each of this host's devices, each entry on its device."""
    if hosts.count() == 1:
        return jax.device_put(tree, _sharding())
    return jax.tree.map(
        functools.partial(jax.make_array_from_process_local_data, _sharding()), tree
    )


def replicate(tree: Any) -> Any:
    # Real copies: on the CPU a device may adopt the host's memory, and donation would overwrite it.
    return put(jax.tree.map(lambda x: np.repeat(np.asarray(x)[None], local_count(), axis=0), tree))


def scatter(batch: Any) -> Any:
    """This host's part of a batch, cut into consecutive pieces, one on each of its devices."""
    return put(jax.tree.map(lambda x: x.reshape(local_count(), -1, *x.shape[1:]), batch))


def gather(tree: Any) -> Any:
    """The inverse of `scatter`: the whole batch, on every host."""
    return jax.tree.map(lambda x: np.concatenate(x), hosts.fetch(tree))


def first(tree: Any) -> Any:
    """A host copy of the first device's entry, which outlives the donation of `tree`."""
    # x[0] would compile and run a gather.
    shards = jax.device_get(jax.tree.map(lambda x: x.addressable_shards[0].data, tree))
    return jax.tree.map(lambda x: np.array(x[0]), shards)


class ReplicaCheck:
    """Checks that every device holds the same state. A faulty chip or link shows up here."""

    def __init__(self) -> None:
        self._checksums = Parallel(lambda state: _checksum(state)[None])

    def __call__(self, state: Any, step: int) -> None:
        if count() == 1:
            return
        checksums = gather(self._checksums(state))
        values, counts = np.unique(checksums, return_counts=True)
        if len(values) > 1:
            odd = np.flatnonzero(checksums != values[counts.argmax()]).tolist()
            raise MachineError(
                f"At step {step} the devices no longer hold the same weights: those numbered {odd} "
                "differ from the rest, which points to faulty hardware. This state wasn't saved. "
                "The same command carries on from the last checkpoint."
            )


def _checksum(tree: Any) -> jax.Array:
    """Returns a number that changes if any bit of `tree` does."""
    total = jnp.uint32(0)
    for x in jax.tree.leaves(tree):
        x = x.astype(jnp.uint8) if x.dtype == bool else x
        bits = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
        total = 31 * total + bits.sum(dtype=jnp.uint32)
    return total


def connect() -> None:
    """Opens the links between hosts. On the CPU that fails unless all arrive within 30 s, which
    they may not once each has read its data and compiled."""
    if hosts.count() > 1:
        hosts.broadcast(hosts.maximum([0]))
        gather(Parallel(add_over_devices)(replicate(np.zeros(1, np.float32))))


@functools.cache
def _sharding() -> NamedSharding:
    """Shards the first axis over all devices, with each host's devices side by side."""
    by_host = sorted(jax.devices(), key=lambda device: device.process_index)
    return NamedSharding(Mesh(np.array(by_host), (_AXIS,)), PartitionSpec(_AXIS))
