"""`--dry_run --compile_for`, with XLA's own compiler for GPUs in an environment of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, Finished, as_flags, shared
from tests.training.test_lowering import CONFIGS


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    """VDM_TEST_AOT may name a Python that has the extra already."""
    python = os.environ.get("VDM_TEST_AOT")
    if not python:
        folder, uv = tmp_path_factory.mktemp("aot"), Path(sys.executable).with_name("uv")
        python = str(folder / "bin/python")
        newest = subprocess.check_output([ROOT / "scripts/_newest-python"], text=True).strip()
        subprocess.run([uv, "venv", "--quiet", "--python", newest, folder], check=True)
        install = [uv, "pip", "install", "--quiet", "--python", python, f"{ROOT}[aot]"]
        subprocess.run(install, check=True)

    def run(*flags):
        # The later XLA doesn't know all of the tests' flags.
        options = {"env": os.environ | {"XLA_FLAGS": ""}, "capture_output": True, "text": True}
        done = subprocess.run([python, "main.py", "--dry_run", *flags], cwd=ROOT, **options)
        return Finished(done.returncode, done.stdout, done.stderr).result

    return run


def counted(folder):
    counter = [sys.executable, shared("tools/hlo-traffic"), folder / "step.hlo"]
    return json.loads(subprocess.check_output(counter))


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["replicated", "fsdp"])
@pytest.mark.parametrize("task", CONFIGS)
def test_every_task_compiles_for_four_cards(task, sharding, dry_run, tmp_path):
    flags = (*as_flags(CONFIGS[task]), f"--config.training.sharding={sharding}")
    compiled = dry_run(*flags, "--compile_for=h100x4", f"--output={tmp_path}")["compiled"]
    assert compiled["fits"] and compiled["kernels"] == counted(tmp_path)["kernels"]
    assert "all-reduce" in (tmp_path / "step.hlo").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "most_gb"), [("float32", 250), ("bfloat16", 140)])
def test_the_main_recipe_keeps_within_its_bytes(precision, most_gb, dry_run, tmp_path):
    flags = ("--config=cifar10", f"--config.training.precision={precision}")
    result = dry_run(*flags, "--compile_for=h100", f"--output={tmp_path}")
    compiled, gigabytes = result["compiled"], counted(tmp_path)["gigabytes"]
    assert gigabytes <= most_gb and compiled["fits"]
    assert (result["micro_batches"], result["remat"]) == (1, False)
    assert compiled["bytes_per_step"] == pytest.approx(1e9 * gigabytes, rel=1e-3)
    assert compiled["least_seconds_per_step"] >= compiled["bytes_per_step"] / 3.35e12


@pytest.mark.slow
def test_the_recipe_for_an_hour_fits_into_it_with_100_flops_for_each_byte(dry_run):
    result = dry_run("--config=cifar10_hour", "--compile_for=h100")
    compiled = result["compiled"]
    assert result["flops_per_step"] >= 100 * compiled["bytes_per_step"]
    assert compiled["fits"] and compiled["least_seconds"] < 3600


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--compile_for=h100"], "is for the --dry_run"),
        (["--dry_run", "--compile_for=v5e"], "must be one of a100, h100, h200"),
        (["--dry_run", "--compile_for=h100x0"], "must be one of"),
        (["--dry_run", "--compile_for=h100x8"], "pip install '.[aot]'"),
    ],
)
def test_a_mistake_is_named(flags, words, main):
    done = main(*flags)
    assert done.code == 2 and words in done.stderr
