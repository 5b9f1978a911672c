"""Colours and normals for shapes_structure's voxels, from a picture."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("shapes_text")
    config.model.conditions = ("image",)
    config.model.image_encoder_size = 70
    config.model.image_tokens = (26, 384)
    return config
