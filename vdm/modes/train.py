"""`--mode=train`: resumes the command's run in the workdir, or starts one."""

from typing import Any

from vdm import storage
from vdm.experiment import Experiment
from vdm.logs import log
from vdm.loop import Referee
from vdm.modes.request import Request
from vdm.restoring import adapting, parts
from vdm.runs import fresh
from vdm.runs.finding import InWorkdir, is_inside
from vdm.runs.naming import run_name
from vdm.tasks import find_task
from vdm.training import hosts


def run(request: Request, referee: Referee = None) -> dict[str, Any]:
    checkpoint, sweep = request.checkpoint, request.config.sweep
    if sweep.grid or sweep.choice or sweep.uniform or sweep.log_uniform or sweep.seeds:
        log.warning(
            "The config names a sweep, but this is one run of it as it stands. Add --mode=sweep."
        )
    named = checkpoint.run_dir if checkpoint and checkpoint.is_whole_run else None
    if named and request.workdir and not is_inside(named, storage.place(request.workdir)):
        named = None  # a workdir that the user gave is never written outside of
    name = run_name(request.config_name, request.overrides, request.config.exp_name)
    marker, launch_id = request.marker, fresh.launch_id()
    is_fresh = request.fresh or bool(launch_id or (marker and hosts.from_leader(marker.is_there)))
    destination = InWorkdir(request.writable_workdir(), name, is_fresh, named, launch_id, marker)
    if checkpoint:
        adapting.inherit(request.config, checkpoint, request.overrides)
    task = find_task(request.config.task)
    parts.describe(request.config, task, destination)
    return Experiment(request.config)._train(destination, checkpoint, referee)
