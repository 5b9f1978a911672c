import re
import sys

import numpy as np
import pytest
from absl import logging
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import utils


def test_batch_mul_scales_each_example():
    product = utils.batch_mul(np.array([2.0, 3.0]), np.ones((2, 2, 2)))
    np.testing.assert_array_equal(product.sum(axis=(1, 2)), [8, 12])


def test_get_workdir_reads_the_command_line(monkeypatch):
    flags = ["--config", "a/b/wide.py", "--workdir=x", "--config.optimizer.learning_rate=0.5"]
    monkeypatch.setattr(sys, "argv", ["main.py", *flags])
    assert re.fullmatch(r"wide/\d{8}-\d{6}-learning_rate=0.5", utils.get_workdir())


@pytest.mark.parametrize("accumulate", ["concat", "mean", "none"])
def test_dist_returns_on_the_host(accumulate):
    result = utils.dist(lambda x, by: {"y": x * by}, accumulate)(np.ones((1, 3)), by=np.array([2]))
    assert isinstance(result["y"], np.ndarray) and result["y"].tolist() == [2, 2, 2]


def test_the_grid_is_the_largest_square_with_rows_from_the_right():
    images = np.arange(5).reshape(5, 1, 1, 1) * 10 + np.arange(2).reshape(1, 1, 2, 1)
    assert utils.generate_image_grids(images).tolist() == [[10, 11, 0, 1], [30, 31, 20, 21]]
    assert utils.generate_image_grids(np.zeros((10, 4, 5, 3))).shape == (12, 15, 3)


def test_norms_and_clipping():
    tree = {"a": np.array([3.0]), "b": np.array([[4.0]])}
    assert utils.global_norm(tree) == 5
    clipped, norm = utils.clip_by_global_norm(tree, 1.0)
    assert (float(clipped["a"][0]), norm) == (pytest.approx(0.6), 5)
    assert utils.clip_by_global_norm(tree, 10.0)[0]["a"] == 3
    assert utils.clip_by_global_norm(tree, 10.0, use_norm=20.0)[0]["a"] == 1.5
    assert utils.clip_by_global_norm({"a": np.zeros(1)}, 1.0)[0]["a"] == 0


def test_apply_ema():
    assert utils.apply_ema(0.75, {"w": 4.0}, {"w": 8.0}) == {"w": 5.0}


def test_metrics_helpers():
    rows = [{"loss": np.array([1.0, 1.0])}, {"loss": np.array([3.0, 3.0])}]
    assert utils.get_metrics(rows)["loss"].tolist() == [1, 3]
    assert utils.stack_forest(rows)["loss"].shape == (2, 2)
    assert utils.average_appended_metrics(rows) == {"loss": 2}


@pytest.mark.parametrize("asynchronous", [True, False])
def test_the_custom_writer_logs_rows_and_writes_events(asynchronous, tmp_path, caplog):
    writer = utils.create_custom_writer(tmp_path, 0, asynchronous)
    for step in (1, 2):
        writer.write_scalars(step, {"loss": np.float32(1 / step)})
    writer.write_images(2, {"picture": np.full((1, 4, 4, 3), 0.5)})
    writer.write_histograms(2, {"weights": np.arange(9.0)})
    writer.write_texts(2, {"note": "hello"})
    writer.close()
    rows = [message.split() for message in caplog.messages[:3]]
    assert rows == [["step", "loss"], ["1", "1.0000"], ["2", "0.5000"]]
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()["tensors"]
    assert sorted(tags) == ["loss", "note", "picture", "weights"]
    assert "tensorflow" not in sys.modules


def test_other_processes_write_no_events(tmp_path):
    utils.create_custom_writer(tmp_path, 1).close()
    assert not list(tmp_path.iterdir())


def test_with_verbosity_restores_the_level_after_an_error():
    before = logging.get_verbosity()
    assert utils.with_verbosity("ERROR", logging.get_verbosity) == logging.ERROR
    with pytest.raises(ZeroDivisionError):
        utils.with_verbosity("DEBUG", lambda: 1 / 0)
    assert logging.get_verbosity() == before
