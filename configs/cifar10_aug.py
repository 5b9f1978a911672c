"""CIFAR-10 with flips and turns, as in google-research/vdm. Sized for a TPU pod."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config()
    config.data.dataset = "cifar10_aug"
    config.model.gamma_type = "learnable_nnet"
    config.model.sm_n_embd = 256
    config.model.sm_pdrop = 0.05
    config.training.substeps = 10
    config.training.num_steps_train = 100_000_000
    config.training.batch_size_train = 768
    config.training.batch_size_eval = 1024
    config.optimizer.learning_rate = 1e-4
    return config
