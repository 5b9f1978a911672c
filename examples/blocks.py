"""Diffusion against autoregression, with the same network, text and FLOPs.

vdm --mode=sweep --config=examples/blocks.py --config.data.path=my_texts
"""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("text")
    config.training.budget = "3e12"
    config.training.eval_repeats = 16
    # Counted n-grams have no gap between the two, and so would hide the network's.
    config.training.choose = tuple(x for x in config.training.choose if x != "model.ngrams")
    config.sweep.arms = {
        "autoregression": {"model.block_length": 1},
        "blocks of 4": {"model.block_length": 4},
        "whole chunks": {},
    }
    config.sweep.baseline = "autoregression"
    return config
