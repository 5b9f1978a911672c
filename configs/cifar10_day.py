"""cifar10_fast, scaled to a day of one H100. It has never been trained: see docs/likelihood.md."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("cifar10_hour")
    config.model.sm_n_embd = 768
    config.model.sm_n_layer = 32
    config.model.sm_pdrop = 0.1  # It sees each image about 530 times.
    config.training.num_steps_train = 200_000
    config.training.num_steps_lr_warmup = 1000
    config.training.steps_per_logging = 1000
    config.training.steps_per_eval = 5000
    config.training.steps_per_save = 5000
    config.training.keep_every = 10_000
    config.optimizer.learning_rate = 6e-4
    config.optimizer.ema_rate = 0.9999
    return config
