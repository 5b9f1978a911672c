"""Sampling with a student and with an exported sampler, against `Model.sample` of their teacher."""

from pathlib import Path

import jax
import numpy as np
from _commands import config_flags, result_of

import vdm
from benchmarks.timing import median_seconds

_COUNT, _TURNS = 256, 3


def measure(scratch: Path) -> dict[str, float]:
    """The models take a few steps, since a compiler treats weights that are all zero apart."""
    keys = {"training.num_steps_train": 5, "sample.count": 0, "statistics.count": 0}
    brief = (f"--workdir={scratch}", *config_flags(keys))
    run = result_of("--config=digits_class", *brief)["workdir"]
    distilled = result_of("--config=distil", f"--config.model.teacher={run}", *brief)["workdir"]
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
