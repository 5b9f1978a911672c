"""ImageNet at 32×32 (van den Oord et al. 2016), as in google-research/vdm. Needs data.path."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config()
    config.data.dataset = "imagenet32"
    config.model.sm_n_embd = 256
    return config
