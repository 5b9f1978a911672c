"""Measurements of the devices and of the workdir, for checks and budgets. Every host makes them."""

import time
import uuid
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from vdm.data.source import Columns
from vdm.io import storage
from vdm.io.storage import AnyPath
from vdm.nets import kernels
from vdm.optim import loss_scale
from vdm.runs import checkpoints, restoring
from vdm.runs.checkpoints import Arrays
from vdm.runs.shards import HostPart
from vdm.runtime import cost, devices, hosts
from vdm.tasks.task import Batch, Variables
from vdm.training.dispatcher import Dispatcher
from vdm.training.step import TrainState, TrainStep

_WEIGHT_NOISE, _LOG2_SCALE = 0.3, 8
_MOST_REDUCED_VALUES = 2**26
_SECONDS_OF_STEPS = 3


def timed_steps(dispatcher: Dispatcher) -> tuple[float, float]:
    """Takes steps for a few seconds, and returns their number and their time."""
    dispatcher.advance(1)  # The first call also loads the program.
    dispatcher.wait()
    dispatcher.take_timings()
    warm = dispatcher.seconds
    while True:
        is_short = dispatcher.seconds - warm < _SECONDS_OF_STEPS
        goes_on, fewest = hosts.maximum([is_short, -dispatcher.steps_per_call])
        if not goes_on:
            steps, seconds, _ = dispatcher.take_timings()
            return steps, seconds
        dispatcher.advance(-fewest)
        dispatcher.wait()


def against_the_cpu(
    step: TrainStep, exact: TrainStep, variables: Variables, batch: Columns, deterministic: bool
) -> dict[str, float]:
    """Returns the largest relative errors of any device's loss and gradient for one small batch.

    `exact` is the step in float32, which the CPU computes. `variables` are on the host.
    """
    variables = variables.replace(params=_disturbed(variables.params))
    cpu = jax.local_devices(backend="cpu")[0]
    # Where the devices are CPUs themselves, the plain layers are the independent way.
    with kernels.traced_for("plain" if devices.is_cpu() else "cpu"), jax.default_device(cpu):
        on_the_cpu = jax.jit(_loss_and_gradient(exact), compiler_options=devices.LITTLE_EFFORT)
        expected = jax.device_get(on_the_cpu(variables, batch))

    def errors(shared: Any, _: Any) -> jax.Array:
        variables, batch, expected = shared
        pairs = zip(_loss_and_gradient(step)(variables, batch), expected, strict=True)
        norm = optax.tree.norm
        return jnp.array([[norm(optax.tree.sub(x, y)) / (norm(y) + 1e-30) for x, y in pairs]])

    one_each = devices.scatter(np.zeros(devices.local_count(), np.float32))
    shared = devices.replicate((variables, batch, expected))
    loss, gradient = hosts.fetch(devices.Parallel(errors, deterministic)(shared, one_each)).T
    return {
        "loss": float(expected[0]),
        "loss_error": float(loss.max()),
        "gradient_error": float(gradient.max()),
        "worst_device": int(gradient.argmax()),
    }


def _disturbed(params: Any) -> Any:
    """Layers that start at zero would hide the gradients of all before them."""
    random = np.random.default_rng(0)

    def one(x: np.ndarray) -> np.ndarray:
        if x.any() or x.ndim < 2:
            return x
        fan_in = x.size / x.shape[-1]
        return random.normal(0, _WEIGHT_NOISE / np.sqrt(fan_in), x.shape).astype(x.dtype)

    return jax.tree.map(one, params)


def _loss_and_gradient(step: TrainStep) -> Callable[[Variables, Batch], tuple[Any, Any]]:
    def compute(variables: Variables, batch: Batch) -> tuple[Any, Any]:
        state: TrainState = step.initial_state(variables)
        # float16's first scale is meant to overflow, and a step would be skipped for it.
        state = state.replace(loss_scale=optax.tree.full_like(state.loss_scale, _LOG2_SCALE))
        sums = step.sums(state, batch, 0, remat=False)
        scale = loss_scale.factor(state.loss_scale, step.batch_size)
        loss = sums.metrics[step.task.loss_name]
        return loss.total / loss.count, optax.tree.scale(1 / scale, sums.grads)

    return compute


def all_reduce(values: int) -> dict[str, Any]:
    """Adds up to that many values over all devices, and times it."""
    size, count = min(values, _MOST_REDUCED_VALUES), devices.count()

    def add(_: Any, own: jax.Array) -> jax.Array:
        total = jax.lax.psum(jax.lax.optimization_barrier(jnp.full(size, own[0])), devices.AXES)
        return jnp.all(total == count * (count + 1) / 2)[None]

    numbers = devices.scatter(np.arange(1, count + 1, dtype=np.float32)[hosts.part(count)])
    parallel = devices.Parallel(add)
    is_right = bool(hosts.fetch(parallel((), numbers)).all())
    taken = min(seconds(lambda: parallel((), numbers)) for _ in range(3))
    return {"is_right": is_right, "bytes": 4 * size, "seconds": taken}


def save_and_restore(workdir: AnyPath, arrays: Arrays, config: Any, spans_hosts: bool) -> Any:
    """Writes a checkpoint into a hidden folder of the workdir, reads it back, and removes it."""
    folder = workdir / hosts.broadcast(f".check-{uuid.uuid4().hex}")
    wanted = {
        path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        for path, x in arrays.items()
    }
    started, part = time.perf_counter(), HostPart.of(arrays)
    try:
        has_own = spans_hosts and not hosts.is_process_0()
        own = hosts.on_each(lambda: part.write_shards(folder) if has_own else {})
        others = {name: x for listing in hosts.gather(own) for name, x in listing.items()}
        facts = (np.zeros(0), {"config": config}, lambda: others)
        hosts.from_process_0(lambda: checkpoints.write(folder, part, *facts))
        saved = time.perf_counter()
        restored = jax.block_until_ready(restoring.restore(folder, wanted))
        restore_seconds = time.perf_counter() - saved
    finally:
        if hosts.is_process_0():
            storage.remove_dir(folder)
    is_same = all(path in restored and _same_bits(x, restored[path]) for path, x in arrays.items())
    return {
        "is_same": not hosts.maximum([not is_same])[0],
        "bytes": cost.tree_bytes(arrays),
        "save_seconds": saved - started,
        "restore_seconds": restore_seconds,
    }


def _same_bits(first: jax.Array, second: jax.Array) -> bool:
    pairs = zip(first.addressable_shards, second.addressable_shards, strict=True)
    return all(np.asarray(x.data).tobytes() == np.asarray(y.data).tobytes() for x, y in pairs)


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - started
