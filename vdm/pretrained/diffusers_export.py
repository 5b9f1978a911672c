"""One of our U-Nets as the files of a diffusers pipeline. `diffusers.py` goes the other way."""

import gzip
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from vdm.diffusion.fixed_schedules import DiscreteCosine, FixedSchedule, Linear
from vdm.errors import UserError
from vdm.nets.ddpm_unet import DdpmUNet
from vdm.nets.resnet import Norm
from vdm.pretrained.diffusers import RECORD, Params
from vdm.pretrained.hub import SCHEME

LORA = "pytorch_lora_weights.safetensors"
_PREDICTIONS = {"eps": "epsilon", "x": "sample", "v": "v_prediction"}
_RENAMED = (
    (r"^conditioning\.time_", "time_embedding.linear_"),
    (r"^(down|up)_(\d+)_(\d+)_attention", r"\1_blocks.\2.attentions.\3"),
    (r"^(down|up)_(\d+)_(\d+)", r"\1_blocks.\2.resnets.\3"),
    (r"^halve_(\d+)", r"down_blocks.\1.downsamplers.0.conv"),
    (r"^double_(\d+)", r"up_blocks.\1.upsamplers.0.conv"),
    (r"^middle_0_attention", "mid_block.attentions.0"),
    (r"^middle_", "mid_block.resnets."),
    (r"own\.out$", "to_out.0"),
    (r"own\.([qkv])$", r"to_\1"),
    (r"\.norm$", ".group_norm"),
    (r"\.time$", ".time_emb_proj"),
    (r"(shortcut|norm_out)$", r"conv_\1"),
)
_CARD = """\
---
library_name: diffusers
pipeline_tag: unconditional-image-generation
---

# An unconditional diffusion model

This U-Net draws pictures of {height}×{width}. It was trained with vdm, and
these are its `{weights}` weights at step {step:,}.

```python
from diffusers import DDPMPipeline

picture = DDPMPipeline.from_pretrained("path/to/this/folder")().images[0]
```

`vdm_config.json` has the config that it was trained with, and names its data. The licence of that
data, and of any model that this one was fine-tuned from, may bind it too.
`unet/{record}` has hashes and small grey sketches of the training pictures, by which
vdm keeps them out of evaluation. The pipeline works without it.
"""
_LORA_CARD = """\
---
library_name: diffusers
tags: [lora]
---

# A LoRA for an unconditional diffusion model

These factors of rank {rank} were trained with vdm, for {step:,} steps. They fit only the U-Net that
they were trained on, which `vdm_config.json` describes. Loading them needs the package `peft`.

```python
from diffusers import DDPMPipeline, UNet2DModel
from diffusers.loaders import PeftAdapterMixin


class UNet(UNet2DModel, PeftAdapterMixin):
    pass


base = {base!r}
pipeline = DDPMPipeline.from_pretrained(base)
pipeline.unet.__class__ = UNet
pipeline.unet.load_lora_adapter("path/to/this/folder", weight_name="{file}", prefix=None)
picture = pipeline().images[0]
```

The licences of the base and of the data may bind them too.
"""


def lora_files(
    config: Mapping[str, Any], network: DdpmUNet, base: Params, factors: Any, step: int, name: str
) -> dict[str, bytes]:
    """Returns the files of a LoRA in PEFT's layout, with its factors last. `name` is the base's.

    A convolution becomes one with the same window and `rank` outputs, and then one of 1×1.
    """
    downs = {p: x["down"].reshape(*base[p].shape[:-1], -1) for p, x in factors.items()}
    ups = {p: x["up"][(None,) * (base[p].ndim - 2)] for p, x in factors.items()}
    weights = {
        key.replace(".weight", f".lora_{letter}.weight"): x
        for letter, params in (("A", downs), ("B", ups))
        for key, x in _converted(params, len(network.multipliers)).items()
    }
    name = name.removeprefix(SCHEME) if name.startswith(SCHEME) else "path/to/the/base"
    card = _LORA_CARD.format(rank=config["model"]["lora_rank"], step=step, base=name, file=LORA)
    return {
        "README.md": card.encode(),
        "vdm_config.json": json.dumps(config, indent=2).encode(),
        LORA: safetensors.numpy.save(weights, {"format": "pt"}),
    }


