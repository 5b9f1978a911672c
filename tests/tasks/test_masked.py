import numpy as np
import pandas as pd
import pytest

import vdm
from tests.support import as_flags, curves, images, parts, saved, toy, train
from tests.support.images import SHADES, masked


def test_the_loss_nears_the_entropy_of_independent_levels(tmp_path):
    data = toy({"data.args": {"train": 4000, "test": 2000}})["data"]
    keys = {"model.depth": 0, "model.label_smoothing": 0, "training.num_steps_train": 400}
    keys |= {"training.batch_size_eval": 500, "optimizer.lr_schedule": "linear"}
    result, truth = train(masked(keys) | {"data": data}, tmp_path), parts.bumps(16)
    assert result["eval_loss"] == pytest.approx(-truth @ np.log(truth), abs=0.04)
    bits, error = -truth @ np.log2(truth), result["eval_bpd_stderr"]
    assert 0 < error < 0.02 and bits - 3 * error < result["eval_bpd"] < bits + 0.06
    assert result["eval_accuracy"] == pytest.approx(truth.max(), abs=0.015)
    drawn = vdm.load(tmp_path, trust_code=True).sample(400, order="random")
    np.testing.assert_allclose(
        np.bincount(drawn.ravel(), minlength=16) / drawn.size, truth, atol=0.025
    )


def test_a_report_sets_the_bound_beside_a_vdms(main, tmp_path):
    configs = {"masked": masked() | {"data": toy()["data"]}, "vdm": toy()}
    bounds = [train(config, tmp_path / name)["eval_bpd"] for name, config in configs.items()]
    table = pd.read_csv(main("--mode=report", f"--workdir={tmp_path}").result["csv"])
    assert table.sort_values("task")["eval_bpd"].tolist() == pytest.approx(bounds)


@pytest.fixture(scope="module")
def tokeniser(tmp_path_factory):
    keys = {"model.codebook_size": 8, "training.num_steps_train": 200}
    return train(images.autoencoder(keys), tmp_path_factory.mktemp("tokeniser"))


def test_labels_are_drawn_and_pictures_filled_in_through_a_tokeniser(tokeniser, tmp_path, caplog):
    assert tokeniser["eval_error"] < 0.1 and tokeniser["eval_code_perplexity"] > 2.5
    keys = {"model.autoencoder": tokeniser["workdir"], "training.num_steps_train": 200}
    keys |= {"model.conditions": ("class",), "model.classes": 3, "model.label_smoothing": 0}
    train(masked(keys), tmp_path)
    assert "Encoding 48 images" in caplog.text
    codes = saved(tmp_path)["frozen/autoencoder/stats/codes"]
    np.testing.assert_array_equal(codes, saved(tokeniser["workdir"])["stats/codes"])

    model = vdm.load(tmp_path, trust_code=True)
    np.testing.assert_allclose(model.sample(3).mean(axis=(1, 2, 3)), [*SHADES.values()], atol=20)
    light, hole = np.full((1, 8, 8, 3), 215), np.zeros((1, 8, 8, 1), bool)
    hole[:, 1:4, :3] = True
    filled = model.sample(1, label=2, image=light, mask=hole)
    assert (filled[~hole[..., 0]] == 215).all() and 0 < np.abs(filled - light)[
        hole[..., 0]
    ].mean() < 25


@pytest.mark.slow
def test_cached_tokens_train_as_those_made_in_the_step_do(tokeniser, tmp_path):
    keys = {"model.autoencoder": tokeniser["workdir"], "training.steps_per_logging": 1}
    cached, in_step = (
        curves(train(masked(keys | {"model.cache_latents": x}), tmp_path / str(x))["workdir"])
        for x in (True, False)
    )
    assert in_step == [pytest.approx(row, rel=1e-4) for row in cached]


def test_an_autoencoder_of_the_wrong_kind_is_refused(tokeniser, main):
    def refusal(config):
        return main(*as_flags(config), "--dry_run").stderr

    assert "gives no tokens" in refusal(masked({"model.autoencoder": "emoji_autoencoder"}))
    assert "task=masked" in refusal(images.denoising({"model.autoencoder": tokeniser["workdir"]}))
