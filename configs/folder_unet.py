"""The original's U-Net and objective, at a small size, for your own images."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config()
    config.data.dataset = "files"
    config.data.image_size = 32
    config.data.channels = 3
    config.data.validation_share = 0.1
    config.model.sm_n_embd = 64
    config.model.sm_n_layer = 2
    # The rate doesn't decay, so more steps extend a run.
    config.training.num_steps_train = 10_000
    config.training.num_steps_lr_warmup = 50
    config.training.result = "best"
    config.training.batch_size_train = 16
    config.training.batch_size_eval = 32
    config.training.num_steps_eval = 16
    config.training.eval_repeats = 8
    config.training.steps_per_logging = 20
    config.training.steps_per_eval = 500
    config.training.steps_per_save = 500
    config.training.steps_per_sample = 1000
    config.optimizer.learning_rate = 2e-3
    config.optimizer.gradient_clip_norm = 1.0
    config.optimizer.ema_rate = 0.999
    return config
