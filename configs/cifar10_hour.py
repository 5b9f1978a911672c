"""cifar10_fast, scaled to an hour of one H100. It is untried: see docs/likelihood.md."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("cifar10_fast")
    config.model.sm_n_embd = 320
    config.model.sm_n_layer = 48
    config.model.network_args = {"kernels": 2, "code_size": 64, "line_size": 24, "line_hidden": 192}
    config.model.sm_pdrop = 0.05  # It sees each image about 100 times.
    config.training.precision = "bfloat16"
    config.training.num_steps_train = 80_000
    config.training.num_steps_lr_warmup = 500
    config.training.batch_size_train = 64
    config.training.batch_size_eval = 128
    config.training.steps_per_logging = 500
    config.training.steps_per_eval = 4000
    config.training.steps_per_save = 4000
    config.training.keep_every = 4000
    config.optimizer.learning_rate = 1.2e-3
    config.optimizer.args.refresh_every = 200
    config.optimizer.ema_rate = 0.999
    return config
