"""What can't fit or can't go on ends with a message, and not with the machine's memory."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import vdm
from tests.support import arrays, as_flags, finish, images, regression, shapes, start, toy, train
from tests.support.data import Loaded, serving, tile, write_folder
from tests.support.parts import Regression
from vdm.prepare import fetching
from vdm.runs import checkpoints, record


def refusal(*flags, **limits):
    finished = finish(start(*flags, RLIMIT_DATA=2 * 10**9, **limits), timeout=120)
    assert finished.code == 2 and "Traceback" not in finished.stderr, finished.stderr
    return finished.stderr


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    keys = {"training.num_steps_train": 2, "training.steps_per_save": 1, "sample.steps": 2}
    return Path(train(toy(keys), tmp_path_factory.mktemp("run"))["workdir"])


@pytest.mark.parametrize(
    ("recipe", "key", "words"),
    [
        ("digits", "model.sm_n_embd=1000000000", "GB"),
        ("digits", "model.sm_n_embd=20000", "GB"),
        ("digits_unet", "model.sm_n_layer=1000000000", "The most is 4,096"),
        ("digits", "training.batch_size_train=1000000000", "144.0 GB"),
        ("digits", "sample.steps=1000000000", "The most is 1,000,000"),
        ("digits_class", "model.width=20000", "GB"),
        ("digits_class", "model.depth=1000000000", "GB"),
        ("folder", "data.image_size=100000", "120.0 GB"),
    ],
)
def test_what_cannot_fit_is_refused_with_its_size(recipe, key, words, tmp_path):
    assert words in refusal(f"--config={recipe}", f"--config.{key}", f"--workdir={tmp_path}")
    assert not any(tmp_path.iterdir())


def test_a_large_file_that_is_not_ours_is_refused_unread(run, tmp_path):
    with (tmp_path / "film.mp4").open("wb") as file:
        file.truncate(3 * 10**9)
    flags = (f"--checkpoint={run}", f"--input={tmp_path}/film.mp4", f"--output={tmp_path}/out")
    assert "isn't a file that --mode=compress wrote" in refusal(
        "--mode=decompress", "--trust_code", *flags
    )


def dripping(request, start):
    request.wfile.write(start)
    for _ in range(400):
        time.sleep(0.02)
        request.wfile.write(b"x")


def test_a_server_that_drips_its_headers_is_a_dead_link(tmp_path, monkeypatch):
    def answer(request):
        number = int(request.path[1:])
        return tile(number) if number else dripping(request, b"HTTP/1.1 200 OK\r\nX-Slow: ")

    monkeypatch.setattr("vdm.prepare.files.urls._TRIES", 1)
    with serving(answer) as address:
        write_folder(tmp_path, {"urls.txt": "".join(f"{address}/{i}\n" for i in range(6))})
        found = Loaded(tmp_path / "urls.txt", image_size=4, download_seconds=1.0)
    assert found.skipped == {f"{address}/0": "dead link: no whole answer in 1 s"}


def test_a_named_sets_download_that_stalls_is_given_up(main, tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "_RETRIES", 0)
    head = b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n"
    with serving(lambda request: dripping(request, head)) as address:
        flags = (f"--config.data.url={address}/a", "--config.data.download_seconds=0.3")
        finished = main("--config=cifar10", "--mode=data", *flags, f"--output={tmp_path}")
    assert finished.code == 1 and "next to nothing came for 0.3 s" in finished.stderr


@pytest.mark.parametrize("mode", ["sample", "export", "data"])
def test_an_output_that_cannot_be_written_is_named(mode, run, main, tmp_path):
    flags = (f"--mode={mode}", *as_flags(toy({"sample.count": 2, "sample.steps": 2})))
    flags += (f"--checkpoint={run}",) * (mode != "data")
    (tmp_path / "a file").touch()
    finished = main(*flags, f"--output={tmp_path}/a file/out")
    assert finished.code == 2 and "a file" in finished.stderr.splitlines()[-1]
    message = refusal(*flags, f"--output={tmp_path}/out", RLIMIT_FSIZE=50).splitlines()[-1]
    assert "File too large" in message and f"{tmp_path}/out" in message


def test_ranking_shapes_by_pictures_is_refused(main, tmp_path):
    config = shapes.config("structure", shapes.boxes(tmp_path / "data", 10))
    config["training"]["num_steps_train"] = 0
    train(config, tmp_path / "run")
    write_folder(tmp_path, {"a.png": tile(0)})
    flags = (f"--checkpoint={tmp_path}/run", f"--config.sample.rank_by={tmp_path}/a.png")
    finished = main("--mode=sample", *flags, "--config.sample.count=1")
    assert finished.code == 2 and "sample.rank_by is for" in finished.stderr


@pytest.mark.parametrize("mode", ["eval", "export"])
def test_a_checkpoint_that_is_pruned_as_it_is_read_is_named(mode, run, main, tmp_path, monkeypatch):
    def pruned_first(step_dir):
        shutil.rmtree(step_dir)
        return read(step_dir)

    read, live = checkpoints.read_weights, shutil.copytree(run, tmp_path / "run")
    monkeypatch.setattr(checkpoints, "read_weights", pruned_first)
    flags = (f"--checkpoint={live}@1", "--trust_code", f"--output={tmp_path}/out")
    finished = main(f"--mode={mode}", *flags)
    assert finished.code == 2 and "has just pruned that step" in finished.stderr


def test_another_task_can_be_given_to_a_recipe(main, tmp_path):
    write_folder(tmp_path / "data", {f"{i}.png": tile(i) for i in range(12)})
    flags = (f"--config.data.path={tmp_path}/data", f"--output={tmp_path}")
    flags += ("--config.data.image_size=8",)
    finished = main("--config=folder", "--config.task=denoising", "--mode=data", *flags)
    assert finished.result["train_examples"] > 0 and "keys for task=variational" in finished.stderr


def test_a_sample_that_was_cut_short_is_drawn_again(run, main, tmp_path):
    flags = ("--mode=sample", f"--checkpoint={run}", "--trust_code", f"--output={tmp_path}")
    assert main(*flags, "--config.sample.count=3").code == 0
    whole = (tmp_path / "00001.png").read_bytes()
    (tmp_path / "00001.png").write_bytes(whole[:-20])
    assert main(*flags, "--config.sample.count=3").code == 0
    assert (tmp_path / "00001.png").read_bytes() == whole


class FailsInEvaluation(Regression):
    def loss(self, variables, batch, context):
        loss = super().loss(variables, batch, context)
        return vdm.Loss(loss.total * (1 if context.training else np.nan), stats=loss.stats)


def test_a_run_that_diverges_at_its_last_evaluation_is_not_finished(main, tmp_path):
    flags = (
        *as_flags(regression({"task": f"{__file__}:FailsInEvaluation"})),
        f"--workdir={tmp_path}",
    )
    assert [main(*flags).code for _ in range(2)] == [3, 3]
    (run,) = tmp_path.glob("*/*")
    assert not record.read(run).is_finished()


def agreement(samples, examples):
    return np.mean(np.abs(samples.mean((1, 2, 3)) - examples["images"].mean((1, 2, 3))) < 10)


def test_a_metrics_samples_have_its_examples_conditions_whatever_sample_label_is(tmp_path):
    keys = {"model.network": f"{images.HERE}:KnowsShades", "model.prediction": "x"}
    keys |= {"model.conditions": ("class",), "model.classes": 3, "training.num_steps_train": 1}
    keys |= {"metric.function": f"{__file__}:agreement", "metric.count": 12, "sample.label": (2,)}
    assert train(images.denoising(keys), tmp_path)["eval_agreement"] == 1


def test_the_size_of_a_sample_follows_its_number_of_axes(main, tmp_path):
    def sized(shape, size):
        keys = {"data.spatial_dims": len(shape) - 2, "data.crop": 4, "sample.image_size": size}
        config = arrays.config(arrays.saved(tmp_path / "x.npy", np.zeros(shape)), keys)
        return main(*as_flags(config), "--dry_run")

    assert sized((30, 8, 1), 2_000_000).code == 0
    assert "one sample would need at least 32,000.0 GB" in sized((30, 8, 8, 8, 1), 20_000).stderr
