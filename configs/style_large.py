"""An adapter with StyleDrop's settings, on half a billion weights. It has never been trained."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config("masked")
    config.data.dataset = "files"
    config.data.image_size = 256
    config.data.test_share = 0.0
    config.model.autoencoder = "tokeniser"  # The base brings its own copy.
    config.model.autoencoder_args = {
        "codebook_size": 1024,
        "latent_channels": 256,
        "multipliers": (1, 1, 2, 2, 4),
    }
    config.model.conditions = ("text",)
    config.model.condition_drop = 0.15
    config.model.text_encoder = "google/flan-t5-xl"
    config.model.text_length = 77
    config.model.text_width = 2048
    config.model.width = 1152
    config.model.depth = 29
    config.model.head_width = 72
    config.model.dropout = 0.0
    config.model.adapter_rank = 32
    config.training.num_steps_train = 1000
    config.training.num_steps_lr_warmup = 0
    config.training.batch_size_train = 8
    config.training.batch_size_eval = 8
    config.optimizer.learning_rate = 3e-4
    config.optimizer.args.b1 = 0.99
    config.optimizer.args.weight_decay = 0.03
    config.sample.guidance = 6.0
    config.sample.style_guidance = 3.0
    return config
