import json
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from ml_collections import ConfigDict
from PIL import Image
from safetensors import safe_open

import vdm
from tests.support import as_flags, images, saved, train
from vdm.tasks.common import styledrop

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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_unet_from_diffusers_takes_an_adapter(style, main, tmp_path):
    run = train(images.denoising(images.EXPORTABLE), tmp_path / "run")["workdir"]
    flags = ("--mode=export", f"--checkpoint={run}", "--config.export.format=diffusers")
    base = main(*flags, "--trust_code", f"--output={tmp_path}/pipeline").result["output"]
    small = ("--config.training.batch_size_train=4", "--config.sample.count=0")
    small += ("--config.training.num_steps_lr_warmup=0", "--config.training.eval_repeats=1")
    trained = main(*adapting(base, style, 20, *small)).result
    styled = load(base, adapter=trained["adapter"]).sample(2, steps=4)
    np.testing.assert_array_equal(styled, load(trained["workdir"]).sample(2, steps=4))
    assert styled.mean() > load(base).sample(2, steps=4).mean()


def disturbed(keys):
    """A task with an adapter, and random variables, since layers that start at 0 hide others."""
    task, random = vdm.Experiment(images.denoising(keys)).task, np.random.default_rng(0)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    return task, jax.tree.map(lambda x: np.float32(random.normal(0, 0.4, x.shape)), shapes)


Z = np.float32(np.random.default_rng(1).normal(size=(2, 8, 8, 3)))


def test_a_shared_adapter_is_the_plain_one_with_each_blocks_vector_added_to_every_row():
    keys = {"model.depth": 2, "model.adapter_rank": 2, "model.adapter_shared": True}
    task, variables = disturbed(keys)
    shared, width = variables.params["adapter"], task.config.model.width
    assert sum(x.size for x in shared.values()) == 2 * width * 2 + 2 * (2 + width)
    plain = {
        name: np.array(
            [
                [[row + own for row in shared[name][0, 0]]]
                for own in shared[f"{name}_offset"][:, 0, 0]
            ]
        )
        for name in ("down", "up")
    }
    output = jax.jit(
        lambda x: task.denoiser(variables.replace(params={"adapter": x}), {})(Z, 0.5).x
    )
    np.testing.assert_allclose(output(shared), output(plain), rtol=1e-4, atol=1e-4)
    assert np.abs(output(plain) - output(plain | {"up": 0 * plain["up"]})).max() > 0.01


class Attending(nn.Module):
    """Eleven of Flax's own attentions in a row. With `branches` it adds an adapter's by itself."""

    remat: bool = False

    @nn.compact
    def __call__(self, z, time, condition, keys, branches=None):
        h = z.reshape(len(z), 2, -1)[..., :4]
        for i in range(11):
            block = (nn.remat(Block) if self.remat else Block)(name=f"block_{i}")
            h = block(h, branches and jax.tree.map(lambda x, i=i: x[i, 0], branches))
        return z * h.mean()


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, branch):
        h = nn.MultiHeadDotProductAttention(1)(x)
        return nn.tanh(x + h + (nn.gelu(h @ branch["down"]) @ branch["up"] if branch else 0))


class Doubling(vdm.DenoisingTask):
    """It has a gradient of its own, and its loss is the network's mean output."""

    def loss(self, variables, batch, context):
        x, predict, _ = self.inputs(variables, batch, context)
        return vdm.Loss(predict(x, context.uniforms).mean(axis=(1, 2, 3)))

    def gradient(self, variables, batch, context, scale):
        return super().gradient(variables, batch, context, 2 * scale)


def test_an_adapter_wraps_any_attention_in_order_through_remat_and_a_tasks_own_gradient():
    keys = {"task": f"{__file__}:Doubling", "model.network": f"{__file__}:Attending"}
    task, variables = disturbed(keys | {"model.adapter_rank": 2})
    batch = {"images": np.full((2, 8, 8, 3), 255, np.uint8)}
    context = vdm.Context(jax.random.split(jax.random.key(0)), np.float32([0.5, 0.5]), True, True)
    found = jax.jit(task.gradient)(variables, batch, context, 1.0)[0]["adapter"]

    def total(adapter):
        base = {"params": variables.frozen["base"]["network"]}
        return 4 * Attending().apply(base, 0 * Z + 1, None, {}, None, adapter).mean()

    truth = jax.jit(jax.grad(total))(variables.params["adapter"])
    for name in ("down", "up"):
        np.testing.assert_allclose(found[name], truth[name], rtol=1e-3, atol=1e-7)
    assert np.abs(truth["up"]).max() > 1e-3


def test_a_base_that_is_missing_or_differs_is_refused(base, style, main, tmp_path):
    assert (
        "needs its base's model" in main(*adapting(base, style, 1, "--config.model.depth=2")).stderr
    )
    own = as_flags(images.masked({"model.adapter_rank": 2}))
    flags = (*own, f"--workdir={tmp_path}/runs")
    assert "needs a base" in main(*flags).stderr
    assert "no finished run" in main(*flags, "--config.training.init_from=emoji_masked").stderr
    assert not (tmp_path / "runs").exists()
    bare = images.denoising({"model.adapter_rank": 2, "model.network": f"{images.HERE}:Linear"})
    assert "Linear has none" in main(*as_flags(bare), "--dry_run").stderr


UNET = {"model.multipliers": (1, 2), "model.attention_levels": (0,)}


@pytest.mark.parametrize(
    ("network", "keys", "shape"),
    [("dit", {}, (1, 2, 2, 8)), ("uvit", {}, (1, 1, 2, 8)), ("unet", UNET, (4, 2, 2, 16))],
)
def test_each_attention_of_our_networks_has_a_branch_that_starts_as_nothing(network, keys, shape):
    keys |= {"model.network": network, "model.conditions": ("text",), "model.text_width": 4}
    task, variables = disturbed(keys | {"model.adapter_rank": 2})
    text = {"text": np.random.default_rng(0).normal(size=(2, 32, 4))}
    own = variables.params["adapter"]
    assert own["up"].shape == shape

    @jax.jit
    def change(up):
        adapted = task.denoiser(variables.replace(params={"adapter": own | {"up": up}}), text)
        plain = task.denoiser(variables.replace(params=variables.frozen["base"]), text)
        return abs(adapted(Z, 0.5).x - plain(Z, 0.5).x).max()

    assert change(0 * own["up"]) < 1e-5
    for place in np.ndindex(shape[:2]):
        one = np.zeros_like(own["up"])
        one[place] = own["up"][place]
        assert change(one) > 5e-5


def test_adapters_mix_by_weight_with_styledrops_two_scales():
    sample = ConfigDict({"guidance": 6, "style_guidance": 3})
    attention = {name: {"kernel": np.ones((1, 1))} for name in ("q", "k", "v", "out")}
    loaded = [{name: np.full((1, 1, 1, 1), x) for name in ("down", "up")} for x in (10.0, 20.0)]
    with_text, without = 4.0, 1.0

    def predict(params, is_guided):
        if branch := params["own"].get("adapter_branch"):
            return branch["up"].item()
        return without + 6 * (with_text - without) if is_guided else with_text

    each = [a + 2 * (a - with_text) + 5 * (with_text - without) for a in (10, 20)]
    found = styledrop.guided(sample, {"own": attention}, loaded, (0.25, 0.75), predict)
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
