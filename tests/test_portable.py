"""`export.format=stablehlo`, run as its model card says by a Python that can't import vdm."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import vdm
from tests.support import arrays, images, rain, toy, train

TRAINED = {"training.num_steps_train": 20}
CALL = """
import sys
sys.modules.update(vdm=None, flax=None, optax=None)
{card}
import numpy as np
given = list(np.load("given.npz").values())
np.savez("drawn.npz", *(sampler.call(*(x[:count] for x in given)) for count in (1, 5)))
"""
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return np.float32(RANDOM.normal(size=(5, *shape)))


def classes(_):
    keys = {"model.conditions": ("class",), "model.classes": 3, "sample.guidance": 2.0}
    keys |= {"model.linear_start": True, "sample.linear_guidance": 1.2, "model.prediction": "v"}
    return images.denoising(TRAINED | keys), normal(8, 8, 3), {"label": np.int32([2, 0, 1, 1, 0])}


def pixels(_):
    """It is large enough for the CPU's own kernels."""
    keys = images.EXPORTABLE | {"model.width": 32, "sample.image_size": 16}
    return images.denoising(TRAINED | keys | {"sample.threshold": "dynamic"}), normal(16, 16, 3), {}


def latents(folder):
    train(images.autoencoder(), folder / "autoencoder")
    keys = {"model.autoencoder": str(folder / "autoencoder"), "model.prediction": "v"}
    return images.denoising(TRAINED | keys), normal(4, 4, 2), {}


def variational(_):
    return toy({"sample.steps": 4}), normal(*vdm.Experiment(toy()).task.source.image_shape), {}


def pairs(folder):
    """The first channel is often zero and has a long tail, and the channels come first."""
    targets = arrays.measured(200, (16,))
    targets[..., 0] = np.expm1(arrays.standard(200, (16,))[..., 1]).clip(0)
    targets = targets.swapaxes(1, 2)
    keys = {"data.input_path": arrays.saved(folder / "inputs.npy", targets[..., ::2])}
    keys |= {"data.spatial_dims": 1, "data.channel_axis": "first"}
    config = arrays.config(arrays.saved(folder / "targets.npy", targets), TRAINED | keys)
    return config, normal(2, 16), {"inputs": targets[:5, :, ::2]}


def gaps(folder):
    values = np.int16(100 * arrays.standard(60, (12,), 1)[..., 0])
    keys = {"data.degrade": "mask", "data.degrade_args.at_end": True, "data.spatial_dims": 1}
    config = arrays.config(arrays.saved(folder / "series.npy", values), TRAINED | keys)
    inputs = vdm.Experiment(config).dataset.splits["train"].column("inputs")[:5]
    return config, normal(12), {"inputs": np.float32(inputs[..., 0])}


def exported(main, run, folder, *flags):
    flags += ("--config.export.format=stablehlo", f"--output={folder}", "--trust_code")
    return main("--mode=export", f"--checkpoint={run}", *flags)


def drawn_by_the_card(folder, given, python=sys.executable):
    card = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    np.savez(folder / "given.npz", *given)
    subprocess.run([python, "-I", "-c", CALL.format(card=card)], cwd=folder, check=True)
    return np.load(folder / "drawn.npz").values()


def assert_same(drawn, wanted):
    for samples in drawn:
        assert samples.dtype == wanted.dtype and wanted.std() > 0
        near = {"atol": 1} if wanted.dtype.kind in "iu" else {"rtol": 1e-4, "atol": 1e-4}
        np.testing.assert_allclose(samples, wanted[: len(samples)], **near)