def files(
    config: Mapping[str, Any],
    network: DdpmUNet,
    schedule: FixedSchedule,
    params: Params,
    shape: tuple[int, ...],
    step: int,
    record: Callable[[], bytes],
) -> dict[str, bytes]:
    """Returns each file's content by its name, with the pipeline's index last.

    `record` gives the training record, and is called once the model has passed every check.
    """
    height, width, _ = shape
    index = {"_class_name": "DDPMPipeline", "unet": ["diffusers", "UNet2DModel"]}
    described = {
        "unet/config.json": _network_config(network, params, shape),
        "scheduler/scheduler_config.json": _scheduler_config(config, schedule),
        "vdm_config.json": config,
        "model_index.json": index | {"scheduler": ["diffusers", "DDPMScheduler"]},
    }
    weights = safetensors.numpy.save(_converted(params, len(network.multipliers)), {"format": "pt"})
    card = _CARD.format(
        height=height, width=width, weights=config["weights"], step=step, record=RECORD
    )
    contents = {"unet/diffusion_pytorch_model.safetensors": weights, "README.md": card.encode()}
    contents[f"unet/{RECORD}"] = gzip.compress(record(), mtime=0)
    return contents | {name: json.dumps(x, indent=2).encode() for name, x in described.items()}


def require(is_expressible: Any, what: str) -> None:
    if not is_expressible:
        raise UserError(f"A pipeline of diffusers can't express {what}. Use export.format=vdm.")


def _network_config(network: DdpmUNet, params: Params, shape: tuple[int, ...]) -> dict[str, Any]:
    norm = Norm(network.groups)
    groups = {norm.groups_for(len(x)) for path, x in params.items() if path[-1] == "scale"}
    require(
        len(groups) == 1,
        "norms with different numbers of groups (train with model.network_args.groups set)",
    )
    require(network.depth, "model.depth=0")
    is_divisible = not any(length % network.size_multiple for length in shape[:2])
    require(is_divisible, f"pictures whose size is no multiple of {network.size_multiple}")
    widths = [network.width * multiplier for multiplier in network.multipliers]
    attending = [widths[level] for level in (*network.attention_levels, -1)]
    require(network.head_width <= min(attending), "a model.head_width above a layer's width")
    kinds = ["Attn" * (level in network.attention_levels) for level in range(len(widths))]
    return {
        "_class_name": "UNet2DModel",
        "sample_size": shape[0] if shape[0] == shape[1] else list(shape[:2]),
        "in_channels": shape[2],
        "out_channels": shape[2],
        "block_out_channels": widths,
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
        "layers_per_block": network.depth,
        "attention_head_dim": network.head_width or None,
        "add_attention": network.middle_attention,
        "norm_num_groups": groups.pop(),
        "norm_eps": network.norm_epsilon,
        "flip_sin_to_cos": network.cosines_first,
        "freq_shift": int(network.time_endpoint),
        "downsample_padding": int(network.pads_both_sides),
        "dropout": network.dropout,
    }


def _scheduler_config(config: Mapping[str, Any], schedule: Any) -> dict[str, Any]:
    model, sample = config["model"], config["sample"]
    require(schedule.steps, f"model.schedule={model['schedule']}, which is continuous")
    require(model["prediction"] in _PREDICTIONS, f"model.prediction={model['prediction']}")
    betas: dict[str, Any] = {"trained_betas": schedule.betas().tolist()}
    if isinstance(schedule, Linear) and schedule.power in (1, 2) and schedule.betas()[-1] < 0.999:
        betas = dict(
            zip(("beta_start", "beta_end"), schedule.betas()[[0, -1]].tolist(), strict=True)
        )
        betas["beta_schedule"] = "linear" if schedule.power == 1 else "scaled_linear"
    elif schedule == DiscreteCosine(steps=schedule.steps):
        betas = {"beta_schedule": "squaredcos_cap_v2"}
    return {
        "_class_name": "DDPMScheduler",
        "num_train_timesteps": schedule.steps,
        **betas,
        "prediction_type": _PREDICTIONS[model["prediction"]],
        "variance_type": "fixed_large" if "large" in sample["sampler"] else "fixed_small",
        "timestep_spacing": "leading" if sample["grid"] == "leading" else "trailing",
        "clip_sample": sample["threshold"] == "static",
        "clip_sample_range": sample["threshold_limit"] or 1.0,
        "thresholding": sample["threshold"] == "dynamic",
        "dynamic_thresholding_ratio": sample["threshold_percentile"] / 100,
        "sample_max_value": sample["threshold_limit"] or 1e9,
    }


def _converted(params: Params, levels: int) -> dict[str, np.ndarray]:
    weights = {}
    for (*path, leaf), x in params.items():
        name = ".".join(path)
        for pattern, replacement in _RENAMED:
            name = re.sub(pattern, replacement, name)
        # They count the way up from the bottom.
        name = re.sub(r"(?<=up_blocks\.)\d+", lambda m: str(levels - 1 - int(m[0])), name)
        x = x[None, None] if name.endswith("shortcut") and leaf == "kernel" else x
        x = x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T
        weights[f"{name}.{'bias' if leaf == 'bias' else 'weight'}"] = np.ascontiguousarray(x)
    return weights
