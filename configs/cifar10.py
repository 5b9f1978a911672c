"""CIFAR-10 without augmentation, as in google-research/vdm. Every default is this recipe's."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    return vdm.default_config()
