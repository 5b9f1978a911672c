"""test_contract.py puts a LoRA on every task, and test_ports.py gives one to diffusers."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image
from safetensors.numpy import load_file

import vdm
from tests.support import as_flags, images, saved, toy, train
from vdm.tasks.common import lora

BASE = {"model.conditions": ("class",), "model.classes": 3, "model.prediction": "x"}
BASE |= {"training.num_steps_train": 60, "sample.sampler": "ddim", "sample.guidance": 2.0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(images.denoising(BASE), tmp_path_factory.mktemp("base"))["workdir"]


def adapting(base, folder, colour, **keys):
    (folder / colour).mkdir(exist_ok=True)
    Image.new("RGB", (12, 12), colour).save(folder / colour / "one.png")
    (folder / colour / "one.cls").write_text("0")
    keys = {
        "data.dataset": "files",
        "data.path": folder / colour,
        "data.image_size": 8,
        "model.lora_rank": 2,
        "training.num_steps_train": 40,
        "optimizer.learning_rate": 0.05,
    } | keys
    flags = ("--config=lora", f"--checkpoint={base}", f"--workdir={folder}/runs", "--trust_code")
    return (*flags, *(f"--config.{key}={value}" for key, value in keys.items()))


def load(run, **sample):
    return vdm.load(run, {"sample": sample}, trust_code=True)


def test_loras_train_alone_mix_in_the_weights_and_are_merged_by_an_export(base, main, tmp_path):
    red, blue = (main(*adapting(base, tmp_path, colour)).result for colour in ("red", "blue"))
    before, after = saved(base), saved(red["workdir"])
    weights = {n.removeprefix("emas/ema/"): x for n, x in before.items() if "emas/ema/" in n}
    assert all((after[f"frozen/base/{name}"] == x).all() for name, x in weights.items())
    assert all("/adapter/" in name for name in after if name.startswith(("params", "emas")))

    samples = load(red["workdir"]).sample(4, label=0)
    assert samples[..., 0].mean() > samples[..., 2].mean() + 100
    np.testing.assert_array_equal(load(base, adapter=red["adapter"]).sample(4, label=0), samples)
    main(
        "--mode=export", f"--checkpoint={red['workdir']}", "--trust_code", f"--output={tmp_path}/x"
    )
    assert load_file(tmp_path / "x/model.safetensors").keys() == {f"params/{n}" for n in weights}
    for model in (load(tmp_path / "x"), load(base, adapter=str(tmp_path / "x"))):
        np.testing.assert_allclose(model.sample(4, label=0), samples, atol=1)

    by_hand = load(base)
    kernels = flatten_dict(by_hand._variables.params, sep="/")
    for result, scale in ((red, 0.8 * 0.25), (blue, 0.8 * 0.75)):
        file = load_file(result["adapter"])
        for name in {name.rpartition("/")[0] for name in file}:
            kernels[name] = kernels[name] + scale * file[f"{name}/down"] @ file[f"{name}/up"]
    leaves = jax.tree.unflatten(
        jax.tree.structure(by_hand._variables.params),
        [kernels[name] for name in sorted(kernels, key=lambda name: name.split("/"))],
    )
    by_hand._variables = by_hand._variables.replace(params=leaves)
    both = {"adapter": (red["adapter"], blue["workdir"]), "adapter_weights": (1, 3)}
    mixed = load(base, **both, style_guidance=0.8).sample(4, label=0)
    np.testing.assert_allclose(mixed, by_hand.sample(4, label=0), atol=1)

    again = {"training.init_adapter": red["adapter"], "training.num_steps_train": 0}
    assert main(*adapting(base, tmp_path, "red", **again)).result["eval_loss"] == red["eval_loss"]
    for key, value, words in (
        ("model.lora_rank", 3, "Set model.lora_rank to that"),
        ("model.lora_layers", "*/own", "set model.lora_layers as it had them"),
    ):
        assert words in main(*adapting(base, tmp_path, "red", **again, **{key: value})).stderr

    tuned = {"training.init_from": red["workdir"], "training.num_steps_train": 0}
    whole = train(images.denoising(BASE | tuned), tmp_path / "whole")["workdir"]
    np.testing.assert_allclose(load(whole).sample(4, label=0), samples, atol=1)


def test_a_variational_model_keeps_its_schedule_and_its_bound_falls(main, tmp_path):
    keys = {"model.network": "unet", "model.sm_n_layer": 0, "model.sm_n_embd": 8}
    keys |= {"model.gamma_type": "learnable_pinned", "training.num_steps_train": 10}
    base = train(toy(keys), tmp_path / "base")
    keys |= {"model.lora_rank": 2, "training.init_from": base["workdir"]}
    run = train(toy(keys | {"training.num_steps_train": 100}), tmp_path / "lora")
    assert run["eval_bpd"] < base["eval_bpd"] - 0.1
    flags = (f"--checkpoint={run['workdir']}", "--trust_code", f"--output={tmp_path}/merged")
    before, adapted, merged = map(
        load, (base["workdir"], run["workdir"], main("--mode=export", *flags).result["output"])
    )
    np.testing.assert_array_equal(adapted.gamma([0.2, 0.7]), before.gamma([0.2, 0.7]))
    pictures = merged.sample(2, steps=2)
    bits = (model.bits_per_dim(pictures, draws=4) for model in (adapted, merged))
    np.testing.assert_allclose(*bits, rtol=1e-4)


def test_patterns_choose_the_kernels_and_new_factors_change_nothing():
    keys = {"model.lora_rank": 2, **images.EXPORTABLE}

    def adapted(*patterns):
        task = vdm.Experiment(images.denoising(keys | {"model.lora_layers": patterns})).task
        shapes = jax.eval_shape(task.init, jax.random.key(0))
        return shapes.frozen["base"], lora.factors_of(shapes.params["adapter"])

    base, every = adapted()
    assert every.keys() == {path for path in flatten_dict(base) if path[-1] == "kernel"}
    assert [x.shape for x in every["network", "conv_in", "kernel"].values()] == [(27, 2), (2, 8)]
    some = adapted("*/own/[qv]", "network/conv_in")[1]
    assert {path[-2] for path in some} == {"q", "v", "conv_in"}

    weights = {"kernel": np.float32(np.random.default_rng(0).normal(size=(3, 3, 4, 5)))}
    factors = lora.new(jax.random.key(0), weights, 2, ())
    assert (lora.merged(weights, [factors])["kernel"] == weights["kernel"]).all()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model.lora_rank": 2}, "needs a base"),
        ({"model.lora_rank": 2, "model.lora_layers": "*/bias"}, "matches no matrix or kernel"),
        ({"model.lora_layers": "*"}, "model.lora_rank is 0"),
        ({"model.lora_rank": 2, "model.adapter_rank": 2}, "but not both"),
    ],
)
def test_a_mistake_is_named(keys, words, main, tmp_path):
    finished = main(*as_flags(images.denoising(keys)), f"--workdir={tmp_path}")
    assert finished.code == 2 and words in finished.stderr
