"""`--mode=export`: a checkpoint's weights as safetensors, with its config."""

from typing import Any

from vdm import storage
from vdm.errors import UserError
from vdm.logs import log
from vdm.model import Model
from vdm.modes.request import Request
from vdm.restoring import exports
from vdm.tasks.shapes.features import FIRST_STAGE
from vdm.training import hosts


def run(request: Request) -> dict[str, Any]:
    assert request.checkpoint is not None
    checkpoint, config = request.checkpoint, request.config
    folder = request.results_dir(must_not_hold=(*exports.FILES, FIRST_STAGE), what="an export")
    model = Model(config, checkpoint, request.trust_code, request.workdir)
    try:
        first = model._first_stage
    except UserError as error:
        first = None
        log.warning(f"The export has no first stage, and can't sample by itself. {error}")
    if hosts.is_leader():
        if not request.output:
            folder = storage.new_dir(folder / "exports" / f"step={model.step}-{config.weights}")
        if first:
            _write(folder / FIRST_STAGE, first)
        _write(folder, model)
    return {"output": str(folder), "step": model.step, "weights": config.weights}


def _write(folder: storage.Place, model: Model) -> None:
    exports.write(folder, model._variables, model.step, model.config.to_dict(), model._checkpoint)
