"""`--mode=train`: a new run, in a directory of its own inside the workdir."""

from typing import Any

from vdm import files
from vdm.experiment import Experiment
from vdm.modes.request import Request
from vdm.workdir import run_name


def run(request: Request) -> dict[str, Any]:
    workdir = files.writable_dir(request.workdir, "--workdir")
    name = run_name(request.config_name, request.overrides, request.config.exp_name)
    return Experiment(request.config).train_and_evaluate(
        workdir / name, checkpoint=request.checkpoint, resume=False
    )
