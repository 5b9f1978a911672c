"""DDIM on google/ddpm-cifar10-32: our sampler, timed in turns with diffusers' pipeline."""

from collections.abc import Callable
from typing import Any

import _torch_benchmark

import vdm
from vdm.runtime import devices

_MODEL, _STEPS, _TURNS = "google/ddpm-cifar10-32", 5, 3


def measure() -> dict[str, float]:
    import diffusers
    import torch
    from _torch_baseline import DEVICE

    _torch_benchmark.keep_freed_memory()
    count = 16 if devices.is_cpu() else 256

    def theirs(memory_format: Any) -> Callable[[], Any]:
        pipeline: Any = diffusers.DDIMPipeline.from_pretrained(_MODEL, use_safetensors=True)
        pipeline.to(DEVICE).unet.to(memory_format=memory_format)
        pipeline.set_progress_bar_config(disable=True)
        return lambda: pipeline(count, num_inference_steps=_STEPS, output_type="np")

    keys = {"sample": {"sampler": "ddim"}, "training": {"batch_size_eval": count}}
    model = vdm.load(f"hf://{_MODEL}", keys)
    works = {
        "ours": lambda: model.sample(count, steps=_STEPS),
        "channels_first": theirs(torch.contiguous_format),
        "channels_last": theirs(torch.channels_last),
    }
    taken = _torch_benchmark.median_seconds(works, _TURNS)
    ours, best = taken.pop("ours"), min(taken.values())
    return {
        "ddim_speed_over_diffusers": best / ours,
        "ddim_image_steps_per_second": count * _STEPS / ours,
    }
