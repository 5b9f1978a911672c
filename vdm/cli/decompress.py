"""`--mode=decompress`: from that file back to the images."""

import dataclasses
from pathlib import Path
from typing import Any

from vdm.cli import compress
from vdm.cli.command import Command
from vdm.config import rules
from vdm.errors import UserError
from vdm.io import storage
from vdm.plan.configs import read_config
from vdm.runs import checkpoints
from vdm.runs.locating import find_checkpoint
from vdm.tools.compression import container, folders


def run(command: Command) -> dict[str, Any]:
    assert command.input and command.output
    source = storage.as_path(command.input)
    try:
        archive = container.read(source)
    except OSError as error:
        raise UserError(f"Can't read {source}: {storage.reason(error)}.") from error
    if "://" in command.output:
        raise UserError("--output must be a local folder.")
    folder = Path(str(storage.writable_dir(command.output, "--output")))
    folders.require_room(folder, archive.layouts, command.overwrite)

    codec, _ = compress.open_codec(_as_made(command, archive), archive.timesteps, archive.version)
    pictures = codec.decompress(archive)
    folders.require_room(folder, archive.layouts, command.overwrite)
    folders.write(folder, archive.layouts, pictures, codec.levels)
    count = len(archive.layouts)
    return {"output": str(folder), "images": count, **compress.seconds(codec)}


def _as_made(command: Command, archive: container.Archive) -> Command:
    """A run has gone on since, perhaps, but the file says which step and weights it needs."""
    checkpoint = command.checkpoint
    if not (checkpoint and checkpoint.step_dir and archive.source):
        return command
    weights, step = archive.source
    step_dir = checkpoint.step_dir.parent / str(step)
    if checkpoint.is_whole_run and checkpoints.is_whole(step_dir):
        checkpoint = find_checkpoint(step_dir)
    config = command.config
    if "weights" not in command.overrides and weights in rules.weight_names(config):
        config = read_config(config, {"weights": weights})
    return dataclasses.replace(command, config=config, checkpoint=checkpoint)
