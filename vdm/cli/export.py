"""`--mode=export`: a checkpoint's weights as safetensors, with its config."""

from typing import Any

from vdm.cli.command import Command
from vdm.errors import UserError
from vdm.io import storage
from vdm.model import Model
from vdm.runs import adapter_files, exports
from vdm.runtime import hosts
from vdm.tasks.common import adapters
from vdm.tasks.shapes.features import FIRST_STAGE


def run(command: Command) -> dict[str, Any]:
    assert command.checkpoint is not None
    checkpoint, config = command.checkpoint, command.config
    folder = command.results_dir(
        must_not_hold=(*exports.FILES, adapter_files.FILE, FIRST_STAGE), what="an export"
    )
    model = Model(config, checkpoint, command.trust_code, command.workdir)
    try:
        first = model._first_stage
    except UserError as error:
        raise UserError(
            f"An export needs its first stage, or it couldn't sample. {error}"
        ) from error
    if hosts.is_process_0():
        if not command.output:
            folder = storage.new_dir(folder / "exports" / f"step={model.step}-{config.weights}")
        parts = {FIRST_STAGE: _write(folder / FIRST_STAGE, first, {})} if first else {}
        if adapters.is_in(checkpoint.config):
            adapter_files.write(folder, checkpoint)
        _write(folder, model, parts)
    result = {"output": str(folder), "step": model.step, "weights": config.weights}
    return result | {"changes": model._changes}


def _write(folder: storage.AnyPath, model: Model, parts: dict[str, str]) -> str:
    source, config = model._checkpoint, model.config.to_dict()
    return exports.write(
        folder, model._variables, model.step, config, source, source.read_record(), parts
    )
