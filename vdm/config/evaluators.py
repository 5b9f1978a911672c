"""The keys of the evaluators, and of the sampler that they share."""

from vdm.config.keys import INT32_MAX, Setting

_MOST_TIMESTEPS = 100_000  # Beyond it, float32 can't tell one step's γ from the next.
# A result's `settings` hold these keys' values, and under this name a hash of its examples.
EXAMPLES = "examples_sha256"

_SAMPLER = {
    "sample.steps": Setting(
        0,
        "Steps of the sampler. 0 is T if the model has one; else 1,000 for `variational`, and 50 "
        "for `denoising`. For text they are those for a chunk, and 0 is one for each token.",
        at_least=0,
    ),
    "sample.seed": Setting(
        0, "Seeds sampling. Sample i depends only on the seed and i.", at_least=0, at_most=INT32_MAX
    ),
    "sample.adapter": Setting((), "The adapters to sample with, as files or runs.", items=str),
    "sample.adapter_weights": Setting(
        (), "Each adapter's share of the mixture. By default the shares are equal.", above=0
    ),
    "sample.style_guidance": Setting(
        1.0,
        "The adapters' strength. It multiplies a LoRA's change of the weights, or the change that "
        "StyleDrop's adapter makes in a prediction.",
        at_least=0,
    ),
}

_METRIC = {
    "metric.function": Setting(
        "",
        "[Your own metric](extending.md#a-metric) of samples, which every evaluation computes.",
        is_part=True,
    ),
    "metric.args": Setting({}, "Further keyword arguments for `metric.function`."),
    "metric.count": Setting(
        64, "How many samples, and how many examples, `metric.function` is given.", at_least=1
    ),
}

_STATISTICS = {
    "statistics.count": Setting(
        64,
        "For [pairs](pairs.md#evaluation), the examples that each evaluation draws for. For other "
        "[arrays](arrays.md#evaluation), the samples that it compares with the data, and for "
        "[text](text.md#samples) those that the last one draws. 0 is off.",
        at_least=0,
    ),
    "statistics.draws": Setting(
        19,
        "How often an evaluation draws for each input of a paired model. With fewer than 19 there "
        "is no 90% interval.",
        at_least=2,
    ),
}

_COPIES = {
    "copies.count": Setting(
        0,
        "The most samples that a run's last evaluation and `--mode=eval` draw for the "
        "[copy rate](judging.md#copies). 0 is off.",
        at_least=0,
    ),
}

_DISTANCES = {
    "distances.count": Setting(
        0,
        "Samples that each evaluation draws for [FD-DINOv2 and its kin](judging.md). 0 is off.",
        at_least=0,
    ),
    "distances.split": Setting(
        "train",
        "The split whose pictures the samples are compared with.",
        choices=("train", "validation", "test"),
    ),
    "distances.data_count": Setting(
        50_000, "The most examples that are taken from `distances.split`.", at_least=1
    ),
    "distances.encoder": Setting(
        "facebook/dinov2-small",
        "The DINOv2 whose features are compared: a hub's id, or a folder. Empty leaves it out.",
    ),
    "distances.inception": Setting(
        "", "For [FID](judging.md#fid), Inception's weights: a file, a folder or a hub's id."
    ),
    "distances.reference": Setting(
        "",
        "An `.npz` with `mu` and `sigma`, which FID compares with in place of the data.",
        is_path=True,
    ),
    "distances.image_size": Setting(
        224, "The size in pixels at which `distances.encoder` sees a picture.", at_least=1
    ),
}

_LIKELIHOODS = {
    "eval.draws": Setting(
        0,
        "How often `--mode=eval` draws a time and noise for each example. 0 is once, or for "
        "`eval.per_image` from 16 to 256 times, by the image's size.",
        at_least=0,
    ),
    "eval.bound": Setting(
        True, "`--mode=eval` gives a denoising model of pixels its bound, beside its loss."
    ),
    "eval.timesteps": Setting(
        (),
        "`--mode=eval` also gives the bound at each of these T, and in continuous time.",
        items=int,
        at_least=0,
        at_most=_MOST_TIMESTEPS,
    ),
    "eval.ode": Setting(
        False, "`--mode=eval` also gives the likelihood under the probability-flow ODE."
    ),
    "eval.ode_draws": Setting(
        1, "Importance samples for each example in the ODE's likelihood.", at_least=1
    ),
    "eval.ode_trace": Setting(
        "probe",
        "How the ODE gets the Jacobian's trace: `probe` estimates it along one random vector, and "
        "`exact` takes a backward pass for each value.",
        choices=("probe", "exact"),
    ),
    "eval.ode_tolerance": Setting(
        1e-5, "The relative and absolute tolerance of the ODE's solver.", at_least=1e-7
    ),
    "eval.per_image": Setting(
        False, "`--mode=eval` also writes each image's bound, and shows the outliers."
    ),
}

EVALUATION_KEYS = _SAMPLER | _METRIC | _STATISTICS | _COPIES | _DISTANCES | _LIKELIHOODS
