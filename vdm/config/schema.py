"""The keys that every task shares. The defaults are google-research/vdm's `cifar10` recipe."""

from vdm.config.evaluators import EVALUATION_KEYS
from vdm.config.keys import INT32_MAX, Key, Setting, declared
from vdm.config.modes import MODE_KEYS
from vdm.config.sources import DATA_KEYS

_OPTIMIZER_ARGS = {
    "b1": Key(0.9, "Decay of the gradient's mean.", at_least=0, below=1),
    "b2": Key(0.99, "Decay of the gradient's mean square.", at_least=0, below=1),
    "eps": Key(1e-8, "The optimiser adds this to the root of the gradient's mean square.", above=0),
    "weight_decay": Key(
        0.01, "Decoupled weight decay. It spares parameters named `bias`.", at_least=0
    ),
}

_KEYS: dict[str, Key] = {
    "exp_name": Key(
        "exp_vdm",
        "A new name starts a new run. It goes into the folder's name, unless it is this default.",
    ),
    "note": Setting("", "A line of your own about the run, which `--mode=list` shows."),
    "task": Key(
        "variational",
        "What is learned: `variational`, `denoising`, `mean_flow`, `forecast`, `autoencoder`, "
        "`structure`, `sparse_flow`, `voxel_autoencoder`, `masked`, `text`, `distil`, "
        "`distil_variational`, or your own.",
        is_part=True,
    ),
    "ckpt_restore_dir": Key(
        "None",
        "A checkpoint to start from. Whatever matches by name is restored: weights, step, "
        "optimiser and EMA. The string `None` starts afresh.",
    ),
    "weights": Setting(
        "ema",
        "The weights that evaluation, sampling and exports use: `ema`, `raw`, `ema_RATE` for "
        "one of `optimizer.extra_ema_rates`, `power_WIDTH` for one of `optimizer.power_emas`, or "
        "[`posthoc_WIDTH` and `posthoc`](stability.md#choosing-an-ema-afterwards).",
    ),
    **DATA_KEYS,
    "model.lora_rank": Key(
        0, "Above 0, only [a LoRA](reuse.md#lora) of this rank trains.", at_least=0
    ),
    "model.lora_layers": Key(
        (),
        "Patterns of the weights that a LoRA adapts, as in `training.freeze`. Empty is every "
        "matrix and kernel.",
        items=str,
    ),
    "training.seed": Key(
        1, "Seeds the weights, the data order and the noise.", at_least=0, at_most=INT32_MAX
    ),
    "training.num_steps_train": Key(
        10_000_000, "The step at which the run ends.", at_least=0, at_most=INT32_MAX
    ),
    "training.budget": Key(
        "",
        "[A time or FLOPs](pictures.md#the-budget), such as `30m`, `8h` or `1e14`, which sets "
        "`training.num_steps_train`.",
    ),
    "training.choose": Setting(
        (), "Further keys that a new run chooses for its budget, unless you set them.", items=str
    ),
    "training.chosen": Setting(
        (),
        "The keys that the budget has chosen. It is filled in, so that they stay.",
        items=str,
        is_filled=True,
    ),
    "training.chosen_for": Setting(
        "",
        "The budget that `training.chosen` was chosen for. Another one chooses again.",
        is_filled=True,
    ),
    "training.num_steps_lr_warmup": Key(
        100, "Steps over which the learning rate rises from 0.", at_least=0, at_most=INT32_MAX
    ),
    "training.init_from": Key(
        "",
        "A checkpoint, an export or a recipe's finished run. Its weights alone start this "
        "run, where their names and shapes match, or are an adapter's base.",
        is_checkpoint=True,
    ),
    "training.init_weights": Key(
        "auto",
        "The weights that `training.init_from` loads, named as in `weights`. `auto` is the EMA, or "
        "an export's own.",
    ),
    "training.init_adapter": Key("", "The saved adapter that training continues.", is_path=True),
    "training.freeze": Key(
        (), "Patterns of parameters that don't train, such as `gamma/*,*/down.*`.", items=str
    ),
    "training.precision": Key(
        "float32",
        "Mixed precision: the type that the network trains in. Weights, evaluation and sampling "
        "stay float32.",
        choices=("float32", "bfloat16", "float16"),
    ),
    "training.deterministic": Setting(
        True,
        "On a GPU, use only kernels that give the same bits every time. False lets XLA choose the "
        "fastest, and a resumed run then agrees with an unbroken one only up to rounding.",
    ),
    "training.max_bad_steps": Setting(
        25,
        "The run stops after this many steps in a row that aren't finite or whose loss is zero.",
        at_least=1,
        at_most=INT32_MAX,
    ),
    "training.zero_loss": Setting(
        1e-8, "A loss of smaller size than this counts as zero. With 0, none does.", at_least=0
    ),
    "training.batch_size_train": Key(128, "Examples per step, over all devices.", at_least=1),
    "training.batch_size_eval": Setting(
        128, "Examples per evaluation batch, over all devices.", at_least=1
    ),
    "training.num_steps_eval": Setting(
        100,
        "Batches per evaluation, at most one pass. 0 is one whole pass, which `--mode=eval` makes "
        "unless this key is on its command line.",
        at_least=0,
    ),
    "training.eval_seed": Setting(
        0, "Seeds the times and the noise of evaluation.", at_least=0, at_most=INT32_MAX
    ),
    "training.eval_repeats": Setting(
        16,
        "Groups of up to 64 examples that are evaluated again, to measure the standard error.",
        at_least=1,
    ),
    "training.eval_shuffled": Setting(
        False, "Also evaluate with other examples' conditions, for `eval_condition_gain`."
    ),
    "training.substeps": Setting(
        1000, "The most steps in one device call. A CPU takes one at a time.", at_least=1
    ),
    "training.steps_per_logging": Setting(1000, "Steps between rows of metrics.", at_least=1),
    "training.steps_per_eval": Setting(10_000, "Steps between evaluations.", at_least=1),
    "training.steps_per_save": Setting(10_000, "Steps between checkpoints.", at_least=1),
    "training.result": Setting(
        "last",
        "The step that the run's name means, except for resuming: the `last`, or the `best` on "
        "validation data.",
        choices=("last", "best"),
    ),
    "training.minutes_per_save": Setting(
        30.0, "The most minutes between checkpoints. 0 saves by steps alone.", at_least=0
    ),
    "training.steps_per_sample": Setting(10_000, "Steps between snapshots of samples.", at_least=1),
    "training.checkpoints_to_keep": Setting(
        5, "How many of the newest checkpoints are kept.", at_least=1
    ),
    "training.keep_every": Setting(
        0,
        "Also save and keep every multiple of this step. 0 is off, or with `optimizer.power_emas` "
        "keeps up to 20 evenly spaced steps.",
        at_least=0,
    ),
    "training.lease_seconds": Setting(
        0.0,
        "How long this job may give no sign of life before one on another machine takes its run. "
        "0 is 30 in a bucket, and 150 on a file system, which may cache what it reads.",
        at_least=0,
    ),
    "training.micro_batches": Setting(
        0,
        "Gradient accumulation: the pieces that each device's batch is cut into. 0 fits them to "
        "the memory.",
        at_least=0,
    ),
    "training.sharding": Setting(
        "replicated",
        "`fsdp` [divides the state](hosts.md#sharded-state) among the devices.",
        choices=("replicated", "fsdp"),
    ),
    "training.fsdp_devices": Setting(
        0, "The devices in a group that shares one copy of the state. 0 is all of them.", at_least=0
    ),
    "training.cpu_devices": Setting(
        1,
        "On a CPU, the command line divides each batch among up to this many cores.",
        at_least=1,
    ),
    "training.remat": Setting(
        "auto",
        "Gradient checkpointing: recompute each block's activations in the backward pass.",
        choices=("auto", "always", "never"),
    ),
    "training.memory_gb": Setting(
        0.0,
        "The memory of one device that arrays may take. 0 is 85% of an accelerator's, or on a "
        "CPU 40% of the machine's and at most 4.",
        at_least=0,
    ),
    "training.profile": Setting(
        False, "Trace a few early steps into the run's `plugins/profile/`."
    ),
    "training.layer_stats": Setting(
        False, "Log the norms of each layer's parameters, gradient and update."
    ),
    "optimizer.name": Key(
        "adamw",
        "`adamw`, `soap`, [another of optax's](stability.md#optimisers), or your own.",
        is_part=True,
    ),
    "optimizer.args": Key(
        {},
        "The optimiser's arguments, such as `momentum`. It is given `b1`, `b2`, `eps` and "
        "`weight_decay` if it takes them.",
        members=_OPTIMIZER_ARGS,
    ),
    "optimizer.learning_rate": Key(2e-4, "The learning rate after the warm-up.", at_least=0),
    "optimizer.lr_decay": Key(
        False, "After the warm-up, the learning rate falls linearly to 0 at the last step."
    ),
    "optimizer.lr_schedule": Key(
        "auto",
        "[The rate's course](stability.md#the-learning-rate) after the warm-up: `constant`, "
        "`linear`, `cosine`, `wsd`, or your own. `auto` follows `optimizer.lr_decay`.",
        is_part=True,
    ),
    "optimizer.lr_schedule_args": Key(
        {}, "The arguments of `optimizer.lr_schedule`, such as `decay_share` for `wsd`."
    ),
    "optimizer.gradient_clip_norm": Key(
        0.0, "The largest global norm of the gradient. 0 is off.", at_least=0
    ),
    "optimizer.adaptive_clip": Key(
        False, "Also clip the gradient at a percentile of its recent norms."
    ),
    "optimizer.clip_percentile": Key(
        95.0, "The percentile at which `optimizer.adaptive_clip` clips.", above=0, at_most=100
    ),
    "optimizer.clip_history": Key(
        1000,
        "The number of recent norms that `optimizer.adaptive_clip` looks at. It starts once there "
        "are as many.",
        at_least=1,
    ),
    "optimizer.ema_rate": Key(0.9999, "The decay of the weights' EMA.", at_least=0, below=1),
    "optimizer.extra_ema_rates": Key(
        (), "The decays of further EMAs, which are kept beside the first.", at_least=0, below=1
    ),
    "optimizer.power_emas": Key(
        (),
        "Widths of power averages to keep, such as `0.05,0.1`, as shares of the steps so far. Any "
        "other width can be rebuilt from the checkpoints of `training.keep_every`.",
        at_least=0.001,
        at_most=0.28,  # Equal weights for all steps have 0.289.
    ),
    "optimizer.ema_warmup": Key(
        True, "Hold each EMA's decay under (1 + step)/(10 + step), to forget the initial weights."
    ),
    "wandb.project": Setting("", "Also log to this Weights & Biases project."),
    "wandb.entity": Setting("", "The Weights & Biases team or user, if not your default one."),
    **EVALUATION_KEYS,
    **MODE_KEYS,
}
COMMON_KEYS = declared(_KEYS)
