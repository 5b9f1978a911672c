import os
import pty
import subprocess
import sys
import termios
import types

import pytest

import vdm
from tests.support import ROOT, as_flags, toy
from vdm.runs.opening import Start
from vdm.training.trainer import Trainer


@pytest.mark.parametrize(
    ("seconds", "last_step", "words"),
    [(30.0, 121, "about 60 minutes"), (300.0, 10**7, "95 years, evaluation aside. This recipe")],
)
def test_the_forecast_comes_once(seconds, last_step, words, caplog):
    timing = types.SimpleNamespace(finished_step=1, seconds=seconds, seconds_per_step=seconds)
    config = vdm.default_config()
    config.training.num_steps_train = last_step
    trainer = Trainer(config, None, Start("run", 0, 0, True), timing, *[None] * 4, 1, 1)
    trainer._forecast_once()
    trainer._forecast_once()
    (message,) = caplog.messages
    assert words in message and ("cifar10_small" in message) == ("years" in words)


def test_a_terminal_gets_a_progress_bar(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    arguments = [sys.executable, "main.py", *as_flags(toy()), f"--workdir={tmp_path}"]
    with subprocess.Popen(
        arguments, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=terminal
    ) as process:
        shown = b""
        while b"eval_bpd" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert process.returncode == 0 and b"Training:   0%|" in shown
