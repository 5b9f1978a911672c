import json
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

import vdm
from tests.support import as_flags, images, saved, train
from vdm.tasks.common import adapters

BASE = {"model.conditions": ("class",), "model.classes": 3, "training.num_steps_train": 100}
CONFIGS = {
    "masked": lambda keys: images.masked(keys | {"data.dataset": "digits", "model.classes": 10}),
    "dit": lambda keys: images.denoising(keys | {"model.prediction": "x"}),
    "uvit": lambda keys: images.denoising(
        keys | {"model.prediction": "x", "model.network": "uvit"}
    ),
}
KINDS = ["masked", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("dit", "uvit"))]


@pytest.fixture(scope="module", params=KINDS)
def base(request, tmp_path_factory):
    config = CONFIGS[request.param](BASE | {"model.width": 16})
    return train(config, tmp_path_factory.mktemp("base"))["workdir"]


@pytest.fixture(scope="module")
def style(tmp_path_factory):
    """White, and of another size and mode than the base's pictures."""
    folder = tmp_path_factory.mktemp("style")
    Image.new("LA", (30, 20), (255, 255)).save(folder / "white.png")
    (folder / "white.cls").write_text("0")
    return folder


def adapting(base, style, steps, *more):
    keys = {"model.adapter_rank": 2, "data.dataset": "files", "data.path": style}
    keys |= {
        "data.image_size": 8,
        "training.num_steps_train": steps,
        "optimizer.learning_rate": 0.05,
    }
    flags = (f"--checkpoint={base}", f"--workdir={Path(base).parent}/adapters", "--trust_code")
    return (*flags, *(f"--config.{key}={value}" for key, value in keys.items()), *more)


def load(run, **sample):
    return vdm.load(run, {"sample": sample}, trust_code=True)


def test_an_adapter_starts_as_nothing_trains_alone_and_is_saved_alone(base, style, main, tmp_path):
    new = main(*adapting(base, style, 0)).result
    plain = load(base).sample(6, label=0)
    np.testing.assert_array_equal(load(new["workdir"]).sample(6, label=0), plain)

    trained = main(*adapting(base, style, 100)).result
    before, after = saved(base), saved(trained["workdir"])
    for name in (name for name in before if name.startswith("emas/ema/")):
        assert after[name.replace("emas/ema", "frozen/base")].tobytes() == before[name].tobytes()
    assert (after["emas/ema/adapter/up"] == after["params/adapter/up"]).all()
    assert not any("network" in name for name in after if not name.startswith("frozen/"))
    with safe_open(trained["adapter"], "numpy") as file:
        assert sorted(file.keys()) == ["down", "up"] and base in file.metadata()["vdm_adapter"]

    styled = load(base, adapter=trained["adapter"]).sample(6, label=0)
    np.testing.assert_array_equal(styled, load(trained["workdir"]).sample(6, label=0))
    assert styled.mean() > plain.mean() + 0.3 * (load(base)._task.source.levels - 1)

    more = f"--config.training.init_adapter={trained['adapter']}"
    assert main(*adapting(base, style, 0, more)).result["eval_loss"] == trained["eval_loss"]
    with pytest.raises(vdm.UserError, match="trained on other weights"):
        vdm.load(base, weights="raw", trust_code=True).sample(1, adapter=trained["adapter"])
    (tmp_path / "cut").write_bytes(Path(trained["adapter"]).read_bytes()[:-9])
    with pytest.raises(vdm.UserError, match="cut off"):
        load(base, adapter=str(tmp_path / "cut")).sample(1)


def test_a_shared_adapter_learns_a_style_and_trains_on_only_as_a_shared_one(base, style, main):
    shared = "--config.model.adapter_shared"
    trained = main(*adapting(base, style, 100, shared)).result
    styled = load(base, adapter=trained["adapter"]).sample(6, label=0)
    plain = load(base).sample(6, label=0)
    assert styled.mean() > plain.mean() + 0.3 * (load(base)._task.source.levels - 1)
    more = f"--config.training.init_adapter={trained['adapter']}"
    again = main(*adapting(base, style, 0, more, shared))
    assert again.result["eval_loss"] == trained["eval_loss"]
    assert "set model.adapter_shared=True" in main(*adapting(base, style, 0, more)).stderr


