"""The best CIFAR-10 model for under an hour on one CPU core."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config()
    config.data.validation_size = 2048
    config.model.network = "axial"
    config.model.sm_n_embd = 48
    config.model.sm_n_layer = 12
    config.model.expansion = 2
    config.model.guesses = 2
    config.model.sm_pdrop = 0.0
    config.model.linear_start = True
    config.model.level_grid = True
    config.model.with_fourier_features = False
    config.model.gamma_type = "fixed"
    config.model.importance_sampling = "fixed"
    config.model.importance_centre = -8.5
    config.model.importance_deviation = 3.0
    config.model.importance_weights = False
    config.training.num_steps_train = 11_400
    config.training.num_steps_lr_warmup = 30
    config.training.batch_size_train = 8
    config.training.batch_size_eval = 16
    config.training.num_steps_eval = 0
    config.training.cpu_devices = 2
    config.training.steps_per_logging = 100
    config.training.steps_per_eval = 2850
    config.training.steps_per_save = 570
    config.training.keep_every = 570
    config.optimizer.name = "soap"
    config.optimizer.args.b1 = 0.93
    config.optimizer.args.eps = 1e-12
    config.optimizer.args.weight_decay = 0.04
    config.optimizer.args.whiten = True
    config.optimizer.learning_rate = 5.5e-3
    config.optimizer.lr_schedule = "linear"
    config.optimizer.adaptive_clip = True
    config.optimizer.clip_history = 20
    config.optimizer.clip_percentile = 80
    config.optimizer.ema_rate = 0.99
    config.optimizer.power_emas = (0.05, 0.1)
    return config
