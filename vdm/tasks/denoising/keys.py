"""The denoising task's config keys, and what they must mean together. The defaults are DDPM's."""

import functools
import math
from typing import Any

from ml_collections import ConfigDict

from vdm.config.keys import OWN, Key, Setting
from vdm.data.layout import Layout
from vdm.data.source import Source
from vdm.diffusion.predictions import PREDICTIONS
from vdm.errors import UserError
from vdm.tasks.common import conditions, modules, sampler, styledrop, weighting
from vdm.tasks.task import require_pictures

_MOST_PLACES_ATTENDING, _MOST_PLACES_WIDE = 128, 256

_OF_EVERY_NETWORK = {
    "model.width": Key(
        128,
        "A transformer, or `unet`'s first level, has this many channels. 0 fits a small one to the "
        "data.",
        at_least=0,
    ),
    "model.depth": Key(
        2, "A transformer, or each level of `unet`, has this many blocks.", at_least=0
    ),
    "model.head_width": Key(
        0, "The channels of each head of attention. 0 is one head.", at_least=0
    ),
    "model.favor_features": Key(
        0,
        "Self-attention takes linear time, by FAVOR+ with this many random features. 0 is exact.",
        at_least=0,
    ),
    "model.dropout": Key(0.1, "Dropout has this rate.", at_least=0, below=1),
}
_OF_UNET = _OF_EVERY_NETWORK | {
    "model.multipliers": Key(
        (1, 2, 2, 2),
        "Each level of `unet` is this many times `model.width` wide, and halves the size. Empty "
        "takes as many levels as suit the data's size.",
        items=int,
        at_least=1,
    ),
    "model.attention_levels": Key(
        (1,),
        "These levels of `unet`, counted from 0, have attention. Its middle always has it.",
        items=int,
        at_least=0,
    ),
}
_OF_TRANSFORMERS = _OF_EVERY_NETWORK | {
    **modules.OF_TRANSFORMERS,
    "model.patch_size": Key(2, "A transformer's patches have sides of this length.", at_least=1),
}
NETWORK_KEYS = _OF_UNET | _OF_TRANSFORMERS
_OF_LOSS = functools.partial(Key, changes_loss=True)

KEYS = {
    "model.schedule": _OF_LOSS(
        "linear",
        "The schedule is [one of ours](diffusion.md#schedules), or your own.",
        is_part=True,
    ),
    "model.schedule_args": _OF_LOSS({}, "The schedule gets these arguments."),
    "model.shift": _OF_LOSS(
        1.0,
        "This multiplies σ/α, which shifts the schedule for larger images. Set it to their size "
        "over the size that the schedule was made for.",
        above=0,
    ),
    "model.prediction": _OF_LOSS("eps", "The network predicts this.", choices=PREDICTIONS),
    "model.sigma_data": _OF_LOSS(
        0.0,
        "`edm` takes this as the data's deviation. 0 is 0.5 for pixels, and else 1.",
        at_least=0,
    ),
    "model.objective": _OF_LOSS(
        "simple",
        "The loss has [this weight and density of times](diffusion.md#objectives), or your own "
        "weight.",
        is_part=True,
    ),
    "model.objective_args": _OF_LOSS({}, "The objective gets these arguments."),
    "model.error": _OF_LOSS(
        "squared",
        "The error of the network's output is `squared`, `l1`, `huber`, or your own.",
        is_part=True,
    ),
    "model.error_args": _OF_LOSS({}, "Your own error gets these arguments."),
    "model.huber_delta": _OF_LOSS(
        1.0, "The error `huber` turns from squared to linear at this size.", above=0
    ),
    **weighting.KEYS,
    "model.network": Key(
        "unet",
        "The network is `unet`, `dit`, `uvit`, or your own.",
        is_part=True,
        parts={
            "unet": _OF_UNET,
            "dit": _OF_TRANSFORMERS,
            "uvit": _OF_TRANSFORMERS,
            OWN: NETWORK_KEYS,
        },
    ),
    "model.network_args": Key({}, "The network gets these further arguments."),
    **NETWORK_KEYS,
    "model.linear_start": Key(
        False, "The network corrects [a Gaussian model's denoiser](pictures.md#what-is-in-it)."
    ),
    "model.augmentation": Key(
        0.0,
        "Each of EDM's geometric changes has this rate, and the network is told of them. EDM's "
        "paper has 0.12. Above 0, half of the examples are also mirrored.",
        at_least=0,
        at_most=1,
    ),
    "model.time_scale": Key(
        1.0,
        "This multiplies the time that the network is told. Less makes it smoother in t.",
        above=0,
    ),
    "model.second_time": Key(False, "The network takes a second time, for a loss of your own."),
    "model.autoencoder": _OF_LOSS(
        "",
        "Diffusion runs in [the latents](latents.md) of this checkpoint, or of this recipe's run.",
        is_checkpoint=True,
    ),
    "model.autoencoder_args": Key(
        {}, "The autoencoder has this architecture. Empty reads it from its run.", is_filled=True
    ),
    "model.cache_latents": Key(
        True, "The data is encoded only once, unless it is augmented or streamed."
    ),
    **conditions.KEYS,
    **styledrop.KEYS,
    **sampler.keys("ddpm"),
    "sample.linear_guidance": Setting(
        1.0, "Autoguidance away from the linear start has this scale. 1 is off.", at_least=0
    ),
    "sample.threshold": Setting(
        "none",
        "This kind of thresholding keeps x̂ within the pixels' range.",
        choices=("none", "static", "dynamic"),
    ),
    "sample.threshold_percentile": Setting(
        99.5, "Dynamic thresholding divides x̂ by this percentile of its size.", above=0, at_most=100
    ),
    "sample.threshold_limit": Setting(
        0.0, "x̂ is clipped at no larger size than this. 0 is 1, or none for `dynamic`.", at_least=0
    ),
    "sample.image_size": Setting(
        0, "Samples have this length along each axis. 0 is that of training.", at_least=0
    ),
    "sample.image_width": Setting(
        0, "Samples have this length along their last axis, if it differs.", at_least=0
    ),
    "sample.image": Setting(
        "",
        "`--input` sets this to what samples start from or fill in, or to a paired model's inputs.",
        is_path=True,
    ),
    "sample.strength": Setting(
        1.0, "For img2img, the picture is noised up to this time.", above=0, at_most=1
    ),
    "sample.mask": Setting(
        "", "A picture or a folder of them, white where inpainting is to draw.", is_path=True
    ),
    "sample.resample": sampler.RESAMPLE,
    "sample.per_input": Setting(
        16,
        "For a paired model, `--mode=sample` makes this many draws for each input.",
        at_least=1,
        changes_figures=False,
    ),
    "sample.keep_steps": Setting(
        0,
        "`--mode=sample` also saves a picture of this many steps on the way.",
        at_least=0,
        changes_figures=False,
    ),
}


