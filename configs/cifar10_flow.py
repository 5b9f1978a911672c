"""Flow matching on CIFAR-10, with the sizes of Lipman et al. (2023) and our U-Net."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config("denoising")
    config.data.flip = True
    config.model.schedule = "flow"
    config.model.prediction = "flow"
    config.model.width = 256
    config.model.head_width = 64
    config.model.dropout = 0.0
    config.training.batch_size_train = 256
    config.training.num_steps_train = 391_000
    config.training.num_steps_lr_warmup = 45_000
    config.optimizer.learning_rate = 5e-4
    config.optimizer.lr_schedule = "linear"
    config.optimizer.args.b2 = 0.999
    config.optimizer.args.weight_decay = 0.0
    config.sample.sampler = "heun"
    return config
