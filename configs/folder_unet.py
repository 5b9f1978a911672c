"""The original's U-Net and objective, at a small size, for your own images."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config, original = vdm.load_config("folder"), vdm.default_config()
    config.model = original.model
    config.model.sm_n_embd = 64
    config.model.sm_n_layer = 2
    config.training.cpu_devices = original.training.cpu_devices
    config.optimizer.name = original.optimizer.name
    return config
