"""A whole task of your own, which is no diffusion model at all.

vdm --config=examples/classifier.py
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

import vdm


class Classifier(vdm.Task):
    keys: ClassVar = {
        "model.classes": vdm.Key(10, "The number of classes.", at_least=2),
        "model.width": vdm.Key(128, "Hidden units.", at_least=1),
    }

    def __init__(self, config: ConfigDict, source: vdm.Source) -> None:
        super().__init__(config, source)
        layers: Any = [nn.Dense(config.model.width), nn.swish, nn.Dense(config.model.classes)]
        self.network: Any = nn.Sequential([lambda x: x.reshape(len(x), -1), *layers])

    def example_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        images = jax.ShapeDtypeStruct(self.source.image_shape, jnp.float32)
        return {"images": images, "labels": jax.ShapeDtypeStruct((), jnp.int32)}

    def init(self, key: jax.Array) -> vdm.Variables:
        blank = jnp.zeros((1, *self.source.image_shape))
        return vdm.Variables(self.network.init(key, blank)["params"])

    def loss(self, variables: vdm.Variables, batch: Any, context: vdm.Context) -> vdm.Loss:
        pixels, labels = batch["images"] / self.source.levels, batch["labels"]
        logits = self.network.apply({"params": variables.params}, pixels)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return vdm.Loss(losses, metrics={"accuracy": vdm.Average(logits.argmax(-1) == labels)})


def get_config() -> ConfigDict:
    config = vdm.default_config(f"{__file__}:Classifier")
    config.data.dataset = "digits"
    config.training.num_steps_train = 500
    config.training.steps_per_logging = config.training.steps_per_eval = 100
    config.optimizer.learning_rate = 1e-2
    return config
