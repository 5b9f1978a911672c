"""What `Experiment` promises for every task."""

import functools
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import vdm
from tests.support import (
    arrays,
    as_flags,
    assert_same_bits,
    command,
    curves,
    finish,
    images,
    parts,
    regression,
    saved,
    series,
    shapes,
    start,
    text,
    toy,
    train,
)
from tests.test_hosts import run_both
from vdm.runs.checkpoints import saved_steps
from vdm.tasks import STUDENTS, TASK_NAMES
from vdm.tasks.protocols import Encoding, Gaussian, Reporting, Sampling, Staged, WithDensity
from vdm.tasks.task import averages, batch_spec

KEYS = {
    "training.num_steps_train": 200,
    "training.steps_per_logging": 1,
    "training.steps_per_save": 20,
    "optimizer.name": "sgd",  # which doesn't magnify rounding
    "optimizer.args.momentum": 0.9,
}


def latent_and_conditional(folder):
    train(images.autoencoder(), folder / "autoencoder")
    keys = {"model.conditions": ("class", "text"), "model.classes": 3, "model.text_length": 6}
    keys |= {"model.autoencoder": str(folder / "autoencoder"), "model.condition_drop": 0.4}
    return images.denoising(KEYS | keys | {"model.text_encoder": str(images.bert(folder / "bert"))})


def of_shapes(task, folder):
    keys = {} if "autoencoder" in task else {"model.conditions": ("class",), "model.classes": 3}
    return shapes.config(task, shapes.boxes(folder / "boxes"), KEYS | keys)


def masked(folder):
    train(images.autoencoder({"model.codebook_size": 8}), folder / "tokeniser")
    keys = {"model.conditions": ("class",), "model.classes": 3}
    return images.masked(KEYS | keys | {"model.autoencoder": str(folder / "tokeniser")})


def adapter(rank, folder):
    train(images.denoising(), folder / "base")
    keys = {rank: 2, "training.init_from": str(folder / "base")}
    return images.denoising(KEYS | keys)


def student(teacher, folder):
    config = teacher(folder)
    keys = {name: x for name, x in flatten_dict(config, sep=".").items() if ".py:" in str(x)}
    keys |= {"task": STUDENTS[config.get("task", "variational")], "statistics.count": 0}
    keys |= {"model.teacher": train(config, folder / "teacher")["workdir"]}
    return unflatten_dict(KEYS | keys | {"training.num_steps_lr_warmup": 0}, sep=".")


def volumes(folder):
    path = arrays.saved(folder / "volumes.npy", arrays.measured(40, (3, 4, 5)))
    return arrays.config(path, KEYS | {"data.degrade": "mask"})


def forecast(folder):
    return series.config(series.saved(folder / "sales.csv", series.table(200)), KEYS)


def of_text(block_length, folder):
    keys = {"model.block_length": block_length, "model.ngrams": 32, "model.dropout": 0.1}
    return text.config(text.folder(folder / "text", text.documents(40)), KEYS | keys)


CONFIGS = {
    "text": functools.partial(of_text, 0),
    "blocks": functools.partial(of_text, 4),
    "forecast": forecast,
    "masked": masked,
    "adapter": functools.partial(adapter, "model.adapter_rank"),
    "lora": functools.partial(adapter, "model.lora_rank"),
    "mean_flow": lambda _: images.denoising(KEYS | {"task": "mean_flow", "model.schedule": "flow"}),
    "distil": functools.partial(student, latent_and_conditional),
    "distil_variational": functools.partial(student, lambda _: toy(KEYS)),
    "pairs": lambda folder: arrays.paired(folder, KEYS | {"data.flip": True}),
    "volumes": volumes,
    "codebook": lambda _: images.autoencoder(KEYS | {"model.codebook_size": 8}),
    "variational": lambda _: toy(KEYS | {"model.importance_sampling": "adaptive"}),
    "denoising": latent_and_conditional,
    "autoencoder": lambda _: images.autoencoder(KEYS),
    **{
        task: functools.partial(of_shapes, task)
        for task in ("structure", "sparse_flow", "voxel_autoencoder")
    },
}


