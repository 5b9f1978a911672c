"""The best CIFAR-10 model for 100 TFLOP of training: about half an hour on two CPU cores."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config()
    config.data.validation_size = 2048
    config.model.network = "gated"
    config.model.sm_n_embd = 32
    config.model.sm_n_layer = 16
    config.model.sm_pdrop = 0.0
    config.model.linear_start = True
    config.model.level_grid = True
    config.model.with_fourier_features = False
    config.model.gamma_type = "fixed"
    config.model.importance_sampling = "fixed"
    config.training.num_steps_train = 12_600
    config.training.num_steps_lr_warmup = 30
    config.training.batch_size_train = 8
    config.training.batch_size_eval = 16
    config.training.num_steps_eval = 0
    config.training.cpu_devices = 2
    config.training.steps_per_logging = 100
    config.training.steps_per_eval = 4200
    config.training.steps_per_save = 700
    config.training.keep_every = 700
    config.optimizer.name = "soap"
    config.optimizer.args.b1 = 0.95
    config.optimizer.args.eps = 1e-12
    config.optimizer.learning_rate = 5e-3
    config.optimizer.lr_schedule = "linear"
    config.optimizer.adaptive_clip = True
    config.optimizer.clip_history = 20
    config.optimizer.clip_percentile = 80
    config.optimizer.ema_rate = 0.99
    config.optimizer.power_emas = (0.05, 0.1)
    return config
