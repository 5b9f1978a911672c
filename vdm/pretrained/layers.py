"""PyTorch's layers, as functions of a flat dict of its weights."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vdm.errors import UserError
from vdm.runtime import devices

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


@dataclasses.dataclass(frozen=True)
class Scope:
    """The weights whose names begin with `prefix`. `scope / "name"` goes one level down."""

    weights: Mapping[str, Any]
    prefix: str = ""

    def __truediv__(self, name: str) -> "Scope":
        return Scope(self.weights, f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def __getitem__(self, name: str) -> jax.Array:
        if name not in self:
            raise UserError(f"The encoder's weights lack {self.prefix}{name}.")
        return self.weights[self.prefix + name]

    def linear(self, name: str, x: jax.Array) -> jax.Array:
        y = x @ self[f"{name}.weight"].T
        return y + self[f"{name}.bias"] if f"{name}.bias" in self else y

    def layer_norm(self, name: str, x: jax.Array, epsilon: float) -> jax.Array:
        unit = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=epsilon)
        return unit * self[f"{name}.weight"] + self[f"{name}.bias"]

    def convolution(self, name: str, x: jax.Array, stride: int, padding: Any) -> jax.Array:
        """Convolves x of [n, height, width, channels], without a bias."""
        layout, kernel = ("NHWC", "HWIO", "NHWC"), self[f"{name}.weight"].transpose(2, 3, 1, 0)
        strides = (stride, stride)
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, None, None, layout)

    def batch_norm(self, name: str, x: jax.Array, epsilon: float) -> jax.Array:
        gain = self[f"{name}.weight"] * jax.lax.rsqrt(self[f"{name}.running_var"] + epsilon)
        return (x - self[f"{name}.running_mean"]) * gain + self[f"{name}.bias"]

    def rms_norm(self, name: str, x: jax.Array, epsilon: float) -> jax.Array:
        scale = jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
        return x * scale * self[f"{name}.weight"]

    def attention(
        self, names: tuple[str, ...], x: jax.Array, heads: int, **options: Any
    ) -> jax.Array:
        """Applies self-attention. `names` are those of the queries', keys' and values' layers."""
        q, k, v = (self.linear(name, x).reshape(*x.shape[:2], heads, -1) for name in names)
        return jax.nn.dot_product_attention(q, k, v, **options).reshape(*x.shape[:2], -1)


def activation(name: str) -> Callable[[jax.Array], jax.Array]:
    if name not in _ACTIVATIONS:
        raise UserError(f"The encoder's activation, {name}, isn't supported.")
    return _ACTIVATIONS[name]


def compiled(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Compiles it in full float32, so that features are the same on every device."""

    def run(weights: Mapping[str, Any], *inputs: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return function(Scope(weights), *inputs)

    return devices.on_one(run)
