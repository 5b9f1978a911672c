"""Each port against transformers or diffusers: on real weights, or where there are none to be had
on random ones."""

import re
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import Image

import vdm
from tests.support import as_flags, images, saved, shared, train
from vdm.diffusion import guidance
from vdm.diffusion.samplers import GRIDS, SAMPLERS, ddim, uniform_grid
from vdm.pretrained import layers, perceptual
from vdm.pretrained.dinov2 import ImageEncoder
from vdm.pretrained.hub import Repository
from vdm.pretrained.judge import Judge
from vdm.pretrained.text import TextEncoder
from vdm.tasks.denoising.model import is_wide

pytestmark = pytest.mark.slow

DDPM = "google/ddpm-cifar10-32"
TEXTS = ["", "grinning face with big eyes", "flag: Côte d’Ivoire " * 30]
RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def torch():
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def planes(torch, x):
    return torch.tensor(np.moveaxis(np.asarray(x, np.float32), -1, 1))


def last(x):
    return np.moveaxis(x.numpy(), 1, -1)


def disturbed(torch, model):
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def assert_encodes_alike(name, theirs, tokenizer):
    inputs = tokenizer(
        TEXTS, padding="max_length", truncation=True, max_length=70, return_tensors="pt"
    )
    is_real = inputs["attention_mask"].numpy().astype(bool)
    expected = theirs(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
    ours = TextEncoder(Repository(str(name), "key"), 70)
    found = ours(TEXTS)
    np.testing.assert_array_equal(found.is_real, is_real)
    expected = expected.last_hidden_state.numpy() * is_real[..., None]
    np.testing.assert_allclose(found.tokens, expected, atol=2e-5)
    assert ours.too_long(TEXTS) == TEXTS[-1:]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-t5/t5-small", "T5EncoderModel"),
        ("google/flan-t5-small", "T5EncoderModel"),
        ("sentence-transformers/all-MiniLM-L6-v2", "BertModel"),
    ],
)
def test_text_encoders_on_real_weights(name, kind):
    import transformers

    theirs = getattr(transformers, kind).from_pretrained(name)
    assert_encodes_alike(name, theirs, transformers.AutoTokenizer.from_pretrained(name))


@pytest.mark.parametrize("is_whole", [False, True])
def test_clips_text_tower_alone_and_in_the_whole_model(is_whole, torch, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
    }
    if is_whole:
        model = transformers.CLIPModel(
            transformers.CLIPConfig(text_config=sizes, vision_config=sizes)
        )
    else:
        model = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes))
    disturbed(torch, model).save_pretrained(tmp_path, max_shard_size="1MB")
    tokenizer.save_pretrained(tmp_path)
    assert_encodes_alike(tmp_path, model.text_model if is_whole else model, tokenizer)


@pytest.mark.parametrize(("is_real", "size"), [(True, 224), (True, 56), (False, 42)])
def test_dinov2(is_real, size, torch, tmp_path):
    import transformers

    name = "facebook/dinov2-small" if is_real else str(tmp_path)
    if not is_real:
        config = transformers.Dinov2Config(
            hidden_size=32, num_hidden_layers=2, num_attention_heads=4, use_swiglu_ffn=True
        )
        disturbed(torch, transformers.Dinov2Model(config)).save_pretrained(tmp_path)
    picture = np.asarray(
        Image.open(shared("data/openmoji-captions/images/1F600.png")).convert("RGB")
    )
    ours = ImageEncoder(Repository(name, "key"), size)
    theirs = transformers.Dinov2Model.from_pretrained(name)(planes(torch, [ours.pixels(picture)]))
    np.testing.assert_allclose(ours(picture[None]), theirs.last_hidden_state, atol=5e-4)


