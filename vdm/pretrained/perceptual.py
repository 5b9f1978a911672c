"""A perceptual distance in the manner of LPIPS (Zhang et al. 2018), on a frozen ResNet-18 or 34.

The weights have the names that timm and torchvision give them.
"""

import functools

import jax
import jax.numpy as jnp

from vdm.errors import UserError
from vdm.pretrained.hub import Repository, Weights
from vdm.pretrained.layers import IMAGENET_DEVIATION, IMAGENET_MEAN, Scope

# Later stages know objects more than looks, and cost as much again.
_STAGES, _NORM_EPSILON = 2, 1e-5
# The stem divides the size by four, which would hide the strokes of a small picture.
_LARGEST_DOUBLED = 64


class PerceptualDistance:
    """Reads its weights when they are first needed."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def __call__(self, first: jax.Array, second: jax.Array) -> jax.Array:
        """Returns each pair's mean distance² between unit features, for pictures in [−1, 1]."""
        model = Scope(self._weights)
        pairs = zip(*(features(model, _pixels(x)) for x in (first, second)), strict=True)
        each = [jnp.sum((_unit(a) - _unit(b)) ** 2, axis=-1).mean(axis=(1, 2)) for a, b in pairs]
        return jnp.mean(jnp.stack(each), axis=0)

    @functools.cached_property
    def _weights(self) -> Weights:
        found = self._repository.weights()
        if "layer1.0.conv2.weight" not in found or "layer1.0.conv3.weight" in found:
            raise UserError(
                f"{self._repository.key} is {self._repository.name}. It must be a ResNet-18 or 34, "
                "as timm stores them."
            )
        return found


def features(model: Scope, pixels: jax.Array) -> list[jax.Array]:
    """Returns the outputs of the stem and of each stage."""
    found = [jax.nn.relu(_normed_convolution(model, "conv1", "bn1", pixels, 2))]
    x = _max_pooled(found[0])
    for number in range(1, _STAGES + 1):
        stage, i = model / f"layer{number}", 0
        while f"{i}.conv1.weight" in stage:
            x, i = _block(stage / str(i), x), i + 1
        found.append(x)
    return found


def _pixels(x: jax.Array) -> jax.Array:
    if max(x.shape[1:3]) <= _LARGEST_DOUBLED:
        x = x.repeat(2, axis=1).repeat(2, axis=2)
    return ((x.astype(jnp.float32) + 1) / 2 - IMAGENET_MEAN) / IMAGENET_DEVIATION


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def _block(own: Scope, x: jax.Array) -> jax.Array:
    stride = 2 if "downsample.0.weight" in own else 1
    h = jax.nn.relu(_normed_convolution(own, "conv1", "bn1", x, stride))
    if stride == 2:
        x = _normed_convolution(own, "downsample.0", "downsample.1", x, stride)
    return jax.nn.relu(x + _normed_convolution(own, "conv2", "bn2", h, 1))


def _normed_convolution(own: Scope, name: str, norm: str, x: jax.Array, stride: int) -> jax.Array:
    padding = [(length // 2, length // 2) for length in own[f"{name}.weight"].shape[2:]]
    return own.batch_norm(norm, own.convolution(name, x, stride, padding), _NORM_EPSILON)


def _max_pooled(x: jax.Array) -> jax.Array:
    """Slices have a faster gradient than windows. Zeros can pad, since nothing is below them."""
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    x = functools.reduce(jnp.maximum, (x[:, i : i + height : 2] for i in range(3)))
    return functools.reduce(jnp.maximum, (x[:, :, i : i + width : 2] for i in range(3)))
