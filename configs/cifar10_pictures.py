"""The recipe `pictures` on CIFAR-10, without its classes, for 100 TFLOP."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("pictures")
    config.data = vdm.default_config("denoising").data
    config.training.budget = "1e14"
    config.training.choose = tuple(k for k in config.training.choose if k != "model.conditions")
    return config
