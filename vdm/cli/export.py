"""`--mode=export`: a checkpoint's weights as safetensors, for vdm or diffusers, or its sampler."""

from typing import Any

import jax
from flax import traverse_util

from vdm.cli.command import Command
from vdm.data import held_out
from vdm.errors import UserError, redacted
from vdm.io import storage
from vdm.model import Model
from vdm.plan.configs import read_config
from vdm.pretrained import diffusers_export
from vdm.runs import adapter_files, exports, record
from vdm.runs.models import Checkpoint
from vdm.runtime import hosts
from vdm.tasks.common import adapters, lora
from vdm.tasks.denoising.task import DenoisingTask
from vdm.tasks.shapes.flow import FIRST_STAGE
from vdm.tools import portable

# Each format writes one of these last.
_OF_A_WHOLE_ONE = (exports.WEIGHTS, "model_index.json", diffusers_export.LORA, portable.FILE)
# A reader would take these for parts of the export, whichever format it has.
_MISLEADING = (*exports.FILES, adapter_files.FILE, FIRST_STAGE, "unet")


def run(command: Command) -> dict[str, Any]:
    assert command.checkpoint is not None
    config, folder = command.config, command.results_dir()
    if command.output:
        hosts.from_process_0(lambda: _require_room(folder, None))
    checkpoint = unmerged = command.checkpoint
    kind = config.export.format
    if kind != "diffusers" and adapters.is_lora(checkpoint.config):
        config = read_config(adapter_files.without_lora(config.to_dict()), trust_code=True)
        checkpoint = adapter_files.merged(checkpoint)
    model = Model(config, checkpoint, command.trust_code, command.workdir)
    try:
        first = model._first_stage
    except UserError as error:
        raise UserError(
            f"An export needs its first stage, or it couldn't sample. {error}"
        ) from error
    for_others = {"diffusers": _for_diffusers, "stablehlo": portable.files}
    made = for_others[kind](model) if kind in for_others else {}

    def write() -> str:
        contents, target = made or _for_vdm(model, first, unmerged), folder
        if command.output:
            _require_room(target, contents)
        else:
            usual = folder / "exports" / f"step={model.step}-{config.weights}"
            target = storage.new_dir(usual, is_usable=lambda x: not _obstacle(x, contents))
        storage.write_together(target, contents)
        return str(target)

    result = {"output": hosts.from_process_0(write), "step": model.step, "weights": config.weights}
    return result | {"changes": model._changes}


def _require_room(folder: storage.AnyPath, contents: dict[str, bytes] | None) -> None:
    if obstacle := _obstacle(folder, contents):
        raise UserError(f"{folder} {obstacle}. Choose another --output.")


def _obstacle(folder: storage.AnyPath, contents: dict[str, bytes] | None) -> str:
    """Says what keeps an export out of the folder, as far as its `contents` are known yet.

    A file with the very bytes that are to be written is none: an attempt was cut short after it.
    """
    if any((folder / name).exists() for name in _OF_A_WHOLE_ONE):
        return "already holds an export"
    if contents is None:
        return ""
    below = (f"{name}/{x}" for name in _MISLEADING for x in storage.names_in(folder / name))
    for name in sorted({*contents, *below, *(x for x in _MISLEADING if (folder / x).is_file())}):
        is_ours = name in contents and storage.holds(folder / name, contents[name])
        if (folder / name).exists() and not is_ours:
            return f"has a {name} of its own"
    return ""


def _for_vdm(model: Model, first_stage: Model | None, unmerged: Checkpoint) -> dict[str, bytes]:
    contents: dict[str, bytes] = {}
    parts: dict[str, str] = {}
    if first_stage:
        its_files, parts[FIRST_STAGE] = _contents(first_stage, {})
        contents |= {f"{FIRST_STAGE}/{name}": data for name, data in its_files.items()}
    if adapters.is_in(unmerged.config):
        contents[adapter_files.FILE] = adapter_files.content(unmerged)
    return contents | _contents(model, parts)[0]


def _for_diffusers(model: Model) -> dict[str, bytes]:
    task, keys, require = model._task, model.config.get("model", {}), diffusers_export.require
    has_our_sampler = isinstance(task, DenoisingTask) and not hasattr(task, "generate")
    require(has_our_sampler, f"task={model.config.task}")
    assert isinstance(task, DenoisingTask)
    require(keys.network == "unet", f"model.network={keys.network}")
    require(task.source.layout.is_picture and not task.model.grid, "measurements or pairs")
    for name in (
        "conditions",
        "autoencoder",
        "favor_features",
        "shift",
        "time_scale",
        "second_time",
        "linear_start",
        "augmentation",
        "adapter_rank",
    ):
        require(keys[name] == task.keys[f"model.{name}"].default, f"model.{name}={keys[name]}")
    variables, config = jax.device_get(model._variables), redacted(model.config.to_dict())
    params = traverse_util.flatten_dict(adapters.base_of(variables)["network"])
    if keys.lora_rank:
        factors = lora.factors_of(variables.params[adapters.OWN]["network"])
        run = model._checkpoint.run_dir and record.read(model._checkpoint.run_dir)
        base = (run and run.started_from) or ""
        return diffusers_export.lora_files(
            config, task.model.module(), params, factors, model.step, base
        )
    return diffusers_export.files(
        config,
        task.model.module(),
        task.model.schedule,
        params,
        task.source.image_shape,
        model.step,
        lambda: held_out.as_bytes(held_out.for_sharing(model._trained_on())),
    )


def _contents(model: Model, parts: dict[str, str]) -> tuple[dict[str, bytes], str]:
    source, config = model._checkpoint, model.config.to_dict()
    trained_on = source.read_record()
    return exports.contents(model._variables, model.step, config, source, trained_on, parts)
