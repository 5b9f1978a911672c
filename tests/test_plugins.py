"""A user's own encoder, loss and metric. Their other parts are tested with what they replace."""

import numpy as np
import pytest

import vdm
from tests.support import as_flags, images, train

CODE = """
import jax.numpy as jnp
import numpy as np

class Words:
    def __init__(self, length, words):
        self.length, self.words = length, words

    def __call__(self, texts):
        return [[[1, *(3 * (word in text) for word in self.words)]] for text in texts]

def brightness(pictures):
    return pictures.mean(axis=(1, 2))[:, None] / 64 - 2

def flat(texts):
    return np.ones((len(texts), 4))

def on_x(gamma, gain):
    return gain * jnp.exp(gamma)

def fourth(difference):
    return difference**4

def shade_error(samples, examples, scale=1):
    return {"shade": scale * np.abs((1.0 * samples - examples["images"]).mean((1, 2, 3))).mean()}

def broken(samples, examples):
    return examples["missing"]
"""


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "mine.py"
    path.write_text(CODE)
    return path


LINEAR = {"model.network": f"{images.HERE}:Linear", "model.prediction": "x"}
LINEAR |= {"training.num_steps_train": 150, "optimizer.learning_rate": 0.03}


@pytest.mark.parametrize("kind", ["text", "image"])
def test_samples_follow_an_encoder_and_a_metric_measures_that(kind, code, main, tmp_path):
    keys = LINEAR | {"model.conditions": (kind,), "model.condition_drop": 0}
    keys |= {"metric.function": f"{code}:shade_error", "metric.args.scale": 2, "metric.count": 8}
    if kind == "text":
        keys |= {"model.text_encoder": f"{code}:Words", "model.text_length": 3}
        keys["model.text_encoder_args.words"] = tuple(images.SHADES)
    else:
        keys["model.image_encoder"] = f"{code}:brightness"
    result = main(*as_flags(images.denoising(keys)), f"--workdir={tmp_path}").result
    assert 0 < result["eval_shade"] < 2 * 8  # the shades are 88 apart
    known = [
        f"--config.{k}={keys.get(k, images.denoising()['data']['dataset'])}"
        for k in ("model.network", "data.dataset")
    ]
    untrusted = main("--mode=eval", f"--checkpoint={result['workdir']}", *known)
    assert (
        untrusted.code == 2 and "mine.py" in untrusted.stderr and "--trust_code" in untrusted.stderr
    )


def test_a_weight_and_an_error_give_the_loss_that_they_describe(code, tmp_path):
    keys = LINEAR | {"training.num_steps_train": 0, "model.error": f"{code}:fourth"}
    keys |= {"model.objective": f"{code}:on_x", "model.objective_args.gain": 3}
    result = train(images.denoising(keys), tmp_path)
    x = images.Shades().load()["test"]["images"] / 127.5 - 1  # and x̂ starts at 0
    assert result["eval_loss"] == pytest.approx(3 * np.mean(x**4), rel=1e-3)


def test_a_mistake_in_a_part_is_named(code, tmp_path):
    with pytest.raises(vdm.UserError, match=r"gave \(1, 4\), and not \[1, tokens, width\]"):
        keys = {"model.conditions": ("text",), "model.text_encoder": f"{code}:flat"}
        vdm.Experiment(images.denoising(keys))
    keys = LINEAR | {"training.num_steps_train": 0, "metric.function": f"{code}:broken"}
    with pytest.raises(vdm.UserError, match=r"mine.py, line \d+: KeyError"):
        train(images.denoising(keys), tmp_path)