def test_ddpms_noise_and_a_whole_ddim_trajectory(torch):
    import diffusers

    unet, model = diffusers.UNet2DModel.from_pretrained(DDPM), vdm.load(f"hf://{DDPM}")
    scheduler = diffusers.DDIMScheduler.from_pretrained(DDPM, timestep_spacing="trailing")
    z, steps = RANDOM.standard_normal((3, 32, 32, 3), np.float32), np.array([0, 400, 999])
    squares = scheduler.alphas_cumprod[steps].double().numpy()
    found = model.predict_noise(z, np.log((1 - squares) / squares))
    np.testing.assert_allclose(
        found, last(unet(planes(torch, z), torch.tensor(steps)).sample), atol=1e-3
    )

    scheduler.set_timesteps(20)
    theirs = [planes(torch, z)]
    for t in scheduler.timesteps:
        noise = unet(theirs[-1], t).sample
        theirs.append(
            scheduler.step(noise, t, theirs[-1], use_clipped_model_output=True).prev_sample
        )
    parts = model._task.model
    times = uniform_grid(parts.schedule, 20)

    @jax.jit
    def step(variables, z, times):
        denoiser = guidance.clipped(parts.denoiser(variables, {}), parts.schedule)
        return ddim(denoiser, parts.schedule, times, z, None)

    for i in range(20):
        z = step(model._variables, z, times[i : i + 2])
        np.testing.assert_allclose(z, last(theirs[i + 1]), atol=1e-3)


def test_ddpm_samples_evaluates_and_fine_tunes_from_the_command_line(main, tmp_path):
    few = ("batch_size_train=2", "batch_size_eval=8", "num_steps_eval=2", "eval_repeats=1")
    flags = (f"--checkpoint=hf://{DDPM}", f"--workdir={tmp_path}", "--config.sample.count=0")
    flags += (
        f"--config.data.path={shared('data/cifar10-mini')}",
        *(f"--config.training.{x}" for x in few),
    )
    drawn = main(
        "--mode=sample", *flags, "--config.sample.count=1", "--config.sample.steps=2"
    ).result
    assert Image.open(f"{drawn['output']}/00000.png").size == (32, 32)
    before = main("--mode=eval", *flags).result
    assert 0.015 < before["eval_loss"] < 0.05 and before["changes"] == []
    assert is_wide(vdm.load(f"hf://{DDPM}").config.sample)
    tuned = main(*flags, "--config.training.num_steps_train=2").result
    assert 0 < abs(tuned["eval_loss"] - before["eval_loss"]) < 0.003


@pytest.mark.parametrize(
    "settings",
    [
        {"thresholding": True, "dynamic_thresholding_ratio": 0.9, "sample_max_value": 1.5},
        {"clip_sample_range": 0.6},
        {"clip_sample": False, "timestep_spacing": "trailing"},
    ],
    ids=range(3),
)
def test_a_pipelines_settings_give_its_own_trajectory(settings, torch, tmp_path):
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = disturbed(torch, diffusers.UNet2DModel(8, block_out_channels=(32,), **blocks))
    scheduler = diffusers.DDIMScheduler(num_train_timesteps=200, **settings)
    diffusers.DDIMPipeline(unet, scheduler).save_pretrained(tmp_path)
    scheduler.set_timesteps(5)
    theirs = planes(torch, z := RANDOM.standard_normal((2, 8, 8, 3), np.float32))
    for t in scheduler.timesteps:
        noise = unet(theirs, t).sample
        theirs = scheduler.step(noise, t, theirs, use_clipped_model_output=True).prev_sample
    model = vdm.load(tmp_path)
    sample, schedule = model.config.sample, model._task.model.schedule
    denoiser = model._task._sampling._denoiser(model._variables, {}, len(z), None)
    ours = SAMPLERS[sample.sampler](denoiser, schedule, GRIDS[sample.grid](schedule, 5), z, None)
    np.testing.assert_allclose(ours, last(theirs), atol=2e-3)


