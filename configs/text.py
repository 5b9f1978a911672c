"""The best model of text for the compute: --config=text --config.data.path=PATH."""

from ml_collections import ConfigDict

import vdm


def get_config() -> ConfigDict:
    config = vdm.default_config("text")
    config.data.dataset = "text"
    config.data.test_share = 0.05
    config.data.validation_share = 0.05
    config.model.head_width = 32
    config.model.taps = 5
    config.model.expansion = 1
    config.model.count_weights = False
    config.training.budget = "10m"
    config.training.choose = (
        *("model.width", "model.depth", "model.attention_every", "model.ngrams", "model.dropout"),
        *("optimizer.learning_rate", "training.batch_size_train", "training.num_steps_lr_warmup"),
        *("training.steps_per_logging", "training.steps_per_eval", "training.steps_per_save"),
        "training.steps_per_sample",
    )
    config.training.result = "best"
    config.training.batch_size_eval = 16
    config.training.num_steps_eval = 8
    config.training.eval_repeats = 3
    config.training.cpu_devices = 4
    config.optimizer.name = "soap"
    config.optimizer.args.b1 = 0.9
    config.optimizer.args.b2 = 0.98
    config.optimizer.args.eps = 1e-12
    config.optimizer.args.weight_decay = 0.05
    config.optimizer.args.whiten = True
    config.optimizer.lr_schedule = "linear"
    config.optimizer.adaptive_clip = True
    config.optimizer.clip_history = 20
    config.optimizer.clip_percentile = 80
    config.optimizer.ema_rate = 0.99
    config.sample.count = 4
    config.statistics.count = 4
    return config
