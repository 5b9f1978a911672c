"""cifar10_fast, scaled to a day of one H100. It has never been trained: see docs/likelihood.md."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("cifar10_fast")
    config.model.sm_n_embd = 256
    config.model.sm_n_layer = 64
    config.model.network_args = {"kernels": 2, "code_size": 64}
    config.model.sm_pdrop = 0.1  # it sees each image 850 times
    config.training.precision = "bfloat16"
    config.training.num_steps_train = 640_000
    config.training.num_steps_lr_warmup = 1000
    config.training.batch_size_train = 64
    config.training.batch_size_eval = 128
    config.training.steps_per_logging = 1000
    config.training.steps_per_eval = 8000
    config.training.steps_per_save = 8000
    config.training.keep_every = 32_000
    config.optimizer.learning_rate = 6e-4
    config.optimizer.args.refresh_every = 200
    config.optimizer.ema_rate = 0.9999
    return config
