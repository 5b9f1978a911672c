"""Handwritten digits by class, with their 17 levels as tokens: a few minutes on a CPU."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config, diffusion = vdm.default_config("masked"), vdm.load_config("digits_class")
    config.data, config.optimizer = diffusion.data, diffusion.optimizer
    config.training.update(diffusion.training)
    config.model.conditions = ("class",)
    config.model.classes = 10
    config.model.condition_drop = 0.15
    config.model.width = 48
    config.model.depth = 3
    config.model.head_width = 24
    config.model.dropout = 0.0
    config.training.num_steps_train = 1000
    config.training.batch_size_train = 32
    config.sample.steps = 16
    config.sample.guidance = 3.0
    return config
