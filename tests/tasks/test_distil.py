"""A Gaussian's flow is known. tests/recipes/ has the students of trained models."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vdm
from tests.support import as_flags, images, saved, train
from vdm.diffusion.fixed_schedules import Cosine, Edm, Flow, Linear
from vdm.diffusion.schedules import Prediction
from vdm.tasks.distil import FlowMap

DEVIATION = 0.5
TEACHER = {"model.conditions": ("class",), "model.classes": 3, "model.prediction": "v"}
TEACHER |= {"training.num_steps_train": 200, "sample.guidance": 3.0, "sample.sampler": "ddim"}
TEACHER |= {"sample.steps": 20, "statistics.count": 12, "model.dropout": 0.1}


@pytest.mark.parametrize("schedule", [Flow(), Flow(shift=3), Cosine(), Linear(), Edm()])
def test_a_gaussians_own_flow_has_no_error_and_keeps_its_spread(schedule):
    def teacher(z, t):
        alpha, sigma, _ = schedule(t).against(z)
        variance = (alpha * DEVIATION) ** 2 + sigma**2
        return Prediction(alpha * DEVIATION**2 * z / variance, sigma * z / variance)

    def exact(z, t, jump):
        """The flow scales y = (1 − u)·x + u·ε with its deviation."""
        alpha, sigma, _ = schedule(t).against(z)
        u, top, shift = sigma / (alpha + sigma), schedule(1.0), schedule.shift
        top = top.sigma / (top.alpha + top.sigma)
        level = u / (shift * top - (shift - 1) * u) - jump[:, None]
        r = top * shift * level / (1 + (shift - 1) * level)
        y, (now, then) = z / (alpha + sigma), (jnp.hypot((1 - x) * DEVIATION, x) for x in (u, r))
        return (u * y * then / now - r * y) / (u - r)

    normals = jax.random.normal(jax.random.key(0), (64, 200))
    context = vdm.Context(jax.random.split(jax.random.key(1), 64), jnp.arange(64) / 64)

    @jax.jit
    def errors(step):
        students = (exact, lambda z, t, jump: teacher(z, t).x)
        maps = (FlowMap(schedule, student, schedule.shift) for student in students)
        return [jnp.abs(x.error(teacher, DEVIATION * normals, context, step)).mean() for x in maps]

    (coarse, _), (fine, of_teacher) = errors(0.08), errors(0.02)
    assert fine < 0.15 * coarse and fine < 0.2 * of_teacher  # It is of second order.
    for calls in (1, 2, 4):
        x = FlowMap(schedule, exact, schedule.shift).sample(schedule(1.0).sigma * normals, calls)
        np.testing.assert_allclose(x, DEVIATION * normals, rtol=2e-3, atol=1e-4)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return train(images.denoising(TEACHER), tmp_path_factory.mktemp("teacher"))["workdir"]


def distilling(teacher, folder, *more):
    flags = ("--config=distil", f"--config.model.teacher={teacher}", f"--workdir={folder}/runs")
    return (*flags, "--trust_code", *more)


def test_a_student_draws_its_guided_teachers_samples_and_needs_it_no_more(teacher, main, tmp_path):
    copy = shutil.copytree(teacher, tmp_path / "teacher")
    flags = distilling(copy, tmp_path, "--config.training.num_steps_train=300")
    result = main(*flags).result
    calls = [result[f"{name}_calls"] for name in ("network", "teacher", "equal_teacher")]
    assert calls == [2, 40, 2] and main(*flags).result["start_step"] == 300
    before, after = saved(teacher), saved(result["workdir"])
    for name in (name for name in before if name.startswith("emas/ema/")):
        assert (after[name.replace("emas/ema", "frozen/teacher")] == before[name]).all()

    shutil.rmtree(copy)
    ours, theirs = (vdm.load(run, trust_code=True) for run in (result["workdir"], teacher))
    asked = {"noise": np.random.default_rng(0).normal(size=(12, 8, 8, 3)), "label": [0, 1, 2]}

    def error(model, **keys):
        return np.abs(1.0 * model.sample(12, **asked, **keys) - theirs.sample(12, **asked)).mean()

    assert error(ours) < 0.6 * min(error(theirs, steps=1), error(theirs, guidance=1))
    evaluated = main("--mode=eval", f"--checkpoint={result['workdir']}", "--trust_code").result
    figures = [name for name in result if name.startswith(("eval_", "baseline_"))]
    assert "baseline_equal_teacher_histogram_distance" in figures
    assert all(evaluated[name] == pytest.approx(result[name], rel=1e-4) for name in figures)
    with pytest.raises(vdm.UserError, match=r"Distil with model\.teacher_sample\.guidance"):
        ours.sample(1, guidance=2)


def test_a_config_from_python_inherits_all_that_it_leaves_at_the_default(teacher):
    config = vdm.load_config("distil")
    config.model.teacher, config.model.teacher_sample = teacher, {"guidance": 2.0}
    config.training.batch_size_train = 4
    experiment = vdm.Experiment(config, trust_code=True)
    model, training = experiment.config.model, experiment.config.training
    assert (model.classes, model.dropout, training.batch_size_train) == (3, 0, 4)
    assert (model.teacher_sample.guidance, model.teacher_sample.steps) == (2, 20)
    assert experiment.config.optimizer.learning_rate == pytest.approx(0.01 / 3)

    config.training.batch_size_train = 8
    cost = vdm.Experiment(config, trust_code=True).dry_run()["train_flops"]
    assert 0.15 < cost / vdm.Experiment(images.denoising(TEACHER)).dry_run()["train_flops"] < 0.25
    with pytest.raises(vdm.UserError, match="trust_code"):
        vdm.Experiment(config)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("model.teacher=", "Name the model to distil"),
        ("model.teacher=nowhere", "model.teacher names no checkpoint"),
        ("model.schedule=square_root", "A student has its teacher's model"),
        ("model.teacher_sample.gudance=2", "gudance"),
        ("model.lora_rank=2", "Adapt or fine-tune the teacher"),
    ],
)
def test_a_mistake_is_named(flag, words, teacher, main, tmp_path):
    finished = main(*distilling(teacher, tmp_path, f"--config.{flag}"))
    assert finished.code == 2 and words in finished.stderr


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (images.masked(), "is of task=masked"),
        (images.denoising({"model.network": f"{images.HERE}:Linear"}), 'read condition["jump"]'),
    ],
)
def test_a_model_that_cannot_be_distilled_is_refused(config, words, main, tmp_path):
    flags = (*as_flags(config), "--config.training.num_steps_train=0", f"--workdir={tmp_path}")
    assert words in main(*distilling(main(*flags).result["workdir"], tmp_path)).stderr