def test_a_unet_with_diffusers_defaults_in_a_pipelines_folder(torch, tmp_path):
    import diffusers

    blocks = {
        "down_block_types": ("AttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "AttnUpBlock2D"),
    }
    unet = disturbed(torch, diffusers.UNet2DModel(8, block_out_channels=(32, 64), **blocks))
    scheduler = diffusers.DDPMScheduler(
        200, beta_schedule="scaled_linear", prediction_type="v_prediction"
    )
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(tmp_path)
    z, square = (
        RANDOM.standard_normal((2, 8, 8, 3), np.float32),
        float(scheduler.alphas_cumprod[120]),
    )
    expected = square**0.5 * last(unet(planes(torch, z), 120).sample) + (1 - square) ** 0.5 * z
    found = vdm.load(tmp_path).predict_noise(z, np.log((1 - square) / square))
    np.testing.assert_allclose(found, expected, atol=2e-4)

    diffusers.UNet2DModel(8, block_out_channels=(32, 32), act_fn="mish", **blocks).save_pretrained(
        tmp_path / "unet"
    )
    with pytest.raises(vdm.UserError, match="act_fn='mish'"):
        vdm.load(tmp_path)


@pytest.mark.parametrize("mixes", [True, False])
def test_an_autoencoder_of_diffusers_encodes_decodes_and_serves_latent_diffusion(
    mixes, torch, tmp_path
):
    import diffusers

    theirs = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=(16, 32, 32),
        norm_num_groups=8,
        use_quant_conv=mixes,
        use_post_quant_conv=mixes,
    )
    disturbed(torch, theirs).to(torch.bfloat16).save_pretrained(tmp_path / "vae")
    theirs, model = theirs.float(), vdm.load(tmp_path / "vae")
    network, own = model._task._network, {"params": model._variables.params["network"]}
    x = RANDOM.uniform(-1, 1, (2, 16, 24, 3)).astype(np.float32)
    latent = theirs.encode(planes(torch, x)).latent_dist
    moments = np.concatenate([last(latent.mean), last(latent.std)], axis=-1)
    np.testing.assert_allclose(
        jax.jit(network.apply, static_argnames="method")(own, x, method="encode"),
        moments,
        atol=1e-4,
    )
    np.testing.assert_allclose(
        jax.jit(network.apply)(own, x), last(theirs.decode(latent.mean).sample), atol=2e-4
    )

    run = train(images.denoising({"model.autoencoder": str(tmp_path / "vae")}), tmp_path / "run")
    assert saved(run["workdir"])["stats/latent_scale"].shape == (4,)


def test_stable_diffusions_autoencoder_on_its_real_weights(torch):
    import diffusers

    name = "stabilityai/sd-vae-ft-mse"
    theirs, model = diffusers.AutoencoderKL.from_pretrained(name), vdm.load(f"hf://{name}")
    picture = Image.open(shared("data/openmoji-captions/images/1F600.png")).convert("RGB").reduce(2)
    x = np.asarray(picture, np.float32)[None] / 127.5 - 1
    network, own = model._task._network, {"params": model._variables.params["network"]}
    latent = theirs.encode(planes(torch, x)).latent_dist.mean
    encode = jax.jit(network.apply, static_argnames="method")
    np.testing.assert_allclose(encode(own, x, method="encode")[..., :4], last(latent), atol=5e-3)
    rebuilt = encode(own, last(latent), method="decode")
    np.testing.assert_allclose(rebuilt, last(theirs.decode(latent).sample), atol=1e-3)


@pytest.mark.parametrize("source", ["ours", "theirs"])
def test_diffusers_loads_an_export_and_draws_the_same_picture(source, torch, main, tmp_path):
    import diffusers

    keys = {"model.network": "unet", "model.multipliers": (1, 2), "model.attention_levels": (0,)}
    keys |= {"model.network_args.groups": 2, "model.head_width": 4, "model.schedule": "linear"}
    keys |= {"sample.threshold": "static", "training.num_steps_train": 20}
    name = (
        train(images.denoising(keys), tmp_path / "run")["workdir"]
        if source == "ours"
        else f"hf://{DDPM}"
    )
    flags = (f"--checkpoint={name}", "--trust_code", f"--output={tmp_path}/out")
    assert main("--mode=export", *flags, "--config.export.format=diffusers").result
    pipeline, model = (
        diffusers.DDPMPipeline.from_pretrained(tmp_path / "out"),
        vdm.load(name, trust_code=True),
    )
    side, scheduler = pipeline.unet.config.sample_size, pipeline.scheduler
    z, steps = RANDOM.standard_normal((2, side, side, 3), np.float32), torch.tensor([20, 700])
    ours = model.denoiser()(jax.numpy.array(z), jax.numpy.array([21, 701]) / 1000).eps
    np.testing.assert_allclose(ours, last(pipeline.unet(planes(torch, z), steps).sample), atol=1e-4)
    levels = model.schedule(jax.numpy.array([21, 701]) / 1000)
    np.testing.assert_allclose(levels.alpha**2, scheduler.alphas_cumprod[steps], rtol=1e-4)

    ddim_pipeline = diffusers.DDIMPipeline(pipeline.unet, scheduler)
    options = {"num_inference_steps": 10, "use_clipped_model_output": True, "output_type": "np"}
    theirs = ddim_pipeline(generator=torch.Generator().manual_seed(0), **options).images
    noise = last(torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0)))
    drawn = model.sample(1, noise=noise, steps=10, sampler="ddim")
    np.testing.assert_allclose(drawn, 255 * theirs, atol=1)