def test_a_shared_adapter_is_the_plain_one_with_each_blocks_vector_added_to_every_row():
    keys = {"model.depth": 3, "model.adapter_rank": 2, "model.adapter_shared": True}
    task = vdm.Experiment(images.denoising(keys)).task
    variables, random = jax.jit(task.init)(jax.random.key(0)), np.random.default_rng(0)
    variables = jax.tree.map(lambda x: random.normal(0, 0.4, x.shape), variables)
    shared, z = adapters.own(variables), random.normal(size=(2, 8, 8, 3))
    width = task.config.model.width
    assert sum(x.size for x in shared.values()) == 2 * width * 2 + 3 * (2 + width)
    plain = {
        name: np.array(
            [
                [[row + own for row in shared[name][0, 0]]]
                for own in shared[f"{name}_offset"][:, 0, 0]
            ]
        )
        for name in ("down", "up")
    }
    output = jax.jit(lambda adapter: task.model.denoiser(variables, {}, adapter)(z, 0.5).x)
    np.testing.assert_allclose(output(shared), output(plain), rtol=1e-4, atol=1e-4)
    assert np.abs(output(shared) - output(None)).max() > 0.01


def test_a_base_that_is_missing_or_differs_is_refused(base, style, main, tmp_path):
    assert (
        "needs its base's model" in main(*adapting(base, style, 1, "--config.model.depth=2")).stderr
    )
    own = as_flags(images.masked({"model.adapter_rank": 2}))
    flags = (*own, f"--workdir={tmp_path}/runs")
    assert "needs a base" in main(*flags).stderr
    assert "no finished run" in main(*flags, "--config.training.init_from=emoji_masked").stderr
    assert not (tmp_path / "runs").exists()
    unet = images.denoising({"model.adapter_rank": 2, "model.network": "unet"})
    assert "are for model.network=dit" in main(*as_flags(unet), "--dry_run").stderr


@pytest.mark.parametrize("network", ["dit", "uvit"])
def test_a_new_adapter_changes_no_output_of_a_diffusion_transformer(network):
    keys = {"model.network": network, "model.conditions": ("text",), "model.text_width": 4}
    task = vdm.Experiment(images.denoising(keys | {"model.adapter_rank": 2})).task
    variables, random = jax.jit(task.init)(jax.random.key(0)), np.random.default_rng(0)
    frozen = jax.tree.map(lambda x: random.normal(0, 0.4, x.shape), variables.frozen)
    z, text = random.normal(size=(2, 8, 8, 3)), {"text": random.normal(size=(2, 32, 4))}

    @jax.jit
    def output(adapter):
        return task.model.denoiser(variables.replace(frozen=frozen), text, adapter)(z, 0.5).x

    new = adapters.own(variables)
    np.testing.assert_allclose(output(new), output(None), rtol=1e-5, atol=1e-5)
    for attention in range(new["up"].shape[1]):
        moved = output(new | {"up": new["up"].at[:, attention].set(np.arange(8.0))})
        assert np.abs(moved - output(None)).max() > 1e-3


def test_adapters_mix_by_weight_with_styledrops_two_scales():
    sample = vdm.default_config("masked").sample
    sample.update(adapter_weights=(1, 3), guidance=6, style_guidance=3)
    variables = vdm.Variables({}, {adapters.LOADED: [10.0, 20.0]})
    with_text, without = 4.0, 1.0
    found = adapters.styled(
        sample, variables, lambda a: a or with_text, lambda: without + 6 * (with_text - without)
    )
    each = [a + 2 * (a - with_text) + 5 * (with_text - without) for a in (10, 20)]
    assert found == pytest.approx(np.average(each, weights=(1, 3)))


def test_ranked_samples_are_data_for_a_second_round(main, tmp_path):
    keys = {"model.network": f"{images.HERE}:KnowsShades", "model.prediction": "x"}
    run = train(images.denoising(BASE | keys | {"training.num_steps_train": 0}), tmp_path / "run")
    given = tmp_path / "given"
    given.mkdir()
    for shade in (10, 250, 100):
        Image.new("RGB", (8, 8), (shade, 0, 255 - shade)).save(given / f"{shade}.png")
    Image.new("L", (8, 8)).save(tmp_path / "keep.png")
    keys = {"sample.count": 6, "sample.label": "0,1", "sample.mask": tmp_path / "keep.png"}
    keys |= {"sample.rank_by": given / "250.png", "distances.image_size": 8}
    keys["distances.encoder"] = images.dinov2(tmp_path / "dinov2")
    flags = ("--mode=sample", f"--checkpoint={run['workdir']}", "--trust_code", f"--input={given}")
    result = main(*flags, *(f"--config.{key}={x}" for key, x in keys.items())).result
    best = [json.loads(line) for line in Path(result["best"]).read_text().splitlines()]
    assert [(line["file"], line["label"]) for line in best] == [("00002.png", 0), ("00005.png", 1)]
    assert best[0]["similarity"] == pytest.approx(1, abs=1e-4)

    keys = (f"--config.data.path={result['best']}", "--config.data.caption=in blue")
    main("--config=folder", "--mode=data", *keys, f"--output={tmp_path}/look")
    assert list(np.load(tmp_path / "look/examples.npz")["captions"]) == ["in blue"] * 2