def check(config: ConfigDict, source: Source) -> None:
    model = config.model
    for name in ("keep_steps", "mask"):
        if config.sample[name]:
            require_pictures(source, f"sample.{name}", may_be_paired=True)
    for name in ("autoencoder", "linear_start", "augmentation"):
        if model[name]:
            require_pictures(source, f"model.{name}")
    if config.sample.threshold != "none":
        require_pictures(source, "sample.threshold")
    if "image" in model.conditions:
        require_pictures(source, "The condition `image`")
    if config.sample.linear_guidance != 1 and not model.linear_start:
        raise UserError(
            "sample.linear_guidance needs a model with model.linear_start. Set it to 1."
        )
    if model.autoencoder and config.sample.threshold != "none":
        raise UserError("sample.threshold is for pixels. Latents have no range, so set it to none.")
    if model.network == "unet":
        _check_unet(model)
    elif model.network in ("dit", "uvit"):
        _require_widths(model, [model.width], multiple=4)


def fitted_sizes(model: ConfigDict, layout: Layout) -> dict[str, Any]:
    """Returns a width and levels that fit the data, if the config leaves them open.

    A network that is narrower than the data can't pass its noise through, and the last level must
    be small enough for its attention.
    """
    levels, least = 2, 32 if math.prod(layout.size) <= _MOST_PLACES_WIDE else 16
    while math.prod(-(-n // 2 ** (levels - 1)) for n in layout.size) > _MOST_PLACES_ATTENDING:
        levels += 1
    sizes = {
        "width": max(least, 16 * math.ceil(layout.channels / 4)),
        "multipliers": (1, *[2] * (levels - 1)),
    }
    return {f"model.{name}": x for name, x in sizes.items() if name in model and not model[name]}


def _check_unet(model: ConfigDict) -> None:
    levels = len(model.multipliers)
    if max(model.attention_levels, default=0) >= levels:
        raise UserError(
            f"model.multipliers has {levels} levels. It needs each of "
            f"model.attention_levels {model.attention_levels}, which count from 0."
        )
    widths = [model.width * model.multipliers[level] for level in (*model.attention_levels, -1)]
    _require_widths(model, widths, multiple=2)


def _require_widths(model: ConfigDict, attending: list[int], multiple: int) -> None:
    if model.width % multiple or model.width < 4:
        raise UserError(
            f"model.width must be a multiple of {multiple}, and 4 or more, not {model.width}."
        )
    for width in attending:
        if width % min(model.head_width or width, width):
            raise UserError(
                f"model.head_width is {model.head_width}, which doesn't divide the {width} "
                "channels of a layer with attention."
            )
