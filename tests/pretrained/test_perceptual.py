import numpy as np
import pytest
import safetensors.numpy
from scipy import ndimage

import vdm
from tests.support import train
from tests.support.images import autoencoder
from vdm.pretrained import perceptual
from vdm.pretrained.hub import Repository


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """A folder with a thin ResNet of random weights, and those weights."""
    random, weights = np.random.default_rng(0), {}
    for convolution, norm, shape in (
        ("conv1", "bn1", (4, 3, 7, 7)),
        *((f"layer1.{i}.conv{j}", f"layer1.{i}.bn{j}", (4, 4, 3, 3)) for i in "01" for j in "12"),
        ("layer2.0.conv1", "layer2.0.bn1", (6, 4, 3, 3)),
        ("layer2.0.conv2", "layer2.0.bn2", (6, 6, 3, 3)),
        ("layer2.0.downsample.0", "layer2.0.downsample.1", (6, 4, 1, 1)),
    ):
        weights[f"{convolution}.weight"] = random.normal(size=shape) / np.prod(shape[1:]) ** 0.5
        for name in ("weight", "bias", "running_var"):
            weights[f"{norm}.{name}"] = random.uniform(0.5, 1.5, shape[0])
        weights[f"{norm}.running_mean"] = random.normal(size=shape[0])
    folder = tmp_path_factory.mktemp("resnet")
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return str(folder), weights


def features_by_scipy(weights, picture):
    def layer(convolution, norm, x, stride=1):
        planes = [
            sum(ndimage.correlate(*pair, mode="constant") for pair in zip(x, kernel, strict=True))
            for kernel in weights[f"{convolution}.weight"]
        ]
        names = ("weight", "bias", "running_mean", "running_var")
        gain, bias, mean, variance = (weights[f"{norm}.{n}"][:, None, None] for n in names)
        return (np.array(planes)[:, ::stride, ::stride] - mean) / (
            variance + 1e-5
        ) ** 0.5 * gain + bias

    def branch(name, x, stride=1):
        h = layer(f"{name}.conv1", f"{name}.bn1", x, stride).clip(0)
        return layer(f"{name}.conv2", f"{name}.bn2", h)

    x = (picture / 2 + 0.5 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    stem = layer("conv1", "bn1", np.kron(x.transpose(2, 0, 1), np.ones((1, 2, 2))), 2).clip(0)
    x = ndimage.maximum_filter(stem, (1, 3, 3), mode="nearest")[:, ::2, ::2]
    for name in ("layer1.0", "layer1.1"):
        x = (x + branch(name, x)).clip(0)
    skip = layer("layer2.0.downsample.0", "layer2.0.downsample.1", x, 2)
    found = (stem, x, (skip + branch("layer2.0", x, 2)).clip(0))
    return [y / np.sqrt(np.sum(y * y, axis=0) + 1e-6) for y in found]


@pytest.mark.parametrize("channels", [1, 3])
def test_the_distance_is_that_between_unit_features(resnet, channels):
    folder, weights = resnet
    first, second = np.random.default_rng(1).uniform(-1, 1, (2, 9, 12, channels))
    pairs = zip(*(features_by_scipy(weights, x) for x in (first, second)), strict=True)
    expected = np.mean([np.sum((a - b) ** 2, axis=0).mean() for a, b in pairs])
    distance = perceptual.PerceptualDistance(Repository(folder, "key"))
    found = distance(np.stack([first, first]), np.stack([second, first]))
    assert np.asarray(found) == pytest.approx([expected, 0], rel=1e-3)


def test_an_autoencoder_trains_on_it_and_is_used_without_its_network(resnet, tmp_path):
    keys = {"model.perceptual_network": resnet[0], "model.perceptual_weight": 30.0}
    result = train(autoencoder(keys | {"training.num_steps_train": 2}), tmp_path / "run")
    assert result["eval_perceptual"] > 1e-3
    terms = result["eval_error"] + result["eval_kl"] / 1000 + 30 * result["eval_perceptual"]
    assert result["eval_loss"] == pytest.approx(terms, rel=1e-5)
    elsewhere = {"model": {"perceptual_network": str(tmp_path / "gone")}}
    given = np.zeros((1, 8, 8, 1), np.uint8)
    model = vdm.load(result["workdir"], elsewhere, trust_code=True)
    assert model.sample(1, image=given).shape[:3] == (1, 8, 8)


def test_another_kind_of_network_is_refused(tmp_path):
    safetensors.numpy.save_file({"weight": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(vdm.UserError, match="must be a ResNet-18 or 34"):
        perceptual.PerceptualDistance(Repository(str(tmp_path), "key"))(*np.zeros((2, 1, 8, 8, 3)))
