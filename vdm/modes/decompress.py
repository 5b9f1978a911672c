"""`--mode=decompress`: from that file back to the images."""

import dataclasses
from pathlib import Path
from typing import Any

from vdm import storage
from vdm.compression import container, folders
from vdm.config import rules
from vdm.config.loading import resolve
from vdm.errors import UserError
from vdm.modes import compress
from vdm.modes.request import Request
from vdm.restoring import find_checkpoint
from vdm.runs import checkpoints


def run(request: Request) -> dict[str, Any]:
    assert request.input and request.output
    source = storage.place(request.input)
    try:
        archive = container.from_bytes(source.read_bytes(), str(source))
    except OSError as error:
        raise UserError(f"Can't read {source}: {storage.reason(error)}.") from error
    if "://" in request.output:
        raise UserError("--output must be a local folder.")
    folder = Path(str(storage.writable_dir(request.output, "--output")))
    folders.require_room(folder, archive.layouts, request.overwrite)

    is_portable = archive.middles is not None
    codec, _ = compress.open_codec(_as_made(request, archive), archive.timesteps, is_portable)
    tiles = codec.decompress(archive)
    folders.require_room(folder, archive.layouts, request.overwrite)
    folders.write(folder, archive.layouts, tiles, codec.tiling)
    count = len(archive.layouts)
    return {"output": str(folder), "images": count, **compress.seconds(codec)}


def _as_made(request: Request, archive: container.Archive) -> Request:
    """A run has gone on since, perhaps, but the file says which step and weights it needs."""
    checkpoint = request.checkpoint
    if not (checkpoint and checkpoint.step_dir and archive.source):
        return request
    weights, step = archive.source
    step_dir = checkpoint.step_dir.parent / str(step)
    if checkpoint.is_whole_run and checkpoints.is_whole(step_dir):
        checkpoint = find_checkpoint(step_dir)
    config = request.config
    if "weights" not in request.overrides and weights in rules.weight_names(config):
        config = resolve(config, {"weights": weights})
    return dataclasses.replace(request, config=config, checkpoint=checkpoint)
