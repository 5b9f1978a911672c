"""Sampling with a student and with an exported sampler, against `Model.sample` of their teacher."""

from pathlib import Path

import jax
import numpy as np
from _commands import result_of

import vdm
from benchmarks.timing import median_seconds

_COUNT, _TURNS = 256, 3


def measure(scratch: Path) -> dict[str, float]:
    """Untrained weights of digits_class take as long as trained ones."""
    zeros = ("training.num_steps_train", "sample.count", "statistics.count")
    untrained = (f"--workdir={scratch}", *(f"--config.{key}=0" for key in zeros))
    run = result_of("--config=digits_class", *untrained)["workdir"]
    distilled = result_of("--config=distil", f"--config.model.teacher={run}", *untrained)["workdir"]
    flags = ("--mode=export", f"--checkpoint={run}", "--config.export.format=stablehlo")
    file = Path(result_of(*flags)["output"], "sampler.bin")

    teacher, student = vdm.load(run), vdm.load(distilled)
    exported = jax.jit(jax.export.deserialize(bytearray(file.read_bytes())).call)
    noise = np.random.default_rng(0).standard_normal((_COUNT, 8, 8, 1), np.float32)
    labels = np.arange(_COUNT, dtype=np.int32) % 10
    works = {
        "teacher": lambda: teacher.sample(_COUNT, noise=noise, label=labels),
        "student": lambda: student.sample(_COUNT, noise=noise, label=labels),
        "stablehlo": lambda: exported(noise, labels),
    }
    taken = median_seconds(works, _TURNS)
    return {
        f"{name}_speed_over_model_sample": taken["teacher"] / taken[name] for name in [*works][1:]
    }
