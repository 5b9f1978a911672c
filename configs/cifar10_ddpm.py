"""DDPM on CIFAR-10, with the settings of Ho et al. (2020)."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config("denoising")
    config.data.flip = True
    config.training.num_steps_train = 800_000
    config.training.num_steps_lr_warmup = 5000
    config.optimizer.args.b2 = 0.999
    config.optimizer.args.weight_decay = 0.0
    config.optimizer.gradient_clip_norm = 1.0
    config.sample.sampler = "ddpm_large"
    config.sample.threshold = "static"
    return config
