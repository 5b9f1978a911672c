"""The best CIFAR-10 model for 100 TFLOP of training: about an hour on one CPU core."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config()
    config.data.validation_size = 2048
    config.model.network = "axial"
    config.model.sm_n_embd = 64
    config.model.sm_n_layer = 14
    config.model.sm_pdrop = 0.0
    config.model.linear_start = True
    config.model.level_grid = True
    config.model.with_fourier_features = False
    config.model.gamma_type = "fixed"
    config.model.importance_sampling = "fixed"
    config.training.num_steps_train = 11_640
    config.training.num_steps_lr_warmup = 30
    config.training.batch_size_train = 8
    config.training.batch_size_eval = 16
    config.training.num_steps_eval = 0
    config.training.cpu_devices = 2
    config.training.steps_per_logging = 100
    config.training.steps_per_eval = 2910
    config.training.steps_per_save = 582
    config.training.keep_every = 582
    config.optimizer.name = "soap"
    config.optimizer.args.b1 = 0.95
    config.optimizer.args.eps = 1e-12
    config.optimizer.args.refresh_every = 40
    config.optimizer.learning_rate = 6e-3
    config.optimizer.lr_schedule = "linear"
    config.optimizer.adaptive_clip = True
    config.optimizer.clip_history = 20
    config.optimizer.clip_percentile = 80
    config.optimizer.ema_rate = 0.99
    config.optimizer.power_emas = (0.05, 0.1)
    return config
