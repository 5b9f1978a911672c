"""`--mode=decompress`: from that file back to the images."""

from pathlib import Path
from typing import Any

from vdm import storage
from vdm.compression import container, folders
from vdm.errors import UserError
from vdm.modes import compress
from vdm.modes.request import Request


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

    codec, _ = compress.open_codec(request, archive.timesteps)
    tiles = codec.decompress(archive)
    folders.require_room(folder, archive.layouts, request.overwrite)
    folders.write(folder, archive.layouts, tiles, codec.tiling)
    count = len(archive.layouts)
    return {"output": str(folder), "images": count, **compress.seconds(codec)}
