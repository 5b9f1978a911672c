"""Preparing a folder of images and delivering them, and training on one large file."""

import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import psutil
from _commands import MAIN, Keys, config_flags, config_of, metrics_of, result_of
from PIL import Image

import vdm
from vdm.data.batching import training_batches

_FILES_PER_FOLDER, _BATCH, _BATCHES, _COMPARED, _TURNS = 1000, 128, 2000, 20_000, 3
_AS_TIMED: Keys = {"data.image_size": 32, "training.num_steps_train": 10_000}


class Start(NamedTuple):
    seconds: float  # from the first line of the log to the data's being ready
    gigabytes: float  # the peak, mapped files aside


def measure(scratch: Path, count: int, other: Path | None) -> dict[str, float]:
    """Prepares `count` small PNG files in class folders, and then ten times as many."""
    folder, keys = scratch / "images", {"data.cache_dir": str(scratch / "cache")}
    keys["data.path"] = str(folder)
    keys |= _AS_TIMED
    flags = ["--config=folder", f"--workdir={scratch}", *config_flags(keys)]
    _write_images(folder, range(count))
    few = _start(flags)
    _write_images(folder, range(count, 10 * count))
    many, again = _start(flags), _start(flags)
    waiting = _share_waiting(flags)
    experiment = vdm.Experiment(config_of("folder", keys))
    return (against(scratch, other) if other else {}) | {
        "images_prepared_per_second": 10 * count / many.seconds,
        "preparing_time_for_10x_images": many.seconds / few.seconds,
        "preparing_memory_gb": few.gigabytes,
        "preparing_memory_for_10x_images": many.gigabytes / few.gigabytes,
        "seconds_to_open_the_cache": again.seconds,
        "share_of_steps_waiting_for_data": waiting,
        "images_delivered_per_second": _delivery_rate(experiment),
        "large_picture_memory_over_its_size": _memory_for_a_large_picture(scratch),
    }


def against(scratch: Path, other: Path) -> dict[str, float]:
    """Returns how many times as fast as another checkout it prepares small files.

    They take turns, and each one's fastest counts, since other work only ever slows one.
    """
    programs = {"ours": MAIN, "other": (f"{other}/.venv/bin/python", f"{other}/main.py")}
    ratios = {}
    for ending in ("png", "jpg"):
        _write_images(scratch / ending, range(_COMPARED), ending)
        keys = {"path": scratch / ending, "cache_dir": scratch / "cache", "ignore_cache": True}
        flags = ["--config=folder", f"--workdir={scratch}"]
        flags += config_flags(_AS_TIMED)
        flags += [f"--config.data.{key}={value}" for key, value in keys.items()]
        turns = [[_start(flags, x).seconds for x in programs.values()] for _ in range(_TURNS)]
        ours, theirs = np.min(turns, axis=0).tolist()
        ratios[f"preparing_{ending}_speed_over_other"] = theirs / ours
    return ratios


def large_file(scratch: Path, gigabytes: float) -> dict[str, float]:
    """Trains on windows of one HDF5 file of fields, from reading it to evaluating."""
    count, random = round(gigabytes * 1e9 / (4 * 512**2)), np.random.default_rng(0)
    field = random.integers(16, size=(512, 512)).astype(np.float32)
    with h5py.File(scratch / "fields.h5", "w") as file:
        fields = file.create_dataset("x", (count, *field.shape), "f4", chunks=(1, *field.shape))
        for number in range(count):
            fields[number] = field + number
    keys: Keys = {"data.path": scratch / "fields.h5", "data.cache_dir": scratch / "cache"}
    keys |= {"data.spatial_dims": 2, "data.crop": 32}
    keys |= {"training.num_steps_train": 100, "statistics.count": 16}
    command, peak = [*MAIN, "--config=arrays", f"--workdir={scratch}", *config_flags(keys)], 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, _unmapped(process))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return {"large_file_gb": gigabytes, "memory_for_a_large_file_gb": peak / 1e9}


def _unmapped(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _memory_for_a_large_picture(scratch: Path) -> float:
    """Returns what one RGBA file of 100 megapixels adds to the peak, over its decoded size."""
    folder, side = scratch / "large", 10_000
    _write_images(folder, range(10))
    flags = ["--config=folder", f"--workdir={scratch}", f"--config.data.path={folder}"]
    flags += config_flags(_AS_TIMED)
    flags.append(f"--config.data.cache_dir={scratch / 'cache'}")
    without = _start(flags)
    Image.new("RGBA", (side, side), (0, 0, 0, 102)).save(folder / "large.png", compress_level=1)
    return (_start(flags).gigabytes - without.gigabytes) * 1e9 / (4 * side**2)


def _write_images(folder: Path, numbers: range, ending: str = "png") -> None:
    rng = np.random.default_rng(numbers.start)
    for number in numbers:
        path = folder / f"class {number // _FILES_PER_FOLDER}" / f"{number}.{ending}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            path, compress_level=1
        )


def _start(flags: list[str], program: tuple[str, ...] = MAIN) -> Start:
    sizes, times, is_ready = [0], [], threading.Event()
    with subprocess.Popen(
        [*program, "--mode=data", *flags],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:

        def watch() -> None:
            while not is_ready.wait(0.05):
                sizes.append(_unmapped(psutil.Process(process.pid)))

        threading.Thread(target=watch, daemon=True).start()
        for line in process.stderr or ():
            if " Devices: " in line or " Data: " in line:
                times.append(time.perf_counter())
            if len(times) == 2:
                is_ready.set()
    if process.returncode:
        sys.exit(line)
    return Start(times[1] - times[0], max(sizes) / 1e9)


def _share_waiting(flags: list[str]) -> float:
    keys = {"num_steps_train": 20, "num_steps_eval": 1, "eval_repeats": 1}
    short = ["--config.sample.count=0", *(f"--config.training.{k}={v}" for k, v in keys.items())]
    result = result_of(*flags, *short, "--log_level=warning")
    rows = metrics_of(result["workdir"])
    return sum(row.get("data_wait_seconds", 0) for row in rows) / result["train_seconds"]


def _delivery_rate(experiment: vdm.Experiment) -> float:
    source, split = experiment.task.source, experiment.dataset.splits["train"]
    started = time.perf_counter()
    with training_batches(source, split, _BATCH, 1, range(_BATCHES), prefetch=3) as batches:
        delivered = sum(len(batch["images"]) for batch in batches)
    return delivered / (time.perf_counter() - started)
