"""The best likelihood for the compute: --config=folder --config.data.path=PATH."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config()
    config.data.dataset = "files"
    config.data.channels = 3
    config.data.validation_share = 0.1
    config.model.network = "axial"
    config.model.expansion = 2
    config.model.guesses = 2
    config.model.line_codes = False
    config.model.linear_start = True
    config.model.level_grid = True
    config.model.with_fourier_features = False
    config.model.gamma_type = "fixed"
    config.model.importance_sampling = "fixed"
    config.model.importance_centre = -8.5
    config.model.importance_deviation = 3.0
    config.model.importance_weights = False
    config.training.budget = "1h"
    config.training.choose = (
        *("model.sm_n_embd", "model.sm_n_layer", "model.sm_pdrop", "optimizer.learning_rate"),
        *("training.batch_size_train", "training.num_steps_lr_warmup"),
        *("training.steps_per_logging", "training.steps_per_eval", "training.steps_per_save"),
        "training.steps_per_sample",
    )
    config.training.result = "best"
    config.training.batch_size_eval = 16
    config.training.num_steps_eval = 16
    config.training.eval_repeats = 4
    config.training.cpu_devices = 4
    config.optimizer.name = "soap"
    config.optimizer.args.b1 = 0.92
    config.optimizer.args.b2 = 0.98
    config.optimizer.args.eps = 1e-12
    config.optimizer.args.weight_decay = 0.05
    config.optimizer.args.whiten = True
    config.optimizer.lr_schedule = "linear"
    config.optimizer.adaptive_clip = True
    config.optimizer.clip_history = 20
    config.optimizer.clip_percentile = 80
    config.optimizer.ema_rate = 0.99
    return config
