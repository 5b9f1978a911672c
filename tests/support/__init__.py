"""What the tests share."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from flax import traverse_util

from vdm.restoring import find_checkpoint

ROOT = Path(__file__).parents[2]
PARTS = Path(__file__).with_name("parts.py")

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

# The digits recipe, cut to seconds.
QUICK_DIGITS = [
    "--config=configs/digits.py",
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
    return ["--config=cifar10", *(f"--config.{key}={value}" for key, value in flat.items())]


def shared(name):
    """Real data from the folder beside the checkout. CI must have it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs ../shared/{name}")
    return path


def metrics(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def saved(checkpoint):
    return {"/".join(path): x for path, x in find_checkpoint(checkpoint).read().items()}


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


def start(*arguments, **environment):
    """The real command line, in a process that dies if it opens a connection."""
    offline = {"PYTHONPATH": str(Path(__file__).with_name("offline"))}
    return subprocess.Popen(
        [sys.executable, "main.py", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | offline | {name: str(value) for name, value in environment.items()},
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
