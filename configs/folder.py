"""A starting point for your own images: --config=folder --config.data.path=PATH."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("folder_unet")
    config.model.network = "gated"
    config.model.sm_n_embd = 32
    config.model.sm_n_layer = 12
    config.model.linear_start = True
    config.model.level_grid = True
    config.model.with_fourier_features = False
    config.model.importance_sampling = "adaptive"
    config.training.cpu_devices = 4
    config.optimizer.name = "soap"
    return config
