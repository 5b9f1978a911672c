"""A LoRA for any model: --config=lora --checkpoint=BASE --config.data.path=PATH.

It sets only these keys, so that all others are the base's. See docs/reuse.md.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict({"data": {}, "model": {}, "training": {}, "optimizer": {}})
    config.data.validation_share = 0.1
    config.model.lora_rank = 8
    config.training.budget = "15m"
    config.training.choose = ("training.num_steps_lr_warmup", "training.steps_per_logging")
    config.training.result = "best"
    config.training.batch_size_train = 8
    config.training.batch_size_eval = 16
    config.training.num_steps_eval = 8
    config.training.eval_repeats = 1
    config.training.cpu_devices = 2
    config.optimizer.learning_rate = 3e-3
    config.optimizer.lr_schedule = "linear"
    config.optimizer.gradient_clip_norm = 1.0
    return config
