"""What it takes to decode a compressed file of format 1 or 2, which both hold blind tiles.

Format 1 rounds nothing, so it decodes only if the model's float32 output is bit for bit what it
was. Even a mathematically equal change can break that. So this file has its own copy of that
release's forward pass for the variational task, and the copy must never change.
"""

import hashlib
import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import fft

from vdm.runtime import devices
from vdm.tasks.protocols import WithDensity
from vdm.tasks.task import Tree, Variables
from vdm.tasks.variational.task import VariationalTask

_HIGHEST = jax.lax.Precision.HIGHEST


def is_old(version: int) -> bool:
    return version < 2


def has_tiles(version: int) -> bool:
    return version < 3


class Tiles(Sequence[Any]):
    """The sizes of the tiles that pictures were cut into, row by row. The last ones were filled up.

    It is no list, since a damaged header may ask for any number of them.
    """

    def __init__(self, sizes: Sequence[Sequence[int]], shape: Sequence[int]) -> None:
        self._sizes, self._shape = sizes, shape
        self._grids = [(-(-height // shape[0]), -(-width // shape[1])) for height, width in sizes]
        self._count = min(sum(map(math.prod, self._grids)), sys.maxsize)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        range(self._count)[number]  # This ends an iteration.
        return self._shape[:2]

    def joined(self, tiles: Sequence[np.ndarray]) -> list[np.ndarray]:
        rest, pictures = iter(tiles), []
        for (height, width), (rows, columns) in zip(self._sizes, self._grids, strict=True):
            shelves = [np.hstack([next(rest) for _ in range(columns)]) for _ in range(rows)]
            pictures.append(np.vstack(shelves)[:height, :width])
        return pictures


def upgraded_header(fields: Any) -> list[Any]:
    """Format 1 lists no rounded values, and has no calibration."""
    return [*fields, []]


class Unrounded:
    """Stands in for the coder's `Rounding`."""

    exp, expm1 = staticmethod(math.exp), staticmethod(math.expm1)

    def __call__(self, values: np.ndarray, spacing: float, call: int) -> np.ndarray:
        return values

    def weights(self, weights: np.ndarray, call: int) -> np.ndarray:
        return weights


class Float32Network:
    """Stands in for the coder's `Float64Network`. Its `seconds` include compiling.

    A denoising model, and a network of the user's, run as today's code has them.
    """

    def __init__(self, task: WithDensity, variables: Variables, timesteps: int) -> None:
        def predict_noise(variables: Variables, z: jax.Array, gamma: jax.Array) -> jax.Array:
            if isinstance(task, VariationalTask):
                return _predict_noise(task, variables, z, gamma)
            return task.density(variables, {"images": z}, timesteps).predict_noise(z, gamma)

        self._shape, self._variables = task.source.image_shape, jax.device_put(variables)
        self._predict_noise = devices.on_one(predict_noise)
        self.seconds = self.compile_seconds = 0.0
        self.density = task.density(variables, {"images": jnp.zeros(1)}, timesteps)
        times = np.arange(self.density.steps + 1, dtype=np.float32) / self.density.steps
        self.gammas = np.asarray(jax.jit(self.density.schedule)(times).gamma)

    def __call__(self, values: np.ndarray, gamma: float) -> np.ndarray:
        started, z = time.perf_counter(), values.astype(np.float32).reshape(-1, *self._shape)
        eps = self._predict_noise(self._variables, z, np.full(len(z), gamma, np.float32))
        eps = np.asarray(eps, np.float64)
        self.seconds += time.perf_counter() - started
        return eps.ravel()

    def rounding(self, middles: list[list[int]]) -> Unrounded:
        return Unrounded()

    def fingerprint(self, arrays: list[np.ndarray]) -> str:
        return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()[:12]

    def why_undecodable(self, made_on: str, here: str) -> str:
        return (
            "The model computes other bits here than where this file of format 1 was made, so it "
            f"can't be decoded. That was on {made_on}, and this is {here}. Decompress it on the "
            "same kind of machine, with the same versions and overrides."
        )


def _predict_noise(
    task: VariationalTask, variables: Variables, z: jax.Array, gamma: jax.Array
) -> jax.Array:
    model, predictor = task.config.model, task.predictor
    params, ends = variables.params.get("score_model", {}), (model.gamma_min, model.gamma_max)
    is_v, is_ours = model.prediction == "v", model.network in ("unet", "gated")
    inputs, conditioning = z, jnp.zeros(len(z))

    if is_ours or not predictor.is_bare:
        frequencies = model.fourier_frequencies if model.with_fourier_features else ()
        angles = z[..., None] * (2 * math.pi * jnp.array(frequencies))
        angles = angles.reshape(*z.shape[:-1], z.shape[-1] * len(frequencies))
        inputs = jnp.concatenate([z, jnp.sin(angles), jnp.cos(angles)], axis=-1)
    if predictor.has_start:
        y = jnp.moveaxis(z, -1, 1) / _alpha(gamma)
        guess, room, features, summary = _linear_start(variables, y, gamma, ends)
        waves = jnp.moveaxis(inputs, -1, 1)[:, z.shape[-1] :]
        inputs = jnp.moveaxis(jnp.concatenate([features, waves], axis=1), 1, -1)
        conditioning = jnp.column_stack([conditioning, summary]) if is_ours else conditioning

    with jax.default_matmul_precision(model.matmul_precision):
        if is_ours:
            network = _unet if model.network == "unet" else _gated
            output = network(params, inputs, gamma, conditioning, ends)
        else:
            output = predictor.network.apply({"params": params}, inputs, gamma, conditioning, False)
    if predictor.is_bare and not is_v:
        return z + output if is_ours else output

    # α is computed anew, since XLA divides by a root differently if nothing else reads it.
    planes, alpha, sigma = jnp.moveaxis(z, -1, 1), _alpha(gamma), _alpha(-gamma)
    correction, log_odds = jnp.split(jnp.moveaxis(output, -1, 1), [z.shape[-1]], axis=1)
    if predictor.has_start:
        eps = guess + (alpha if is_v else room) * correction
        eps = _mix_channels(eps, variables.stats["spectrum"]["colours"].T)
    else:
        eps = sigma * planes + (alpha if is_v else 1) * correction
    if predictor.has_grid:
        y, deviation = planes / alpha, sigma / alpha
        variance = deviation**2 * jax.nn.sigmoid(2 * log_odds + 2)
        eps = (y - _posterior_mean(y - deviation * eps, variance, model.vocab_size)) / deviation
    return jnp.moveaxis(eps, 1, -1)


def _alpha(gamma: jax.Array) -> jax.Array:
    return jnp.sqrt(jax.nn.sigmoid(-gamma))[:, None, None, None]


def _posterior_mean(mean: jax.Array, variance: jax.Array, count: int) -> jax.Array:
    mean, variance = (mean + 1) * count / 2 - 0.5, variance * (count / 2) ** 2
    inside = jnp.clip(mean, 0, count - 1)
    nearest, precision = jnp.round(inside), 1 / (variance + 1e-4)
    total, pull = jnp.ones(()), jnp.zeros(())
    for step in (-2, -1, 1, 2):
        exists = (nearest + step >= 0) & (nearest + step < count)
        exponent = step * (mean - nearest - step / 2) * precision
        weight = jnp.exp(jnp.where(exists, exponent, -jnp.inf))
        total, pull = total + weight, pull + step * weight
    return 2 * (jnp.where(variance < 0.35, nearest + pull / total, inside) + 0.5) / count - 1


def _dense(params: Tree, x: jax.Array, precision: Any = None) -> jax.Array:
    y = jnp.tensordot(x, params["kernel"], axes=1, precision=precision)
    return y + params["bias"] if "bias" in params else y


def _code(params: Tree, parts: list[jax.Array], precision: Any = None) -> jax.Array:
    h = jax.nn.swish(_dense(params["dense0"], jnp.column_stack(parts), precision))
    return jax.nn.swish(_dense(params["dense1"], h, precision))


def _gamma_features(gamma: jax.Array, low: float, high: float) -> jax.Array:
    angles = ((gamma - low) / (high - low))[:, None] * jnp.array([1.5, 3, 6, 12])
    return jnp.hstack([jnp.sin(angles), jnp.cos(angles)])


def _linear_start(variables: Variables, y: jax.Array, gamma: jax.Array, ends: Any) -> Any:
    params, spectrum = variables.params["linear_start"], variables.stats["spectrum"]
    noise = jnp.exp(gamma)[:, None, None, None]
    centred, power = y - spectrum["mean"][:, None, None], spectrum["power"]
    coefficients = _dct(_mix_channels(centred, spectrum["colours"]))

    bands = np.kron(*map(_bands, y.shape[2:]))
    observed = (coefficients**2 / (power + noise)).reshape(*y.shape[:2], -1)
    by_band = jnp.matmul(observed, bands / bands.sum(axis=0), precision=_HIGHEST)
    summary = jnp.log(by_band + 1e-3).reshape(len(y), -1) / 2
    code = _code(params, [_gamma_features(gamma, *ends), summary], _HIGHEST)
    gains = _dense(params["gains"], code, _HIGHEST).reshape(by_band.shape)
    gains = jnp.matmul(gains, bands.T, precision=_HIGHEST)
    total = power * jnp.exp(12 * jnp.tanh(gains / 6)).reshape(y.shape) + noise

    eps = _dct(coefficients * jnp.sqrt(noise) / total, inverse=True)
    whitened = _dct(coefficients * jax.lax.rsqrt(total), inverse=True)
    known, unknown = (
        jnp.mean(part / (power + noise), axis=(1, 2, 3), keepdims=True) for part in (noise, power)
    )
    scaled = centred * jax.lax.rsqrt(power.mean() + noise)
    features = jnp.concatenate([whitened, eps * jax.lax.rsqrt(known), scaled], axis=1)
    return eps, jnp.sqrt(known * unknown), features, summary


def _bands(size: int) -> np.ndarray:
    knots = min(4, size)
    place = np.linspace(0, 1, size, dtype=np.float32) ** 0.7 * (knots - 1)
    return np.maximum(1 - np.abs(place[:, None] - np.arange(knots, dtype=np.float32)), 0)


def _dct(planes: jax.Array, inverse: bool = False) -> jax.Array:
    for _ in range(2):
        matrix = fft.dct(np.eye(planes.shape[-1], dtype=np.float32), norm="ortho", axis=0)
        planes = jnp.matmul(planes, matrix if inverse else matrix.T, precision=_HIGHEST).mT
    return planes


def _mix_channels(planes: jax.Array, matrix: jax.Array) -> jax.Array:
    terms = [planes[:, i, None] * row[:, None, None] for i, row in enumerate(matrix)]
    return sum(terms[1:], terms[0])


def _gated(params: Tree, x: jax.Array, gamma: jax.Array, given: jax.Array, ends: Any) -> jax.Array:
    (count, rows, columns, _), (low, high) = x.shape, ends
    code = _code(params, [_gamma_features(gamma, low, high), given])
    code = jnp.column_stack([code, jnp.ones_like(gamma)])
    left = jnp.clip((high - gamma) / (high - low), 0, 1)
    waves = 0.7 * jnp.cos(jnp.pi * left[:, None] ** 2 * jnp.arange(len(params["first"]["kernels"])))
    blend = (waves + jnp.tanh(_dense(params["blend"], code))).at[:, 0].set(1)

    def layer(own: Tree, h: jax.Array, taps: int = 1) -> jax.Array:
        kernel = jnp.tensordot(blend, own["kernels"], axes=1)
        if "gains" not in own:
            return kernel @ h
        gains, shifts = code @ own["gains"], code @ own["shifts"]
        return (kernel * (1 + jnp.tile(gains[:, None], taps))) @ h + shifts[..., None]

    def normalised(h: jax.Array) -> jax.Array:
        return h * jax.lax.rsqrt(jnp.square(h).mean(axis=1, keepdims=True) + 1e-4)

    def shifted(h: jax.Array, by: int, along_rows: bool) -> jax.Array:
        places = by if along_rows else by * columns
        moved = jax.lax.pad(h, jnp.zeros(()), [(0, 0, 0), (0, 0, 0), (places, -places, 0)])
        source = np.arange(rows * columns) % columns - by
        return moved * np.float32((source >= 0) & (source < columns)) if along_rows else moved

    x = layer(params["first"], x.reshape(count, rows * columns, -1).mT)
    for i in range(sum(name.startswith("block_") for name in params)):
        block, h, is_even = params[f"block_{i}"], normalised(x), i % 2 == 0
        h = jnp.concatenate([shifted(h, -1, is_even), h, shifted(h, 1, is_even)], axis=1)
        value, gate = jnp.split(layer(block["read"], h, taps=3), 2, axis=1)
        before, own, after = jnp.split(layer(block["write"], value * gate), 3, axis=1)
        x += shifted(before, 1, not is_even) + own + shifted(after, -1, not is_even)
    return layer(params["last"], normalised(x)).mT.reshape(count, rows, columns, -1)


def _unet(params: Tree, x: jax.Array, gamma: jax.Array, given: jax.Array, ends: Any) -> jax.Array:
    (low, high), width = ends, len(params["conv_in"]["bias"])
    t = 1000 * (gamma - low) / (high - low)
    angles = t[:, None] * 10_000.0 ** -jnp.linspace(0, 1, width // 2)
    code = _code(params, [jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1), given])

    def stage(x: jax.Array, own: Any) -> tuple[jax.Array, jax.Array]:
        block, attention, skip = own
        x = x if skip is None else jnp.concatenate([x, skip], axis=-1)
        h = _conv(block["conv1"], jax.nn.swish(_norm(block["GroupNorm_0"], x)))
        h += _dense(block["cond_proj"], code)[:, None, None]
        h = _conv(block["conv2"], jax.nn.swish(_norm(block["GroupNorm_1"], h)))
        x = (x if skip is None else _dense(block["nin_shortcut"], x)) + h
        if attention:
            pixels = _norm(attention["GroupNorm_0"], x).reshape(len(x), -1, width)
            h = _attend(*(_dense(attention[name], pixels) for name in "qkv"))
            x += _dense(attention["proj_out"], h).reshape(x.shape)
        return x, x

    def stages(path: str, x: jax.Array, skips: list[Any], first: int = 0) -> tuple[Any, list[Any]]:
        each = [
            (params[f"{path}.block_{i}"], params.get(f"{path}.attn_{i}"), skip)
            for i, skip in enumerate(skips, first)
        ]
        if len(each) >= 5 and (not devices.is_cpu() or _suits_winograd(x, width)):
            x, stacked = jax.lax.scan(stage, x, jax.tree.map(lambda *x: jnp.stack(x), *each))
            return x, list(jnp.unstack(stacked))
        outputs = []
        for own in each:
            x, _ = stage(x, own)
            outputs.append(x)
        return x, outputs

    depth = sum(name.startswith("down.block_") for name in params)
    start = _conv(params["conv_in"], x)
    x, skips = stages("down", start, [None] * depth)
    x, _ = stages("mid", x, [None, None], first=1)
    x, _ = stages("up", x, [*reversed(skips), start])
    return _conv(params["conv_out"], jax.nn.swish(_norm(params["GroupNorm_0"], x)))


def _norm(params: Tree, x: jax.Array) -> jax.Array:
    channels = x.shape[-1]
    fitting = [n for n in range(1, min(32, channels // 2) + 1) if channels % n == 0]
    groups = 32 if channels % 32 == 0 else max(fitting)

    def group_mean(x: jax.Array) -> jax.Array:
        x = x.mean(axis=(1, 2), keepdims=True)
        if devices.is_cpu():
            group = np.arange(channels) // (channels // groups)
            return x @ np.float32((group[:, None] == group) * groups / channels)
        grouped = x.reshape(len(x), groups, -1)
        return jnp.broadcast_to(grouped.mean(-1, keepdims=True), grouped.shape).reshape(x.shape)

    mean, square = group_mean(x), group_mean(x * x)
    inverse = jax.lax.rsqrt(jnp.maximum(square - mean**2, 0) + 1e-6)
    return (x - mean) * (inverse * params["scale"]) + params["bias"]


def _attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    def one(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        logits = q @ k.T
        weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
        return weights @ v / weights.sum(axis=-1, keepdims=True)

    q = q / math.sqrt(q.shape[-1])
    if devices.is_cpu():
        return jax.lax.map(lambda x: one(*x), (q, k, v))
    return jax.nn.softmax(jnp.einsum("nqc,nkc->nqk", q, k)) @ v


def _suits_winograd(x: jax.Array, channels: int) -> bool:
    return devices.is_cpu() and channels >= 32 and x.shape[1] * x.shape[2] >= 256


def _conv(params: Tree, x: jax.Array) -> jax.Array:
    kernel, (_, height, width, _) = params["kernel"], x.shape
    if _suits_winograd(x, min(kernel.shape[2:])):
        x = jnp.pad(x, ((0, 0), (0, -height % 4), (0, -width % 4), (0, 0)))
        return _winograd(x, kernel)[:, :height, :width] + params["bias"]
    layout = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
    return y + params["bias"]


def _winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander((0, 1, -1, 2, -0.5), terms, True), np.eye(terms)[-1]])

    def mixed(matrix: np.ndarray, parts: Any, axis: int) -> jax.Array:
        rows = [sum(float(a) * x for a, x in zip(row, parts, strict=True) if a) for row in matrix]
        return jax.lax.optimization_barrier(jnp.stack(rows, axis))

    count, height, width, channels = x.shape
    x = jax.lax.optimization_barrier(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))))
    for length in (width, height):
        parts = [jax.lax.slice_in_dim(x, i, i + length - 3, 4, axis=2) for i in range(6)]
        x = mixed(np.linalg.inv(evaluation(6)).T.round(12), parts, axis=0)
    spread = np.float32(np.kron(evaluation(3), evaluation(3))) @ kernel.reshape(9, -1)
    y = x.reshape(36, -1, channels) @ spread.reshape(36, *kernel.shape[2:])
    y = y.reshape(6, 6, count, height // 4, width // 4, -1)
    for axis in (3, 4):
        y = mixed(evaluation(4).T, list(y), axis)
    return y.reshape(count, height, width, -1)
