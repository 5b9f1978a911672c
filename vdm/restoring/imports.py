"""diffusers' models as checkpoints, from the hub or from a folder."""

import functools
import hashlib
import json
from pathlib import Path

from flax import traverse_util

from vdm import files
from vdm.config.loading import resolve
from vdm.errors import UserError
from vdm.pretrained import diffusers
from vdm.pretrained.hub import SCHEME, Repository
from vdm.restoring.checkpoint import Checkpoint
from vdm.runs.checkpoints import Arrays


def find(name: str) -> Checkpoint | None:
    """The weights are fetched when they are first read."""
    imported = diffusers.find(Repository(name, "The checkpoint"))
    if imported is None:
        if name.startswith(SCHEME):
            raise UserError(f"{name} holds neither diffusers' UNet2DModel nor its AutoencoderKL.")
        return None

    @functools.cache
    def read() -> Arrays:
        return {("step",): 0, **{("params", *p): x for p, x in imported.read_params().items()}}

    config = resolve(traverse_util.unflatten_dict(imported.keys, sep=".")).to_dict()
    # A folder may be saved into again.
    local = [files.digest(file) for file in sorted(Path(name).glob("**/*.safetensors"))]
    identity = hashlib.sha256(json.dumps([name, imported.keys, local]).encode()).hexdigest()
    return Checkpoint(name, name, identity, read, config, only_weights="ema")
