"""Colours and normals for shapes_structure's voxels, from a caption."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config, first = vdm.default_config("sparse_flow"), vdm.load_config("shapes_structure")
    config.data, config.training, config.optimizer = first.data, first.training, first.optimizer
    config.sample = first.sample
    config.model.structure = "shapes_structure"
    config.model.conditions = ("text",)
    config.model.condition_drop = 0.1
    config.model.text_width = 384
    config.model.width = 64
    config.model.depth = 3
    config.model.head_width = 32
    config.model.window = 64
    config.training.num_steps_train = 2000
    config.training.batch_size_train = 16
    config.optimizer.learning_rate = 3e-3
    return config