@pytest.fixture(scope="module")
def only_jax(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    packages = (f"jax=={jax.__version__}", "flatbuffers")
    subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
    return folder / "bin/python"


@pytest.mark.parametrize(
    ("case", "is_fresh"),
    [
        (pairs, False),
        (classes, False),
        *(
            pytest.param(case, True, marks=pytest.mark.slow)
            for case in (pixels, latents, classes, pairs, gaps, variational)
        ),
    ],
)
def test_the_sampler_gives_the_models_samples(case, is_fresh, main, tmp_path, request):
    config, noise, conditions = case(tmp_path)
    run, folder = train(config, tmp_path / "run"), tmp_path / "export"
    assert exported(main, run["workdir"], folder).code == 0
    python = request.getfixturevalue("only_jax") if is_fresh else sys.executable
    wanted = vdm.load(run["workdir"], trust_code=True).sample(5, noise=noise, **conditions)
    assert_same(drawn_by_the_card(folder, [noise, *conditions.values()], python), wanted)

    figure = run.get("eval_loss") or run["eval_bpd"]
    assert f"{figure:.4g}" in (folder / "README.md").read_text()
    sampler = jax.export.deserialize(bytearray((folder / "sampler.bin").read_bytes()))
    many = np.arange(37) % 5  # A CPU takes them in two pieces.
    assert_same([sampler.call(*(x[many] for x in (noise, *conditions.values())))], wanted[many])
    assert {"cpu", "cuda", "tpu"} <= {*sampler.platforms}
    assert not re.search("f64|custom_call @(?!shape_assertion)", sampler.mlir_module())
    if case is not variational:  # It has no img2img.
        unasked = exported(main, run["workdir"], tmp_path / "edit", "--config.sample.strength=0.5")
        assert unasked.code == 2 and re.search("strength|img2img", unasked.stderr)
    assert "already holds an export" in exported(main, run["workdir"], folder).stderr


@pytest.mark.slow
def test_captions_are_given_as_their_encoders_tokens(main, tmp_path):
    keys = {"model.conditions": ("text",), "model.text_length": 6, "sample.guidance": 2.0}
    keys |= {"model.text_encoder": str(images.bert(tmp_path / "bert")), "model.prediction": "v"}
    run, noise = (
        train(images.denoising(TRAINED | keys), tmp_path / "run")["workdir"],
        normal(8, 8, 3),
    )
    exported(main, run, tmp_path / "export")
    model, prompts = vdm.load(run, trust_code=True), ["a dark tile", "light"] * 2 + ["a"]
    tokens = np.float32(model._task.conditions._embed(prompts))
    drawn = drawn_by_the_card(tmp_path / "export", [noise, tokens])
    assert_same(drawn, model.sample(5, noise=noise, prompt=prompts))


@pytest.mark.slow
def test_a_model_of_a_grid_is_exported_for_the_part_that_an_input_shows(main, tmp_path):
    fine = rain.rain(40)
    keys = rain.written(tmp_path, fine) | {"data.crop": (12,), "data.static_columns": "height"}
    run = train(arrays.config(keys["data.path"], TRAINED | keys), tmp_path / "run")["workdir"]
    assert "Name an input of that size" in exported(main, run, tmp_path / "export").stderr
    coarse = rain.coarse(fine.isel(time=slice(5)))
    coarse.to_netcdf(tmp_path / "new.nc")
    exported(main, run, tmp_path / "export", f"--config.sample.image={tmp_path}/new.nc")
    noise, inputs = normal(*fine.rain.shape[1:]), np.float32(coarse.rain)
    wanted = vdm.load(run).sample(5, noise=noise, inputs=str(tmp_path / "new.nc"))
    for drawn in drawn_by_the_card(tmp_path / "export", [noise, inputs]):
        np.testing.assert_allclose(drawn, wanted[: len(drawn)], 1e-3, 1e-3)
    assert np.isnan(wanted).any()


def test_a_model_that_starts_from_no_noise_is_refused(main, tmp_path):
    run = train(images.autoencoder({"training.num_steps_train": 0}), tmp_path / "run")["workdir"]
    finished = exported(main, run, tmp_path / "export")
    assert finished.code == 2 and "stablehlo is for variational models and" in finished.stderr
