"""Every task's recipe on a real GPU or TPU, for a few steps: `scripts/test -m accelerator`."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import assert_same_bits, curves, finish, images, new_interpreter, shared
from vdm.runtime import accelerators

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.slow,
    pytest.mark.usefixtures("optimised"),
    pytest.mark.skipif(not accelerators.find(), reason="needs a GPU or a TPU"),
]

FEW_STEPS = {
    "training.num_steps_train": 6,
    "training.steps_per_logging": 3,
    "training.steps_per_save": 3,
    "training.num_steps_eval": 1,
    "training.eval_repeats": 1,
    "training.batch_size_eval": 16,
    "training.memory_gb": 3,
    "sample.count": 4,
    "sample.steps": 3,
}
# Each recipe with those that it is built on, and the folder of their data.
RECIPES = {
    "emoji_masked": (["emoji_vq"], "openmoji-captions"),
    "emoji_text": (["emoji_autoencoder"], "openmoji-captions"),
    "shapes_text": (["shapes_structure"], "kenney-shapes"),
    "shapes_autoencoder": ([], "kenney-shapes"),
    "cifar10": ([], "cifar10-mini"),
    "cifar10_fast": ([], "cifar10-mini"),
    "digits_mean_flow": ([], None),
    "cifar10_ddpm": ([], "cifar10-mini"),
}


@pytest.fixture
def run(tmp_path):
    def run(*arguments, **environment):
        on_the_accelerator = {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        finished = finish(new_interpreter(*arguments, **on_the_accelerator | environment))
        with (tmp_path / "log.txt").open("a") as log:
            print(*arguments, f"\n{finished.stderr}{finished.stdout}", file=log)
        assert "which is unused" not in finished.stderr or environment.get("JAX_PLATFORMS")
        return finished.result

    return run


def flags_for(recipe, precision, data, folder):
    keys = FEW_STEPS | {"training.precision": precision}
    keys |= {"data.path": shared(f"data/{data}")} if data else {}
    if recipe in ("emoji_masked", "emoji_text", "shapes_structure", "shapes_text"):
        bert = images.bert(folder / f"{recipe}-bert", positions=128)
        keys |= {"model.text_encoder": bert, "model.text_width": 8}
    if recipe == "shapes_structure":
        keys |= {"model.image_encoder": images.dinov2(folder / "dinov2")}
        keys |= {"model.image_encoder_size": 20, "model.image_tokens": "26,8"}
    if recipe == "emoji_vq":
        keys |= {"model.perceptual_weight": 0}  # Its network would be downloaded.
    if recipe == "cifar10_fast":
        keys |= {"data.validation_size": 64}
    if recipe in ("cifar10", "cifar10_ddpm"):
        keys |= {"training.batch_size_train": 16}
    overrides = (f"--config.{key}={value}" for key, value in keys.items())
    return [f"--config={recipe}", f"--workdir={folder}/runs", *overrides]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_resumes_to_the_same_bits_and_agrees_with_the_cpu(
    recipe, precision, run, tmp_path
):
    before, data = RECIPES[recipe]
    flags_of = functools.partial(flags_for, precision=precision, data=data, folder=tmp_path)
    for earlier in before:
        assert run(*flags_of(earlier))["skipped_steps"] == 0
    flags = flags_of(recipe)
    result = run(*flags)
    trained = Path(result["workdir"])
    assert result["skipped_steps"] == 0 and list(trained.glob("samples/*.png"))
    assert run("--mode=check", *flags)["ok"]

    unbroken = shutil.copytree(trained, tmp_path / "unbroken")
    shutil.rmtree(trained / "checkpoints" / "6")
    elsewhere = {"JAX_COMPILATION_CACHE_DIR": tmp_path / "xla", "XDG_CACHE_HOME": tmp_path}
    assert run(*flags, "--config.sample.count=0", **elsewhere)["start_step"] == 3
    assert_same_bits(trained, unbroken)
    assert curves(trained) == curves(unbroken)


def test_float16_and_an_adapter_train(run, tmp_path):
    base = run(*flags_for("digits_masked", "float16", None, tmp_path))["workdir"]
    keys = ("model.adapter_rank=2", f"training.init_from={base}", "optimizer.name=adamw")
    flags = flags_for("digits_masked", "bfloat16", None, tmp_path)
    assert Path(run(*flags, *(f"--config.{key}" for key in keys))["adapter"]).is_file()


def test_the_cpu_gives_the_same_bound_and_decodes_a_compressed_file(run, tmp_path):
    named = f"--checkpoint={run(*flags_for('digits', 'float32', None, tmp_path))['workdir']}"
    pictures = Path(run("--mode=sample", named)["output"])
    run("--mode=compress", named, f"--input={pictures}", f"--output={tmp_path}/all.vdm")
    back = (f"--input={tmp_path}/all.vdm", f"--output={tmp_path}/back")
    run("--mode=decompress", named, *back, JAX_PLATFORMS="cpu")
    for name in ("00000.png", "00003.png"):
        assert np.array_equal(Image.open(pictures / name), Image.open(tmp_path / "back" / name))

    flags = ("--mode=eval", named, "--config.training.num_steps_eval=1", "--config.eval.ode")
    flags += ("--config.eval.ode_tolerance=1e-3",)
    there, here = run(*flags), run(*flags, JAX_PLATFORMS="cpu")
    assert there["eval_bpd"] == pytest.approx(here["eval_bpd"], abs=2e-3)
    assert there["eval_ode_bpd"] == pytest.approx(here["eval_ode_bpd"], abs=0.05)
