"""What the tests share."""

import dataclasses
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from flax import traverse_util

import vdm
from tests.support.processes import Forked
from vdm.runs.checkpoints import read_arrays
from vdm.runs.locating import find_checkpoint

ROOT = Path(__file__).parents[2]
PARTS = Path(__file__).with_name("parts.py")
# The others read their examples' shape from the data.
RECIPES_OF_KNOWN_SHAPE = sorted(
    {x.stem for x in ROOT.glob("configs/*.py")} - {"arrays", "pairs", "forecast", "distil", "lora"}
)

_TOY_DATA = {
    "data.dataset": f"{PARTS}:Independent",
    "training.num_steps_train": 4,
    "training.num_steps_lr_warmup": 0,
    "training.batch_size_train": 8,
    "training.batch_size_eval": 8,
    "training.eval_repeats": 2,
    "optimizer.learning_rate": 0.01,
    "sample.count": 0,
}
_TOY_MODEL = {"model.vocab_size": 16, "model.network": f"{PARTS}:Tiny", "model.sm_n_embd": 8}

EVERY_OPTION = {
    "model.network": "gated",
    "model.sm_n_layer": 1,
    "model.prediction": "v",
    "model.linear_start": True,
    "model.level_grid": True,
    "model.gamma_type": "learnable_pinned",
    "model.importance_sampling": "adaptive",
    "optimizer.name": "soap",
    "optimizer.power_emas": (0.05, 0.1),
}

# The U-Net on the digits, cut to seconds.
QUICK_DIGITS = [
    "--config=configs/digits_unet.py",
    "--config.model.sm_n_embd=8",
    "--config.model.sm_n_layer=0",
    "--config.training.batch_size_train=8",
    "--config.training.eval_repeats=2",
    "--config.sample.count=4",
    "--config.sample.steps=3",
]


def toy(changes=None):
    """A variational model that trains in a second, as a nested dict."""
    return traverse_util.unflatten_dict(_TOY_DATA | _TOY_MODEL | (changes or {}), sep=".")


def regression(changes=None):
    task = {"task": f"{PARTS}:Regression"}
    return traverse_util.unflatten_dict(_TOY_DATA | task | (changes or {}), sep=".")


def as_flags(config):
    flat = traverse_util.flatten_dict(config, sep=".")
    return [
        f"--config={PARTS.with_name('empty.py')}",
        *(f"--config.{key}={value}" for key, value in flat.items()),
    ]


def shared(name):
    """Real data from the folder beside the checkout. CI must have it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs ../shared/{name}")
    return path


def metrics(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def saved(checkpoint):
    found = find_checkpoint(checkpoint)
    arrays = read_arrays(found.step_dir) if found.step_dir else found.read()
    return {"/".join(path): x for path, x in arrays.items()}


@dataclasses.dataclass
class Finished:
    code: int
    stdout: str
    stderr: str

    @property
    def result(self):
        assert self.code == 0, self.stderr
        (line,) = self.stdout.splitlines()
        return json.loads(line)


def _environment(changes):
    usual = {"PYTHONPATH": str(Path(__file__).with_name("offline")), "PWD": str(ROOT)}
    return os.environ | usual | {name: str(value) for name, value in changes.items()}


def start(*arguments, **environment):
    """The real command line, in a process that dies if it opens a connection."""
    return Forked(list(map(str, arguments)), _environment(environment))


def new_interpreter(*arguments, **environment):
    """The same from the very start of Python, which takes seconds more."""
    return subprocess.Popen(
        [sys.executable, "main.py", *map(str, arguments)],
        cwd=ROOT,
        env=_environment(environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=3000):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return Finished(process.returncode, stdout, stderr)


def command(*arguments, **environment):
    return finish(start(*arguments, **environment))


def long_command(*arguments, **environment):
    """Only a new interpreter tunes malloc, without which training takes up to 1.6 times as long."""
    return finish(new_interpreter(*arguments, **environment), timeout=7200)


def wait_for(process, words):
    """Reads the process's log up to a line with `words`."""
    lines = []
    for line in process.stderr:
        lines.append(line)
        if words in line:
            return line
    pytest.fail(f"the log ended without {words!r}:\n{''.join(lines)}")


def curves(run_dir):
    """The rows of metrics without the timings."""
    timings = ("images_per_second", "flops_per_second", "mfu", "steps_per_sec", "data_wait_seconds")
    return [{k: v for k, v in row.items() if k not in timings} for row in metrics(run_dir)]


def steps_in(run_dir):
    return sorted(int(path.name) for path in Path(run_dir, "checkpoints").iterdir())


def assert_same_bits(first, second):
    first, second = saved(first), saved(second)
    assert first.keys() == second.keys()
    for name in first:
        assert first[name].tobytes() == second[name].tobytes(), name


def train(config, run_dir, **options):
    return vdm.Experiment(config).train_and_evaluate(run_dir, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
