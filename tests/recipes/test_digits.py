"""The recipes on scikit-learn's digits, trained to their end."""

import functools

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from tests.support import (
    long_command,
)
from tests.support.processes import sample

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """Trains the default recipe, once."""
    workdir = tmp_path_factory.mktemp("digits")
    return functools.cache(lambda: long_command(f"--workdir={workdir}").result)


def test_digits_reaches_the_readmes_figure(digits):
    result = digits()
    assert (result["split"], result["examples"]) == ("test", 300)
    assert result["eval_bpd"] == pytest.approx(1.72, abs=0.04)


def test_the_quickstart_draws_digits(digits):
    result = digits()
    real = load_digits()
    classifier = LogisticRegression(max_iter=5000).fit(real.data, real.target)
    samples = sample(result["workdir"], 1000, steps=250).reshape(1000, 64)
    # Each pixel from its own histogram: what a model that learned no shapes would draw.
    shapeless = np.random.default_rng(0).permuted(real.data, axis=0)
    ours, baseline = (classifier.predict_proba(x).max(axis=1).mean() for x in (samples, shapeless))
    assert ours > baseline + 0.05 and len(set(classifier.predict(samples))) == 10


@pytest.mark.parametrize(
    ("recipe", "least"), [("digits_class", 0.9), ("digits_mean_flow", 0.9), ("digits_masked", 0.85)]
)
def test_the_digits_that_are_asked_for_are_drawn(recipe, least, tmp_path):
    run = long_command(f"--config={recipe}", f"--workdir={tmp_path}").result["workdir"]
    real = load_digits()
    classifier = LogisticRegression(max_iter=5000).fit(real.data, real.target)
    labels = np.arange(500) % 10
    samples = sample(run, 500, label=labels).reshape(500, 64)
    assert np.mean(classifier.predict(samples) == labels) >= least


@pytest.mark.parametrize(
    "flags", [(), ("--config.model.schedule=linear", "--config.model.prediction=eps")]
)
def test_a_student_obeys_its_labels_in_two_calls(flags, tmp_path):
    teacher = long_command("--config=digits_class", *flags, f"--workdir={tmp_path}").result
    named = f"--config.model.teacher={teacher['workdir']}"
    student = long_command("--config=distil", named, f"--workdir={tmp_path}").result
    real = load_digits()
    classifier = LogisticRegression(max_iter=5000).fit(real.data, real.target)
    labels = np.arange(500) % 10
    samples = sample(student["workdir"], 500, label=labels).reshape(500, 64)
    assert np.mean(classifier.predict(samples) == labels) >= 0.95
    assert student["train_flops"] <= teacher["train_flops"] / 4 and student["network_calls"] == 2
    hurried = student["baseline_equal_teacher_spectrum_distance"]
    assert student["eval_spectrum_distance"] < hurried / 2


def test_bfloat16_trains_to_the_bound_of_float32(tmp_path):
    """In bfloat16 a CPU takes the accelerators' own form of the norms."""
    flags = ("--config=digits_unet", "--config.sample.count=0", f"--workdir={tmp_path}")
    full, half = (
        long_command(*flags, f"--config.training.precision={precision}").result
        for precision in ("float32", "bfloat16")
    )
    assert full["eval_bpd"] < 2 and half["skipped_steps"] == 0
    assert half["eval_bpd"] == pytest.approx(full["eval_bpd"], abs=0.01)
