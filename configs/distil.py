"""A student that samples in two calls: --config=distil --config.model.teacher=RUN.

It sets only these keys. The data, the network, the batch and the optimiser are the teacher's.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict({"task": "distil", "model": {}, "training": {}, "optimizer": {}})
    config.model.teacher = ""
    config.training.num_steps_lr_warmup = 30
    config.optimizer.lr_schedule = "linear"
    config.optimizer.gradient_clip_norm = 1.0
    config.optimizer.ema_rate = 0.99
    return config
