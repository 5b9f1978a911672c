"""Reads the programs that a TPU and a GPU would be given. Their own compilers aren't here."""

import itertools
import re

import jax
import numpy as np
import pytest

import vdm
from tests.support import images, series, shapes, toy
from tests.support import text as corpora
from vdm.data.dataset import checked_split
from vdm.evaluation.sampling import Sampler
from vdm.nets import kernels
from vdm.tasks import TASK_NAMES
from vdm.tasks.protocols import raw_spec
from vdm.training.loop import Trainer

KEYS = {"training.precision": "bfloat16", "training.micro_batches": 2}
BY_CLASS = {"model.conditions": ("class",), "model.classes": 3}
UNET = {"model.network": "unet", "model.sm_n_layer": 0, "model.gamma_type": "learnable_nnet"}
CONFIGS = {
    "variational": toy(KEYS | UNET),
    "denoising": images.denoising(KEYS | BY_CLASS | {"optimizer.name": "soap"}),
    "mean_flow": images.denoising(KEYS | {"task": "mean_flow", "model.schedule": "flow"}),
    "adapter": images.denoising(KEYS | {"model.adapter_rank": 4}),
    "lora": images.denoising(KEYS | {"model.lora_rank": 4}),
    "distil": images.denoising(KEYS | BY_CLASS | images.STUDENT),
    "distil_variational": toy(KEYS | UNET | images.STUDENT | {"task": "distil_variational"}),
    "autoencoder": images.autoencoder(KEYS | {"model.codebook_size": 8}),
    "forecast": series.config("unread", KEYS | {"data.layout": series.LAYOUT._asdict()}),
    "masked": images.masked(KEYS),
    "text": corpora.config("unread", KEYS | {"model.block_length": 4, "model.ngrams": 32}),
    **{
        task: shapes.config(task, "unread", KEYS)
        for task in ("structure", "sparse_flow", "voxel_autoencoder")
    },
}
PLATFORMS = {"tpu": "tpu", "cuda": "gpu"}
COLLECTIVE = r"all[_-]reduce|all[_-]gather|reduce[_-]scatter|all[_-]to[_-]all|collective[_-]\w+"
EXPECTED = {"replicated": {"all_reduce"}, "fsdp": {"all_gather", "reduce_scatter", "all_reduce"}}


def program_of(config, sharding):
    training = config["training"] | {"sharding": sharding}
    experiment = vdm.Experiment(config | {"training": training})
    return Trainer(experiment.config, experiment.task).parallel_step()


def lowered(jitted, arguments, platform):
    return jax.export.export(jitted, platforms=[platform])(*arguments).mlir_module()


def lowered_step(task, sharding, platform):
    with kernels.traced_for(PLATFORMS[platform]):
        program = program_of(CONFIGS[task], sharding)
        ((function, arguments),) = program.calls()
        jitted = function.jitted
        if sharding == "replicated":  # A pmap is exported only from inside a jit.
            jitted = jax.jit(jitted, donate_argnums=0)
        return lowered(jitted, arguments, platform), len(jax.tree.leaves(program.shapes))


def lowered_sampler(task, platform):
    experiment = vdm.Experiment(CONFIGS[task])
    with kernels.traced_for(PLATFORMS[platform]):
        model = (experiment.config, experiment.task, experiment.train_step.variable_shapes)
        sampler = Sampler(*model, 4, 2, request_for(experiment.task))
        parallel = sampler._sample
        return lowered(
            parallel.compiled.jitted, parallel.arguments(*sampler._arguments(1)), platform
        )


def request_for(task):
    """What a snapshot would ask for, given examples of zeros."""
    spec = raw_spec(task)
    columns = {name: np.zeros((4, *x.shape), x.dtype) for name, x in spec.items()}
    columns = {"coords": np.zeros((4, 8, 3), np.int32), "sizes": np.ones(4, np.int32)} | columns
    return task.sample_brief(None, checked_split("Zeros", columns, task.source, spec))


def assert_stays_on_the_device(text):
    assert not re.search(r"[x<]f64>|callback|stablehlo\.(send|recv|infeed|outfeed)", text)


def assert_exact_schedule(text):
    """Only the learned schedule has a layer of 1,024 features."""
    products = [x for x in text.splitlines() if "dot_general" in x and "1024x" in x]
    assert products and all("[HIGHEST, HIGHEST]" in x and "bf16" not in x for x in products)


def cases(*choices):
    """Each task with each choice. The quick tier has one for each task, taking them in turn."""
    variants = list(itertools.product(*choices))
    return [
        pytest.param(task, *variant, marks=[] if i % len(variants) == j else pytest.mark.slow)
        for i, task in enumerate(CONFIGS)
        for j, variant in enumerate(variants)
    ]


def test_every_task_is_here():
    assert set(TASK_NAMES) <= set(CONFIGS)


@pytest.mark.parametrize(("task", "sharding", "platform"), cases(EXPECTED, PLATFORMS))
def test_the_step(task, sharding, platform, four_devices):
    text, arrays = four_devices(lowered_step, task, sharding, platform)
    assert set(re.findall(rf"stablehlo\.({COLLECTIVE})", text)) == EXPECTED[sharding]
    signature = next(line for line in text.splitlines() if "public @main" in line)
    assert len(re.findall(r"jax\.buffer_donor = true|tf\.aliasing_output", signature)) == arrays
    assert re.search(r"stablehlo\.(dot_general|convolution).*bf16", text)
    assert_stays_on_the_device(text)
    if task == "variational":
        assert_exact_schedule(text)


@pytest.mark.parametrize(("task", "platform"), cases(PLATFORMS))
def test_the_sampler(task, platform, four_devices):
    """It gets whole weights under either sharding, and always computes in float32."""
    text = four_devices(lowered_sampler, task, platform)
    assert not re.search(rf"stablehlo\.({COLLECTIVE})|bf16", text)
    assert_stays_on_the_device(text)
    if task == "variational":
        assert_exact_schedule(text)


def partitioned(sharding):
    (executable,) = program_of(images.denoising(), sharding).compile()
    return executable.as_text()


@pytest.mark.parametrize("sharding", EXPECTED)
def test_the_partitioner_adds_no_other_collective_for_adamw(sharding, four_devices):
    found = re.findall(rf" ({COLLECTIVE})(?:-start)?\(", four_devices(partitioned, sharding))
    assert {name.replace("-", "_") for name in found} == EXPECTED[sharding]