def test_diffusers_loads_a_lora_as_its_card_says(torch, main, tmp_path):
    """The pictures are one colour, so that two steps move the noise far."""
    Image.new("RGB", (32, 32), "red").save(tmp_path / "red.png")
    keys = {"data.dataset": "files", "data.path": tmp_path / "red.png", "sample.count": 0}
    keys |= {"training.num_steps_train": 2, "training.num_steps_lr_warmup": 0}
    keys |= {"training.batch_size_train": 1, "training.batch_size_eval": 1}
    flags = ("--config=lora", f"--checkpoint=hf://{DDPM}", f"--workdir={tmp_path}/runs")
    run = main(*flags, *(f"--config.{key}={x}" for key, x in keys.items())).result["workdir"]
    flags = (f"--checkpoint={run}", "--config.export.format=diffusers", f"--output={tmp_path}/out")
    assert main("--mode=export", *flags).result
    card = re.search(r"```python\n(.*)picture =", (tmp_path / "out/README.md").read_text(), re.S)[1]
    exec(card.replace("path/to/this/folder", str(tmp_path / "out")), names := {"__name__": "card"})

    z, times = RANDOM.standard_normal((2, 32, 32, 3), np.float32), np.float32([21, 701]) / 1000
    theirs = last(names["pipeline"].unet(planes(torch, z), torch.tensor([20, 700])).sample)
    ours, base = (jax.jit(vdm.load(x).denoiser())(z, times).eps for x in (run, f"hf://{DDPM}"))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert np.abs(ours - base).max() > 0.01


def test_dinov2s_positions_are_resized_as_in_its_own_code(torch):
    from vdm.pretrained.dinov2 import _bicubic

    table = torch.randn(1, 1, 37, 37)
    theirs = torch.nn.functional.interpolate(table, scale_factor=16.1 / 37, mode="bicubic")
    resize = _bicubic(37, 16, 0.1)
    np.testing.assert_allclose(resize @ table[0, 0].numpy() @ resize.T, theirs[0, 0], atol=1e-4)


