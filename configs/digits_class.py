"""Handwritten digits by class, with a small DiT: a few minutes on a CPU, with no download."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config("denoising")
    config.data.dataset = "digits"
    config.model.conditions = ("class",)
    config.model.classes = 10
    config.model.schedule = "cosine"
    config.model.prediction = "v"
    config.model.network = "dit"
    config.model.width = 64
    config.model.depth = 3
    config.model.head_width = 32
    config.model.dropout = 0.0
    config.training.num_steps_train = 2000
    config.training.num_steps_lr_warmup = 50
    config.training.batch_size_train = 64
    config.training.cpu_devices = 2
    config.training.steps_per_logging = 100
    config.training.steps_per_eval = 500
    config.training.steps_per_sample = 1000
    config.training.steps_per_save = 1000
    config.optimizer.name = "soap"
    config.optimizer.learning_rate = 3e-3
    config.optimizer.lr_schedule = "linear"
    config.optimizer.gradient_clip_norm = 1.0
    config.optimizer.ema_rate = 0.99
    config.sample.sampler = "dpm_solver"
    config.sample.steps = 20
    config.sample.guidance = 1.5
    config.sample.threshold = "static"
    return config
