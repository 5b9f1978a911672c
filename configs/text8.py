"""text8 with the sizes and optimiser of MD4's released config (Shi et al. 2024)."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config("text")
    config.data.dataset = "text8"
    config.data.chunk_length = 256
    config.model.width = 768
    config.model.depth = 12
    config.model.head_width = 64
    config.model.dropout = 0.05
    config.training.num_steps_train = 1_000_000
    config.training.num_steps_lr_warmup = 2000
    config.training.batch_size_train = 512
    config.training.batch_size_eval = 512
    config.training.num_steps_eval = 0
    config.training.precision = "bfloat16"
    config.training.steps_per_eval = 10_000
    config.optimizer.learning_rate = 5e-4
    config.optimizer.lr_schedule = "cosine"
    config.optimizer.args.b2 = 0.999
    config.optimizer.args.weight_decay = 0.03
    config.optimizer.ema_rate = 0.9999
    config.sample.count = 16
    return config
