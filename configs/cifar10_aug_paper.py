"""The augmented CIFAR-10 model of Kingma et al. (2021), with attention after every block."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("cifar10_aug")
    config.model.with_attention = True
    config.training.batch_size_train = 1024
    config.optimizer.learning_rate = 2e-4
    return config
