"""Emoji from their names, as the tokens of emoji_vq, which is trained first."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config, diffusion = vdm.default_config("masked"), vdm.load_config("emoji_text")
    config.data, config.optimizer = diffusion.data, diffusion.optimizer
    config.training.update(diffusion.training)
    config.model.autoencoder = "emoji_vq"
    config.model.conditions = ("text",)
    config.model.condition_drop = 0.1
    config.model.text_width = 384
    config.model.width = 96
    config.model.depth = 4
    config.model.head_width = 32
    config.model.dropout = 0.0
    config.model.label_smoothing = 0.0
    config.training.num_steps_train = 6000
    config.optimizer.learning_rate = 5e-3
    config.optimizer.ema_rate = 0.99
    config.sample.steps = 32
    config.sample.temperature = 0.3
    config.sample.order_noise = 2.0
    return config
