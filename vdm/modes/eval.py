"""`--mode=eval`: a checkpoint's loss on a whole split."""

from typing import Any

from vdm.experiment import Experiment
from vdm.modes.request import Request


def run(request: Request) -> dict[str, Any]:
    assert request.checkpoint is not None
    if "training.num_steps_eval" not in request.overrides:
        request.config.training.num_steps_eval = 0
    return Experiment(request.config).evaluate(request.results_dir(), request.checkpoint)
