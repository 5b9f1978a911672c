"""A trained model as a compressor."""

import hashlib
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import vdm
from vdm.compression import stream
from vdm.compression.chain import Chain
from vdm.compression.container import Archive, Maker
from vdm.compression.stack import OutOfRangeError, noise
from vdm.compression.tiling import Layout, Tiling
from vdm.errors import UserError
from vdm.tasks.likelihood import WithDensity
from vdm.tasks.task import Variables, digest
from vdm.training import devices

_HASH_LENGTH = 12


class Codec:
    """`network_seconds` and `coder_seconds` add up its work, without compiling."""

    def __init__(self, task: WithDensity, variables: Variables, timesteps: int, name: str) -> None:
        """`variables` are on the host. `name` says which weights they are."""
        self.tiling = Tiling(task.source.image_shape, task.source.levels)
        self._timesteps, self._name = timesteps, name
        self._weights = digest(variables)[:_HASH_LENGTH]
        self._variables = jax.device_put(variables)
        self.network_seconds = self.coder_seconds = self._compile_seconds = 0.0

        def predict_noise(variables: Variables, z: jax.Array, gamma: jax.Array) -> jax.Array:
            return task.density(variables, {"images": z}, timesteps).predict_noise(z, gamma)

        density = task.density(variables, {"images": jnp.zeros(1)}, timesteps)
        times = np.arange(density.steps + 1, dtype=np.float32) / density.steps
        gammas = jax.jit(density.schedule)(times).gamma.tolist()
        self._is_wide = density.is_wide
        self._network = devices.on_one(predict_noise)
        self._compiled: dict[int, Any] = {}
        self._chain = Chain(gammas, self._predict_noise, density.decoder, density.is_wide)

    def compress(
        self, tiles: np.ndarray, layouts: list[Layout], largest_batch: int
    ) -> tuple[Archive, int]:
        """With the bits by which the model's tiles made the stack grow."""
        try:
            coded, growth = self._timed(stream.encode, tiles, largest_batch)
        except OutOfRangeError:
            raise UserError("The model's output is huge or not finite, so it can't code.") from None
        maker = self._maker(coded.batches)
        return Archive(maker, self._timesteps, layouts, _pixels_hash(tiles), coded), growth

    def decompress(self, archive: Archive, title: str = "Decompressing") -> np.ndarray:
        """The very tiles that were compressed, or a `UserError`."""
        (weights, machine), theirs = archive.maker.described, archive.maker
        if theirs.weights != self._weights:
            raise UserError(
                f"The file was made with another model: {weights}, of fingerprint "
                f"{theirs.weights}. This is {self._name}, of {self._weights}. Name the right one, "
                "as RUN@STEP if its run has gone on."
            )
        count, values = sum(map(self.tiling.count, archive.layouts)), math.prod(self.tiling.shape)
        if count != archive.stream.tiles or not archive.stream.can_pay_for_batches(values):
            raise UserError("The file is damaged, or was made with another data.image_size.")
        ours = self._maker(archive.stream.batches)
        if len(theirs.behaviour) != len(ours.behaviour) or not np.allclose(
            ours.behaviour, theirs.behaviour, 0.01, 0.01
        ):
            raise UserError(
                "The file was made with these weights in another model. Give the same overrides "
                "of the model's keys as when it was compressed."
            )
        differs = UserError(
            "The model computes other bits here than where the file was made, so it can't be "
            f"decoded. That was on {machine}, and this is {ours.described[1]}. Decompress it on "
            "the same kind of machine, with the same versions and overrides."
        )
        if ours.arithmetic != theirs.arithmetic:
            raise differs
        try:
            tiles = self._timed(stream.decode, archive.stream, self.tiling.shape, title)
        except OutOfRangeError:
            raise differs from None
        if _pixels_hash(tiles) != archive.pixels_hash:
            raise differs
        return tiles

    def _predict_noise(self, values: np.ndarray, gamma: float) -> np.ndarray:
        started = time.perf_counter()
        z = values.astype(np.float32).reshape(-1, *self.tiling.shape)
        arguments = (self._variables, z, np.full(len(z), gamma, np.float32))
        if len(z) not in self._compiled:
            self._compiled[len(z)] = self._network.lower(*arguments).compile()
            self._compile_seconds += time.perf_counter() - started
            started = time.perf_counter()
        eps = np.asarray(self._compiled[len(z)](*arguments))
        self.network_seconds += time.perf_counter() - started
        return eps.ravel().astype(np.float64)

    def _timed(self, work: Any, *arguments: Any) -> Any:
        def clock() -> float:
            return time.perf_counter() - self.network_seconds - self._compile_seconds

        started, result = clock(), work(self._chain, *arguments)
        self.coder_seconds += clock() - started
        return result

    def _maker(self, batches: list[int]) -> Maker:
        """Tries the network at each size of batch, so that most differences show in seconds."""
        gammas, values = self._chain.gammas, math.prod(self.tiling.shape)
        outputs = [
            self._predict_noise(noise(size * values) / 2**31 - 1, gammas[k])
            for size in sorted({*batches})
            for k in (len(gammas) // 2, 0)
        ]
        behaviour = [
            round(float(x), 3) for x in (gammas[0], gammas[-1], outputs[0].std(), self._is_wide)
        ]
        arithmetic = digest([np.array(gammas), *outputs])[:_HASH_LENGTH]
        machine = f"{devices.model_name()} with vdm {vdm.__version__} and jax {jax.__version__}"
        return Maker(self._weights, behaviour, arithmetic, [self._name, machine])


def _pixels_hash(tiles: np.ndarray) -> str:
    return hashlib.sha256(tiles.astype("<u2").tobytes()).hexdigest()[: 2 * _HASH_LENGTH]