LOSSES = [f"{x}_{name}" for x in ("train", "eval") for name in ("bpd", "loss", "bits_per_byte")]
QUICK = ("variational",)
PROTOCOLS = (Sampling, Encoding, Reporting, Gaussian, WithDensity, Staged)
OFFERS = {
    "variational": {Sampling, Reporting, Gaussian, WithDensity},
    "denoising": {Sampling, Encoding, Reporting, Gaussian, WithDensity},
    "mean_flow": {Sampling, Encoding, Reporting, Gaussian, WithDensity},
    "distil": {Sampling, Encoding, Reporting, Gaussian, WithDensity},
    "distil_variational": {Sampling, Reporting, Gaussian, WithDensity},
    "autoencoder": {Sampling},
    "structure": {Sampling, Encoding, Reporting},
    "sparse_flow": {Sampling, Encoding, Reporting, Staged},
    "voxel_autoencoder": {Sampling},
    "masked": {Sampling, Encoding, Reporting},
    "text": {Sampling},
    "forecast": {Sampling},
}


@pytest.mark.parametrize("name", TASK_NAMES)
def test_a_task_offers_its_protocols_and_gives_a_loss_for_each_example(name, tmp_path):
    """Nothing is compiled here. The runs below show what the numbers are."""
    plain = {"denoising": lambda _: images.denoising(), "masked": lambda _: images.masked()}
    plain["distil"] = lambda _: images.denoising(images.STUDENT)
    plain["distil_variational"] = lambda _: toy(images.STUDENT | {"task": "distil_variational"})
    task = vdm.Experiment((CONFIGS | plain)[name](tmp_path)).task
    assert {kind for kind in PROTOCOLS if isinstance(task, kind)} == OFFERS[name]

    def means(key):
        context = vdm.Context(jax.random.split(key, 3), jnp.zeros(3), training=True)
        batch = jax.tree.map(jnp.zeros_like, batch_spec(task, 3))
        return averages(task, task.loss(task.init(key), batch, context), context)

    assert jax.eval_shape(means, jax.random.key(0))[task.loss_name].total.shape == (3,)


def test_a_users_task_joins_a_protocol_by_its_methods_and_keeps_the_defaults():
    class Drawing(parts.Regression):
        def sample(self, variables, keys, steps):
            return "samples"

        def default_sample_steps(self):
            return 2 + super().default_sample_steps()

        def figures(self, variables, metrics):
            return {"figure": None}

    plain, task = (vdm.Experiment(regression(), kind).task for kind in (None, Drawing))
    assert not any(isinstance(plain, kind) for kind in PROTOCOLS)
    assert {kind for kind in PROTOCOLS if isinstance(task, kind)} == {Sampling, Reporting}
    assert (task.default_sample_steps(), task.curves(None, {})) == (3, {})
    assert task.sample_with_steps(None, None, 1) == ("samples", None)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(task, marks=[] if task in QUICK else pytest.mark.slow)
        for task in TASK_NAMES | CONFIGS
    ],
)
def calm(request, tmp_path_factory):
    """A config's flags, and its run that nothing disturbed."""
    folder = tmp_path_factory.mktemp(request.param)
    config = CONFIGS[request.param](folder)
    return as_flags(config), train(config, folder / "calm")["workdir"]


def test_a_killed_run_resumes_to_the_same_bits(calm, main, tmp_path):
    flags = (*calm[0], f"--workdir={tmp_path}")
    process = start(*flags)

    def has_saved():  # a step after 0, which an adapter's run saves at once
        return any(any(saved_steps(folder)) for folder in tmp_path.glob("*/*/checkpoints"))

    while process.poll() is None and not has_saved():
        time.sleep(0.005)
    process.kill()
    assert finish(process).code == -9
    result = main(*flags).result
    assert 0 < result["start_step"] < 200
    assert_same_bits(result["workdir"], calm[1])
    assert curves(result["workdir"]) == curves(calm[1])


def test_four_devices_take_the_steps_of_one(calm, tmp_path):
    flags = (*calm[0], "--config.training.num_steps_train=6", f"--workdir={tmp_path}")
    finished = command(*flags, JAX_NUM_CPU_DEVICES=4)
    assert "4 × cpu" in finished.stderr
    assert_same_first_steps(finished.result["workdir"], calm[1])


@pytest.mark.slow
def test_two_hosts_take_the_steps_of_one(calm, tmp_path):
    flags = (*calm[0], "--config.training.num_steps_train=6", "--config.sample.count=4")
    assert_same_first_steps(run_both(*flags, f"--workdir={tmp_path}")["workdir"], calm[1])


