"""`--dry_run`: a config's size and cost."""

from typing import Any

from vdm.experiment import Experiment
from vdm.modes.request import Request


def run(request: Request) -> dict[str, Any]:
    return Experiment(request.config).dry_run()
