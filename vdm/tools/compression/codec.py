"""A trained model as a compressor."""

import concurrent.futures
import hashlib
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vdm.diffusion.schedules import require_one_gamma
from vdm.errors import UserError
from vdm.io.logs import progress
from vdm.legacy import compressed as legacy
from vdm.nets import kernels
from vdm.runtime import cost, devices, machine
from vdm.runtime.version import __version__
from vdm.tasks.protocols import WithDensity
from vdm.tasks.task import Variables, digest
from vdm.tools.compression import fitted, stream
from vdm.tools.compression.chain import Chain, Rounding
from vdm.tools.compression.container import Archive, Maker
from vdm.tools.compression.folders import ImageHeader, Levels
from vdm.tools.compression.stack import OutOfRangeError, noise

_HASH_LENGTH = 12


class Float64Network:
    """The network in float64 and with plain layers, so that machines agree to about 1e-12.

    Attributes:
      seconds, compile_seconds: The time that its calls have taken.
    """

    def __init__(
        self, task: WithDensity, variables: Variables, timesteps: int, batch_size: int = 1
    ) -> None:
        """`variables` are on the host."""
        self._shape, self._batch_size = task.source.image_shape, batch_size
        self._compiled: Any = None
        self.seconds = self.compile_seconds = 0.0

        def predict_noise(variables: Variables, z: jax.Array, gamma: jax.Array) -> jax.Array:
            return task.density(variables, {"images": z}, timesteps).predict_noise(z, gamma)

        def widened(x: np.ndarray) -> np.ndarray:
            return x.astype(np.float64) if x.dtype == np.float32 else x

        self._predict_noise = devices.on_one(predict_noise, is_tuned=True)
        with jax.enable_x64():
            # A TPU has no float64.
            platform = "cpu" if jax.default_backend() == "tpu" else None
            variables = jax.tree.map(widened, variables)
            self._variables = jax.device_put(variables, jax.local_devices(backend=platform)[0])
            self.density = task.density(variables, {"images": jnp.zeros(1)}, timesteps)
            require_one_gamma(self.density.schedule, "Compression")
            times = np.arange(self.density.steps + 1) / self.density.steps
            with jax.default_device(platform):
                schedule = self._compile(jax.jit(self.density.schedule), times)
                self.gammas = np.asarray(schedule(times).gamma)

    def __call__(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """Returns ε̂ for the values of whole windows, in a row."""
        # The last batch is filled up with windows from the start.
        shape = (self._batch_size, *self._shape)
        z = np.resize(values, (math.ceil(values.size / math.prod(shape)), *shape))
        gammas = np.full(self._batch_size, gamma, np.float64)
        if not self._compiled:
            with jax.enable_x64():
                self._compiled = self._compile(self._predict_noise, self._variables, z[0], gammas)

        def predicted(some: np.ndarray) -> np.ndarray:
            with jax.enable_x64():
                return np.asarray(self._compiled(self._variables, some, gammas))

        started = time.perf_counter()
        # A batch's products are too small to share among cores, so each core takes its own batch.
        with concurrent.futures.ThreadPoolExecutor(len(machine.cores())) as threads:
            eps = np.concatenate(list(threads.map(predicted, z)))
        self.seconds += time.perf_counter() - started
        return eps.ravel()[: values.size]

    def rounding(self, middles: list[list[int]]) -> Rounding:
        return Rounding(middles)

    def fingerprint(self, arrays: list[np.ndarray]) -> str:
        """Returns a hash of the bits that a decoder must share, of which there are none."""
        return ""

    def why_undecodable(self, made_on: str, here: str) -> str:
        return (
            "The file doesn't decode with this model. Give the same code and the same overrides of "
            "the model's keys as when it was compressed."
        )

    def _compile(self, function: Any, *arguments: Any) -> Callable[..., Any]:
        started = time.perf_counter()
        with kernels.traced_for("plain"):
            traced = function.trace(*arguments)
        narrow = {name for name in cost.dtypes(traced.jaxpr) if "float" in name} - {"float64"}
        if narrow:
            raise UserError(
                f"Your network or schedule computes partly in {min(narrow)}, so a file made with "
                "it wouldn't decode on other machines. Have it compute in the type of its input, "
                "or in that of a field named dtype."
            )
        with progress("Compiling"):
            compiled = traced.lower().compile()
        self.compile_seconds += time.perf_counter() - started
        return compiled


class Codec:
    """Compresses and decompresses pictures with one model.

    `network.seconds` and `coder_seconds` add up its work, without compiling.
    """

    def __init__(
        self,
        task: WithDensity,
        variables: Variables,
        timesteps: int,
        name: str,
        version: int,
        batch_size: int,
    ) -> None:
        """`variables` are on the host, `name` says which weights they are, and `version` is the
        file's format."""
        self.window, self._version = tuple(task.source.image_shape), version
        self.levels = Levels(task.source.levels, self.window[-1])
        self.network = (
            legacy.Float32Network(task, variables, timesteps)
            if legacy.is_old(version)
            else Float64Network(task, variables, timesteps, batch_size)
        )
        self.coder_seconds = 0.0
        self._timesteps, self._name, self._is_continuous = timesteps, name, not task.timesteps
        self._ends = (float(self.network.gammas[0]), float(self.network.gammas[-1]))
        if not legacy.has_tiles(version):
            self._ends = fitted.ends_for(self._ends, self.network.density.decoder)
        self._weights = digest(variables)[:_HASH_LENGTH]

    def compress(
        self, pictures: list[np.ndarray], layouts: list[ImageHeader]
    ) -> tuple[Archive, int]:
        """Returns the archive, and the bits by which the model's pieces made the stack grow."""
        try:
            model = (self.network, self.network.density.decoder, self._ends)
            errors = fitted.calibrate(*model, pictures, self.window) if self._is_continuous else []
            chain = self._chain(rounding := Rounding(), errors)
            coded, growth = self._timed(stream.encode, chain, pictures, self.window)
        except OutOfRangeError:
            raise UserError("The model's output is huge or not finite, so it can't code.") from None
        maker = self._maker(chain, coded.batches)
        facts = (maker, self._timesteps, layouts, _pixels_hash(pictures))
        return Archive(*facts, coded, rounding.middles, errors), growth

    def decompress(self, archive: Archive, title: str = "Decompressing") -> list[np.ndarray]:
        """Returns exactly the pictures that were compressed, or raises a `UserError`."""
        (weights, made_on), theirs = archive.maker.described, archive.maker
        if theirs.weights != self._weights:
            raise UserError(
                f"The file was made with another model: {weights}, of fingerprint "
                f"{theirs.weights}. This is {self._name}, of {self._weights}. Name the right one."
            )
        sizes, has_tiles = [x[1:3] for x in archive.layouts], legacy.has_tiles(self._version)
        coded_sizes = legacy.Tiles(sizes, self.window) if has_tiles else sizes
        try:
            archive.stream.pieces(coded_sizes, self.window)
        except OutOfRangeError:
            raise UserError(
                "The file is damaged, or was made with another data.image_size."
            ) from None
        chain = self._chain(self.network.rounding(archive.middles), archive.errors)
        ours = self._maker(chain, archive.stream.batches)
        if len(theirs.behaviour) != len(ours.behaviour) or not np.allclose(
            ours.behaviour, theirs.behaviour, 0.01, 0.01
        ):
            raise UserError(
                "The file was made with these weights in another model. Give the same overrides "
                "of the model's keys as when it was compressed."
            )
        differs = UserError(self.network.why_undecodable(made_on, ours.described[1]))
        if ours.arithmetic != theirs.arithmetic:
            raise differs
        try:
            found = self._timed(
                stream.decode, chain, archive.stream, coded_sizes, self.window, title
            )
        except OutOfRangeError:
            raise differs from None
        if _pixels_hash(found) != archive.pixels_hash:
            raise differs
        return legacy.Tiles(sizes, self.window).joined(found) if has_tiles else found

    def _chain(self, rounding: Any, stored_errors: list[int]) -> Chain:
        gammas, errors, density, kind = self.network.gammas, None, self.network.density, Chain
        if stored_errors:
            gammas, errors = fitted.fitted_steps(stored_errors, self._ends, density.steps)
            kind = Chain if legacy.has_tiles(self._version) else fitted.FittedChain
        model = (self.network, density.decoder, density.is_wide)
        return kind(gammas.tolist(), *model, rounding, errors)

    def _timed(self, work: Any, *arguments: Any) -> Any:
        def clock() -> float:
            return time.perf_counter() - self.network.seconds - self.network.compile_seconds

        started, result = clock(), work(*arguments)
        self.coder_seconds += clock() - started
        return result

    def _maker(self, chain: Chain, batches: list[int]) -> Maker:
        """Tries the network on fixed inputs, so that most differences show in seconds."""
        gammas, values = chain.gammas, math.prod(self.window)
        outputs = [
            self.network(noise(size * values) / 2**31 - 1, gammas[k])
            for size in (sorted({*batches}) if legacy.has_tiles(self._version) else [1])
            for k in (len(gammas) // 2, 0)
        ]
        figures = (gammas[0], gammas[-1], outputs[0].std(), self.network.density.is_wide)
        behaviour = [round(float(x), 3) for x in figures]
        arithmetic = self.network.fingerprint([np.array(gammas), *outputs])
        here = f"{devices.model_name()} with vdm {__version__} and jax {jax.__version__}"
        return Maker(self._weights, behaviour, arithmetic, [self._name, here])


def _pixels_hash(pictures: list[np.ndarray]) -> str:
    found = hashlib.sha256()
    for picture in pictures:
        found.update(picture.astype("<u2").tobytes())
    return found.hexdigest()[: 2 * _HASH_LENGTH]
