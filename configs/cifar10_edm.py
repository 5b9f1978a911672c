"""EDM on CIFAR-10 (Karras et al. 2022), with our U-Net at DDPM++'s size and no augmentation."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config("denoising")
    config.model.schedule = "edm"
    config.model.prediction = "edm"
    config.model.objective = "edm"
    config.model.multipliers = (2, 2, 2)
    config.model.depth = 4
    config.model.dropout = 0.13
    config.training.batch_size_train = 512
    config.training.num_steps_train = 390_625  # 200 million images
    config.training.num_steps_lr_warmup = 19_531
    config.optimizer.learning_rate = 1e-3
    config.optimizer.args.b2 = 0.999
    config.optimizer.args.weight_decay = 0.0
    config.optimizer.ema_rate = 0.5 ** (512 / 500_000)
    config.sample.sampler = "heun"
    config.sample.grid = "karras"
    config.sample.steps = 18
    return config
