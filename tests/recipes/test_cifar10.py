"""The likelihood recipes on the whole of CIFAR-10."""

import os
import subprocess
import sys

import pytest

from tests.support import (
    long_command,
    metrics,
    new_interpreter,
    shared,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]


@pytest.fixture(scope="module")
def cifar10(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar10")
    subprocess.run([sys.executable, shared("data/get-cifar10"), folder], check=True)
    return f"--config.data.path={folder}"


def test_cifar10_small_lands_in_line_with_the_originals_code(cifar10, tmp_path):
    flags = ("--config=cifar10_small", "--config.weights=raw", f"--workdir={tmp_path}")
    result = long_command(*flags, cifar10).result
    assert (result["examples"], result["train_flops"]) == (1024, pytest.approx(20e12, rel=0.05))
    assert result["eval_bpd"] == pytest.approx(6.88, abs=0.2)


def test_cifar10_fast_reaches_the_readmes_figure_within_its_flops(cifar10, tmp_path):
    trained = long_command("--config=cifar10_fast", cifar10, f"--workdir={tmp_path}").result
    result = long_command("--mode=eval", f"--checkpoint={trained['workdir']}").result
    assert trained["train_flops"] <= 100e12 and result["examples"] == 10_000
    assert result["eval_bpd"] == pytest.approx(3.075, abs=0.02)


def test_the_full_cifar10_recipe_takes_two_steps_within_8_gb(cifar10, tmp_path):
    with new_interpreter(
        "--config=configs/cifar10.py",
        f"--workdir={tmp_path}",
        cifar10,
        "--config.training.num_steps_train=2",
        "--config.training.num_steps_eval=1",
        "--config.training.batch_size_eval=4",
        "--config.sample.count=0",
    ) as process:
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and "accumulating gradients" in log, log
    assert usage.ru_maxrss * 1024 < 8e9
    (run,) = tmp_path.glob("*/*")
    assert [row["step"] for row in metrics(run)] == [2, 2]
