"""ImageNet at 64×64 (van den Oord et al. 2016), as in google-research/vdm. Needs data.path."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("imagenet32")
    config.data.dataset = "imagenet64"
    config.model.sm_n_layer = 64
    return config
