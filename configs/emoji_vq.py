"""From 32×32 pictures to 8×8 tokens of 512 codes, on a CPU. Name a folder in data.path."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("emoji_autoencoder")
    config.model.codebook_size = 512
    config.model.network_args = {"local_encoder": True}
    config.model.perceptual_weight = 0.3
    return config