@pytest.mark.parametrize("hosts", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_sharded_state_takes_the_steps_of_a_replicated_one(hosts, calm, tmp_path):
    """After three steps every weight has a gradient, and without momentum the state keeps it."""
    keys = {"training.num_steps_train": 3, "optimizer.args.momentum": 0.0, "sample.count": 0}
    flags = (*calm[0], *(f"--config.{key}={value}" for key, value in keys.items()))
    whole = command(*flags, f"--workdir={tmp_path}/whole", JAX_NUM_CPU_DEVICES=4).result
    flags += ("--config.training.sharding=fsdp", f"--workdir={tmp_path}/sharded")
    result = run_both(*flags) if hosts == 2 else command(*flags, JAX_NUM_CPU_DEVICES=4).result

    def losses_and_gradient(run):
        losses = [x for row in curves(run) for name, x in row.items() if name in LOSSES]
        arrays = [x.ravel() for name, x in sorted(saved(run).items()) if "/trace/" in name]
        return losses, np.concatenate(arrays)

    ours, theirs = (losses_and_gradient(x["workdir"]) for x in (result, whole))
    assert len(ours[0]) == 4 and ours[0] == pytest.approx(theirs[0], rel=1e-5)
    assert np.linalg.norm(ours[1] - theirs[1]) < 1e-5 * np.linalg.norm(theirs[1])
    assert list(Path(result["workdir"]).glob("checkpoints/3/shards/3-*"))


def test_an_export_has_the_runs_figure(calm, main, tmp_path):
    main("--mode=export", f"--checkpoint={calm[1]}", f"--output={tmp_path}/export", "--trust_code")
    own = (flag for flag in calm[0] if "lora_rank" not in flag)  # An export has merged that.
    flags = ("--mode=eval", *own, "--config.statistics.count=0", f"--output={tmp_path}")
    ours, theirs = (
        main(*flags, f"--checkpoint={x}").result for x in (tmp_path / "export", calm[1])
    )
    names = theirs.keys() & LOSSES
    assert names and all(ours[name] == theirs[name] for name in names)


@pytest.mark.slow
def test_a_lora_trains_on_the_run_and_its_export_is_a_plain_model(calm, main, tmp_path):
    if any(word in flag for flag in calm[0] for word in ("_rank=2", "task=distil", "=adaptive")):
        pytest.skip("It is built on another model already, or is the toy, which has no matrix.")
    keys = {"model.lora_rank": 2, "training.num_steps_train": 20}
    flags = (f"--checkpoint={calm[1]}", "--trust_code", f"--workdir={tmp_path}/runs")
    run = main(*flags, *(f"--config.{key}={x}" for key, x in keys.items())).result["workdir"]
    main("--mode=export", f"--checkpoint={run}", f"--output={tmp_path}/export", "--trust_code")
    flags = ("--mode=eval", "--trust_code", "--config.statistics.count=0", f"--output={tmp_path}")
    base, adapted, merged = (
        main(*flags, f"--checkpoint={x}").result for x in (calm[1], run, tmp_path / "export")
    )
    names = base.keys() & LOSSES
    assert names and all(merged[x] == pytest.approx(adapted[x], rel=1e-5) for x in names)
    assert all(adapted[name] != base[name] for name in names)
    assert not vdm.load(tmp_path / "export", trust_code=True).config.model.lora_rank


def test_a_sweep_trains_its_trials_and_a_report_has_them(calm, main, tmp_path):
    flags = (*calm[0], "--config.training.num_steps_train=3")
    grid, workdir = "--config.sweep.grid.training.num_steps_lr_warmup=0,2", f"--workdir={tmp_path}"
    trials = main("--mode=sweep", *flags, grid, workdir).result["trials"]
    assert [trial["state"] for trial in trials] == ["finished"] * 2
    report = main("--mode=report", workdir).result
    assert (report["runs"], report["rows"], report["problems"]) == (2, 2, [])


def assert_same_first_steps(run, other):
    ours, theirs = curves(run)[:6], curves(other)[:6]
    for row in (*ours, *theirs):
        # A bin of time that no example fell into has no mean.
        row |= {name: -1 for name, value in row.items() if value is None}
        row.pop("train_padding", None)
    assert ours == [pytest.approx(row, rel=1e-4) for row in theirs] and len(ours) == 6
