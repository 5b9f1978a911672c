"""cifar10_fast, scaled to an hour of one H100. It is untried: see docs/likelihood.md."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.load_config("cifar10_fast")
    # A card waits for its memory, so the FLOPs that `axial` saves would buy no time.
    config.model.network = "gated"
    config.model.sm_n_embd = 576
    config.model.sm_n_layer = 20
    config.model.network_args = {"kernels": 2, "code_size": 64}
    config.model.sm_pdrop = 0.05  # It sees each image about 50 times.
    config.training.precision = "bfloat16"
    config.training.num_steps_train = 20_000
    config.training.num_steps_lr_warmup = 400
    config.training.batch_size_train = 128
    config.training.batch_size_eval = 128
    config.training.steps_per_logging = 200
    config.training.steps_per_eval = 1000
    config.training.steps_per_save = 1000
    config.training.keep_every = 1000
    config.optimizer.learning_rate = 1e-3
    config.optimizer.args.refresh_every = 200
    config.optimizer.ema_rate = 0.999
    return config
