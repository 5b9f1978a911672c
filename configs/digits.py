"""Handwritten digits, 8×8 with 17 levels: a few minutes on a CPU, with no download."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config()
    config.data.dataset = "digits"
    config.model.vocab_size = 17
    config.model.gamma_type = "fixed"
    config.model.gamma_min = -8.0  # σ₀ is a sixth of the levels' spacing
    config.model.fourier_frequencies = (17 / 4, 17 / 2)
    config.model.sm_n_embd = 40
    config.model.sm_pdrop = 0.0
    config.model.sm_n_layer = 1
    config.training.num_steps_train = 1500
    config.training.num_steps_lr_warmup = 50
    config.training.batch_size_train = 32
    config.training.eval_repeats = 64
    config.training.steps_per_logging = 50
    config.training.steps_per_eval = 500
    config.training.steps_per_sample = 500
    config.training.steps_per_save = 500
    config.optimizer.learning_rate = 4e-3
    config.optimizer.lr_decay = True
    config.optimizer.gradient_clip_norm = 1.0
    return config
