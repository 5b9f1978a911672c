"""From 16³ voxels to 4³ latents of 8 channels, for a first stage's model.voxel_autoencoder."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config, first = vdm.default_config("voxel_autoencoder"), vdm.load_config("shapes_structure")
    config.data, config.training, config.optimizer = first.data, first.training, first.optimizer
    config.model.width = 48
    config.model.depth = 2
    config.training.num_steps_train = 1000
    config.training.batch_size_train = 16
    config.training.eval_shuffled = False
    config.optimizer.learning_rate = 3e-3
    config.sample.count = 16
    return config
