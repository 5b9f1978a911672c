"""`--mode=export`: a checkpoint's weights as safetensors, with its config."""

from typing import Any

from vdm import storage
from vdm.model import Model
from vdm.modes.request import Request
from vdm.restoring import exports
from vdm.training import hosts


def run(request: Request) -> dict[str, Any]:
    assert request.checkpoint is not None
    checkpoint, config = request.checkpoint, request.config
    folder = request.results_dir(must_not_hold=exports.FILES, what="an export")
    model = Model(config, checkpoint)
    if hosts.is_leader():
        if not request.output:
            folder = storage.new_dir(folder / "exports" / f"step={model.step}-{config.weights}")
        exports.write(folder, model._variables, model.step, config.to_dict(), checkpoint)
    return {"output": str(folder), "step": model.step, "weights": config.weights}
