"""The keys of each mode. Those of the evaluators are in `config/evaluators.py`."""

from vdm.config.keys import INT32_MAX, Setting

_MOST_TIMESTEPS = 100_000  # Beyond it, float32 can't tell one step's γ from the next.

SAMPLE_KEYS = {
    "sample.count": Setting(
        64,
        "Samples to draw. Unless it is on the command line, it rises to the number of prompts or "
        "pictures that are given. Snapshots draw at most 64, and 0 turns them off.",
        at_least=0,
    ),
    "sample.rank_by": Setting(
        "",
        "`--mode=sample` lists the samples that are [most like](styles.md#a-second-round) the "
        "pictures at this path.",
        is_path=True,
    ),
    "sample.keep_best": Setting(
        1, "How many samples `sample.rank_by` lists for each prompt or label.", at_least=1
    ),
    "sample.npz": Setting(
        False, "`--mode=sample` also writes the `.npz` that ADM's evaluator reads."
    ),
}

EVAL_KEYS = {
    "eval.grid": Setting(
        {},
        "Keys of evaluating and sampling, each with its values. `--mode=eval` evaluates every "
        "combination.",
    ),
    "eval.checkpoints": Setting(
        "one",
        "`--mode=eval` evaluates the `one` checkpoint that is named, or `all` of a run's. With "
        "`follow` it evaluates a live run's as they come.",
        choices=("one", "all", "follow"),
    ),
    "eval.wait_minutes": Setting(
        30.0, "How long `eval.checkpoints=follow` waits for a stopped run to resume.", at_least=0
    ),
}

EXPORT_KEYS = {
    "export.format": Setting(
        "vdm",
        "What `--mode=export` [writes](reuse.md#exports).",
        choices=("vdm", "diffusers", "stablehlo"),
    ),
}

COMPRESS_KEYS = {
    "compress.timesteps": Setting(
        0,
        "T, the network's calls for each window that is compressed. 0 is the model's own T, or 52 "
        "if it has none.",
        at_least=0,
        at_most=_MOST_TIMESTEPS,
    ),
    "compress.batch_size": Setting(
        0, "The windows that the network takes at once. 0 is 2 on a CPU, and else 64.", at_least=0
    ),
    "compress.verify": Setting(
        True, "`--mode=compress` decodes its file before writing it, which doubles the time."
    ),
}

SWEEP_KEYS = {
    "sweep.arms": Setting(
        {}, "The arms of [an ablation](ablations.md), each a name with a dict of overrides."
    ),
    "sweep.baseline": Setting(
        "", "The arm that the others are compared with. By default it is the one without overrides."
    ),
    "sweep.grid": Setting(
        {}, "Keys to search, each with its values. A sweep tries every combination."
    ),
    "sweep.uniform": Setting(
        {}, "Keys that a sweep draws uniformly, each with its least and its greatest value."
    ),
    "sweep.log_uniform": Setting(
        {},
        "Keys that a sweep draws uniformly in the logarithm, each with its least and its greatest "
        "value.",
    ),
    "sweep.choice": Setting({}, "Keys that a sweep draws at random, each from a list of values."),
    "sweep.draws": Setting(
        10,
        "How many settings are drawn from `sweep.uniform`, `sweep.log_uniform` and `sweep.choice`.",
        at_least=1,
    ),
    "sweep.draw_seed": Setting(
        0, "The seed of a sweep's random settings.", at_least=0, at_most=INT32_MAX
    ),
    "sweep.seeds": Setting(
        (),
        "Each setting is trained with each of these as `training.seed`, which is also added to "
        "its `sample.seed`.",
        items=int,
        at_least=0,
        at_most=INT32_MAX,
    ),
    "sweep.parallel": Setting(
        1, "How many trials train side by side, each on its own devices.", at_least=1
    ),
    "sweep.trial": Setting(
        -1,
        "The number of the one trial to train, from 0. With -1, a Slurm array's task trains the "
        "trial of its index, and any other job trains all.",
        at_least=-1,
    ),
    "sweep.metric": Setting(
        "", "The figure that ranks a sweep's trials. By default it is the evaluated loss."
    ),
    "sweep.maximise": Setting(False, "A higher value of `sweep.metric` is better."),
    "sweep.stop_share": Setting(
        0.0,
        "At each evaluation, a sweep stops a trial that is in this worst share of those that got "
        "as far.",
        at_least=0,
        below=1,
    ),
    "sweep.stop_after": Setting(
        0, "The first step at which `sweep.stop_share` may stop a trial.", at_least=0
    ),
}

MODE_KEYS = SAMPLE_KEYS | EVAL_KEYS | EXPORT_KEYS | COMPRESS_KEYS | SWEEP_KEYS
