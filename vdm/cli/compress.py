"""`--mode=compress`: from a folder of images to one file."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from vdm.cli.command import Command
from vdm.config import rules
from vdm.data import windows
from vdm.errors import MachineError, UserError
from vdm.io import storage
from vdm.io.logs import log
from vdm.model import Model
from vdm.runs import checkpoints
from vdm.runtime import devices, hosts
from vdm.tasks.protocols import with_density
from vdm.tasks.task import require_pictures
from vdm.tools.compression import container
from vdm.tools.compression.codec import Codec
from vdm.tools.compression.folders import Folder
from vdm.tools.compression.pieces import Piece

_TIMESTEPS = 52  # for a model in continuous time


def run(command: Command) -> dict[str, Any]:
    assert command.input and command.output
    settings, target = command.config.compress, storage.as_path(command.output)
    _require_free(target, command.overwrite)
    _keep_the_weights(command, target)
    codec, timesteps = open_codec(command, settings.timesteps, container.FORMAT_VERSION)
    try:
        folder = Folder(Path(command.input).expanduser(), codec.levels)
    except OSError as error:
        raise UserError(f"Can't read {error.filename}: {storage.reason(error)}.") from error
    sizes = [layout[1:3] for layout in folder.layouts]
    tiles = int(windows.counts(np.array(sizes), codec.window).prod(axis=1).sum())
    log.info(f"{len(sizes):,} images take {tiles:,} of the network's windows. T is {timesteps}")

    archive, growth = codec.compress(folder.pictures, folder.layouts)
    data = container.to_bytes(archive)
    if settings.verify:
        try:
            codec.decompress(container.from_bytes(data, "The file"), "Verifying")
        except UserError as error:
            raise MachineError(
                "The file didn't decode, and isn't written. The network must give the same bits "
                "each time that it is called, and here it doesn't."
            ) from error
    _require_free(target, command.overwrite)
    try:
        storage.write(target, data)
    except OSError as error:
        raise MachineError(f"Couldn't write {target}: {storage.reason(error)}.") from error

    result = {"output": str(target), "images": len(folder.layouts), "tiles": tiles}
    primer = (
        archive.stream.pieces(sizes, codec.window)[0][0] if archive.stream.primer_bytes else None
    )
    result |= _rates(folder, len(data), growth, primer)
    result |= {"timesteps": timesteps, "verified": settings.verify, "skipped": folder.skipped}
    return result | seconds(codec)


def open_codec(command: Command, timesteps: int, version: int) -> tuple[Codec, int]:
    """Returns the codec for that format, and its T. A `timesteps` of 0 leaves that to the model."""
    assert command.checkpoint is not None
    if hosts.count() > 1:
        raise UserError("Compressing and decompressing take one process.")
    model = Model(command.config, command.checkpoint, command.trust_code)
    task = with_density(model._task, "Compression")
    require_pictures(task.source, "Compression")
    timesteps = timesteps or task.timesteps or _TIMESTEPS
    name = f"{command.config.weights} of step {model.step}"
    # On a CPU a larger batch leaves the cache, and takes longer for each window.
    batch_size = command.config.compress.batch_size or (2 if devices.is_cpu() else 64)
    return Codec(task, model._variables, timesteps, name, version, batch_size), timesteps


def seconds(codec: Codec) -> dict[str, float]:
    return {"network_seconds": codec.network.seconds, "coder_seconds": codec.coder_seconds}


def _keep_the_weights(command: Command, target: storage.AnyPath) -> None:
    """The file needs them for as long as it exists, and a live run may prune them at any time."""
    checkpoint = command.checkpoint
    if checkpoint is None or checkpoint.step_dir is None:
        return
    if rules.is_posthoc(command.config.weights):
        raise UserError(
            f"weights={command.config.weights} is rebuilt each time, with other last bits on "
            "another machine. Export those weights, and compress with the export."
        )
    if checkpoint.step_dir.name == str((checkpoint.config or {})["training"]["num_steps_train"]):
        return  # No run prunes a step at which it finished.
    try:
        checkpoints.keep_for(checkpoint.step_dir, f"{target} was compressed with this step.")
    except OSError as error:
        raise UserError(
            f"Can't mark {checkpoint.location} to be kept: {storage.reason(error)}. Its run may "
            "delete it, so export it, and compress with the export."
        ) from error


def _require_free(target: storage.AnyPath, overwrite: bool) -> None:
    storage.writable_dir(target.parent, "--output")
    if target.is_dir():
        raise UserError(f"--output is the folder {target}. Name a file, such as images.vdm.")
    if target.exists() and not overwrite:
        raise UserError(f"{target} exists. Choose another --output, or add --overwrite.")


def _rates(folder: Folder, size: int, growth: int, primer: Piece | None) -> dict[str, Any]:
    """Returns bits for each of the images' own values. The `primer` was stored as a WebP."""
    first, values = folder.layouts[0], sum(layout.values for layout in folder.layouts)
    primed = primer.height * primer.width * first.channels if primer else 0
    net = float(growth / (values - primed))
    rates = {"bytes": size, "bpd": 8 * size / values, "net_bpd": net}
    # What the file costs once, over the values of a mean image.
    once = (rates["bpd"] - net) * len(folder.layouts)
    fewest = 2 if primed == first.values else 1  # Alone, that image would have no primer.
    for name, rival in folder.rivals().items():
        rates[f"{name}_bpd"] = rate = 8 * rival / values
        wins_from = max(math.floor(once / (rate - net)) + 1, fewest) if rate > net else math.nan
        rates[f"images_to_beat_{name}"] = wins_from
    return rates
