"""A compressed file decodes on any machine, and in every later release."""

import os
import platform
import subprocess
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import vdm
from tests.support import ROOT, command, images, toy
from tests.support.data import encoded, photo, write_folder
from vdm.tools.compression.codec import Float64Network

STORED = ROOT / "tests/formats/compressed"
RELEASE = "37e4467"
_PROGRAM = """
import os, sys
stored, output, threads = sys.argv[1:]
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
from vdm import cli
for version, name in ((2, "gated"), (2, "unet"), (3, "gated")):
    flags = [f"--checkpoint={stored}-2/{name}", f"--input={stored}-{version}/{name}.vdm"]
    assert cli.main(["--mode=decompress", *flags, f"--output={output}/{name}-{version}"]) == 0
"""
# What XLA, NumPy and the C library may each use.
_UNITS = {
    "SSE4_2": ("X86_V3 X86_V4 AVX512_ICL AVX512_SPR", "-AVX,-AVX2,-FMA,-AVX512F"),
    "AVX2": ("X86_V4 AVX512_ICL AVX512_SPR", "-AVX512F"),
    "best": ("", ""),
}


def picture():
    """What the stored files hold. It is whole numbers alone, so that no library can change it."""
    y, x = np.mgrid[:32, :40]
    grain = np.random.RandomState(0).randint(0, 9, (32, 40, 3))
    return np.uint8(np.dstack([40 + 4 * x, 60 + 5 * y, 200 - x * y // 8]) + grain)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86")
@pytest.mark.parametrize(
    ("units", "threads"),
    [
        ("SSE4_2", 1),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in (("SSE4_2", 2), ("AVX2", 1), ("AVX2", 2), ("best", 1), ("best", 2))
        ),
    ],
)
def test_stored_files_of_trained_networks_decode_on_any_vector_units(units, threads, tmp_path):
    numpy, libc = _UNITS[units]
    environment = os.environ | {
        "XLA_FLAGS": "" if units == "best" else f"--xla_cpu_max_isa={units}",
        "NPY_DISABLE_CPU_FEATURES": numpy,
        "GLIBC_TUNABLES": f"glibc.cpu.hwcaps={libc}",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    program = [sys.executable, "-c", _PROGRAM, STORED, tmp_path, str(threads)]
    subprocess.run(program, cwd=ROOT, env=environment, check=True)
    for name in ("gated-2", "unet-2", "gated-3"):
        assert np.array_equal(Image.open(tmp_path / name / "picture.png"), picture())


def network_of(config):
    """Its first call refuses whatever is computed in less than float64."""
    task = vdm.Experiment(config).task
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    return Float64Network(task, jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes), 5)


@pytest.mark.parametrize(
    "keys",
    [
        {
            "model.network": "unet",
            "model.multipliers": (1, 1),
            "model.depth": 0,
            "model.schedule": "linear",
        },
        {
            "model.network": "dit",
            "model.conditions": ("class",),
            "model.classes": 3,
            "model.favor_features": 4,
        },
        {"model.network": "uvit", "model.schedule": "edm", "model.prediction": "edm"},
    ],
    ids=lambda keys: keys["model.network"],
)
def test_each_denoising_network_runs_in_float64_throughout(keys):
    network_of(images.denoising(keys))(np.zeros(8 * 8 * 3), 0.0)


def test_a_network_that_insists_on_float32_is_refused(tmp_path):
    code = """
import flax.linen as nn
class Narrow(nn.Module):
    @nn.compact
    def __call__(self, z, gamma, conditioning, training):
        return nn.Dense(3, dtype="float32")(z)
"""
    write_folder(tmp_path, {"mine.py": code})
    keys = {"data.dataset": f"{images.HERE}:Shades", "model.vocab_size": 256}
    network = network_of(toy(keys | {"model.network": f"{tmp_path}/mine.py:Narrow"}))
    with pytest.raises(vdm.UserError, match="computes partly in float32"):
        network(np.zeros(8 * 8 * 3), 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gated", "unet"])
def test_a_file_that_the_first_release_makes_here_still_decodes(name, optimised, tmp_path):
    packed = subprocess.run(
        ["git", "archive", f"--output={tmp_path}/release.tar", RELEASE], cwd=ROOT
    )
    if packed.returncode:
        pytest.skip(f"needs the commit {RELEASE}")
    with tarfile.open(tmp_path / "release.tar") as archive:
        archive.extractall(tmp_path / "release", filter="data")
    write_folder(tmp_path, {f"data/{i}.png": encoded(photo(i)) for i in range(20)})

    # That release imports Grain. Beside its main.py, this changes no installed package.
    missing = ("grain==0.2.19", "array-record", "cloudpickle", "more-itertools", "portpicker")
    install = ["pip", "install", "--quiet", "--no-deps", f"--target={tmp_path}/release", *missing]
    subprocess.run(
        [sys.executable, "-m", *install], env=os.environ | {"PYTHONPATH": ""}, check=True
    )

    def released(*flags):
        subprocess.run([sys.executable, "main.py", *flags], cwd=tmp_path / "release", check=True)

    keys = {"data.path": tmp_path / "data", "data.image_size": 16, "model.sm_n_layer": 1}
    keys |= {"training.num_steps_train": 20, "training.cpu_devices": 1, "sample.count": 0}
    recipe = "folder" if name == "gated" else "folder_unet"
    released(
        f"--config={recipe}",
        f"--workdir={tmp_path}",
        *(f"--config.{k}={x}" for k, x in keys.items()),
    )
    model, file = f"--checkpoint={next(Path(tmp_path, recipe).iterdir())}", tmp_path / "a.vdm"
    released(
        "--mode=compress",
        model,
        f"--input={tmp_path}/data/0.png",
        f"--output={file}",
        "--config.compress.timesteps=20",
    )
    assert file.read_bytes()[4] == 1
    assert (
        command("--mode=decompress", model, f"--input={file}", f"--output={tmp_path}/back").code
        == 0
    )
    assert np.array_equal(Image.open(tmp_path / "back/0.png"), photo(0))
