"""cifar10_fast, scaled to a day of one H100. It has never been trained: see docs/likelihood.md."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("cifar10_hour")
    config.model.sm_n_embd = 768
    config.model.sm_n_layer = 40
    config.model.sm_pdrop = 0.1  # It sees each image about 450 times.
    config.training.num_steps_train = 352_000
    config.training.num_steps_lr_warmup = 1000
    config.training.steps_per_logging = 1000
    config.training.steps_per_eval = 8000
    config.training.steps_per_save = 8000
    config.training.keep_every = 16_000
    config.optimizer.learning_rate = 6e-4
    config.optimizer.ema_rate = 0.9999
    return config
