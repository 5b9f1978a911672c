"""The cifar10 recipe, cut to a few minutes on a CPU."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config()
    config.model.sm_n_embd = 64
    config.model.sm_n_layer = 2
    config.training.num_steps_train = 250
    config.training.batch_size_train = 16
    config.training.batch_size_eval = 16
    config.training.num_steps_eval = 64  # Those are the first 1,024 test images.
    config.training.cpu_devices = 4
    config.training.steps_per_logging = 10
    return config