def test_inception_and_its_figures_are_torch_fidelitys(torch, main, tmp_path, monkeypatch):
    """The real weights aren't to be had here, so these are random."""
    for part in ("", ".datasets", ".transforms", ".transforms.functional"):
        monkeypatch.setitem(
            sys.modules,
            f"torchvision{part}",
            mock.MagicMock(CIFAR10=object, CIFAR100=object, STL10=object),
        )
    import safetensors.torch
    from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_prc
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    from vdm.evaluation import distances
    from vdm.pretrained.inception import Inception

    with monkeypatch.context() as patch:  # With a path, it downloads nothing.
        patch.setattr(torch, "load", lambda *_, **__: {})
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        theirs = FeatureExtractorInceptionV3("", ["2048", "logits_unbiased"], "unread").eval()
    for name, x in theirs.state_dict().items():
        if x.is_floating_point():
            spread = (2 / x[0].numel()) ** 0.5 if x.ndim > 1 else 0.1
            x.normal_(float(name.endswith(("bn.weight", "running_var"))), spread)
    safetensors.torch.save_file(theirs.state_dict(), weights := tmp_path / "inception.safetensors")
    ours = Inception(str(weights), "key")
    large, small = (
        RANDOM.integers(256, size=(1, 400, 350, 3), dtype=np.uint8),
        images.Shades().load()["test"]["images"],
    )
    for pictures in (large, small):
        features, logits = theirs(torch.tensor(pictures).permute(0, 3, 1, 2))
        np.testing.assert_allclose(ours(pictures), features, atol=2e-4 * float(features.max()))

    others = RANDOM.normal(size=(3000, 2048)) * features.numpy().std() + features.numpy().mean(0)
    reference = metric_fid.fid_features_to_statistics(torch.tensor(others))
    np.savez(tmp_path / "reference.npz", **reference)
    (tmp_path / "drawn").mkdir()
    for i, picture in enumerate(small):
        Image.fromarray(picture).save(tmp_path / f"drawn/{i}.png")
    keys = {"distances.encoder": "", "distances.inception": weights}
    flags = as_flags(images.denoising(keys | {"distances.reference": tmp_path / "reference.npz"}))
    result = main("--mode=eval", *flags, f"--input={tmp_path}/drawn").result
    own = metric_fid.fid_features_to_statistics(features.double())
    (fid,) = metric_fid.fid_statistics_to_metric(own, reference, False).values()
    assert (
        result["eval_fid"] == pytest.approx(fid, rel=1e-3) and result["eval_inception_score"] >= 1
    )
    np.testing.assert_allclose(ours.logits(ours(small)), logits, atol=1e-3 * float(logits.max()))

    a, b = RANDOM.normal(size=(2, 500, 6)) + np.array([0, 0.5])[:, None, None]
    shuffled = torch.tensor(np.random.default_rng(0).permutation(a))
    score = metric_isc.isc_features_to_metric(shuffled, shuffle=False)["inception_score_mean"]
    assert distances.inception_score(a) == pytest.approx(score)
    kid = metric_kid.kernel_mmd(a, b)
    assert distances.kernel(a, b) == pytest.approx(kid)
    found = distances.by_neighbours(a, b)
    both = metric_prc.calculate_precision_recall_full(torch.tensor(a), torch.tensor(b), 5)
    assert (found["precision"], found["recall"]) == pytest.approx(both)


def test_the_perceptual_resnet(torch):
    import transformers

    def renamed(name):
        for ours, theirs in {
            r"^conv1": "embedder.embedder.convolution",
            r"^bn1": "embedder.embedder.normalization",
            r"^layer(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers",
            r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
            r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
            r"downsample.0": "shortcut.convolution",
            r"downsample.1": "shortcut.normalization",
        }.items():
            name = re.sub(ours, theirs, name)
        return name

    weights = Repository("timm/resnet18.a1_in1k", "key").weights()
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = transformers.ResNetModel(transformers.ResNetConfig(**sizes)).eval()
    model.load_state_dict(
        {renamed(n): torch.tensor(x) for n, x in weights.items() if "fc" not in n}
    )
    x = RANDOM.normal(size=(2, 62, 70, 3)).astype(np.float32)
    expected = model(planes(torch, x), output_hidden_states=True).hidden_states[1:3]
    for ours, theirs in zip(
        perceptual.features(layers.Scope(weights), x)[1:], expected, strict=True
    ):
        np.testing.assert_allclose(ours, last(theirs), atol=1e-3)


def test_the_judges_perplexity_is_that_of_transformers(torch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, nats, count = "distilbert/distilgpt2", 0.0, 0
    theirs, tokenizer = (x.from_pretrained(name) for x in (AutoModelForCausalLM, AutoTokenizer))
    for ids in tokenizer(TEXTS[1:]).input_ids:
        for part in (ids[i : i + 256] for i in range(0, len(ids), 256)):
            given = torch.tensor([[tokenizer.bos_token_id, *part]])
            nats += theirs(given, labels=given).loss.item() * len(part)
            count += len(part)
    ours = Judge(Repository(name, "key")).perplexity(TEXTS[1:])
    assert ours == pytest.approx(np.exp(nats / count), rel=1e-4)
