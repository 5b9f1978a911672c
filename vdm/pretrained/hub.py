"""A pretrained model's files, in a folder or on the Hugging Face hub."""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from vdm.errors import UserError
from vdm.io import files
from vdm.io.logs import log

SCHEME = "hf://"

Weights = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Repository:
    """`name` is a folder, or `owner/name[/subfolder]` with or without hf:// before it.

    A file that has been downloaded is used as it is, so only the first use needs a connection.
    """

    name: str
    key: str  # the config key or flag that named it
    others: tuple[str, ...] = ()  # files beside the weights and the config that `digest` covers

    def find(self, file: str) -> Path | None:
        """Returns the file's local path, or None if the model has no such file."""
        if not self.name.startswith(SCHEME) and (folder := Path(self.name).expanduser()).is_dir():
            return folder / file if (folder / file).is_file() else None
        return self._from_hub(file)

    def file(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise UserError(f"{self.key} is {self.name}, which has no {file}.")
        return path

    def json(self, file: str) -> dict[str, Any]:
        try:
            return json.loads(self.file(file).read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise UserError(f"The {file} of {self.name} is damaged: {error}.") from error

    def weights(self, stem: str = "model") -> Weights:
        """Returns the safetensors in float32. Other formats are pickles, and are never read."""
        weights: Weights = {}
        for path in self._weight_files(stem):
            try:
                weights |= safetensors.numpy.load_file(path)
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is cut off or damaged: {error}.") from error
        return {name: x.astype(np.float32, copy=False) for name, x in weights.items()}

    @functools.cached_property
    def digest(self) -> str:
        """A hash of an encoder's files, wherever they are kept."""
        paths = (*self._weight_files("model"), *map(self.file, ("config.json", *self.others)))
        return hashlib.sha256("".join(map(files.digest, paths)).encode()).hexdigest()

    def _weight_files(self, stem: str) -> list[Path]:
        whole, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
        if self.find(whole) or not self.find(index):
            return [self.file(whole)]
        return [self.file(shard) for shard in sorted(set(self.json(index)["weight_map"].values()))]

    def _from_hub(self, file: str) -> Path | None:
        import httpx2
        import huggingface_hub as hub
        from huggingface_hub import errors

        owner, _, rest = self.name.removeprefix(SCHEME).partition("/")
        name, _, subfolder = rest.partition("/")
        if owner in ("", ".", "..", "~") or not name:
            raise UserError(f"{self.key} is {self.name}: neither a folder nor a hub's owner/name.")
        place = (f"{owner}/{name}", f"{subfolder}/{file}".lstrip("/"))
        try:
            cached = hub.try_to_load_from_cache(*place)
            if cached is not None:  # else than a path, it says that there is no such file
                return Path(cached) if isinstance(cached, str) else None
            log.info(f"Fetching {place[1]} of {place[0]}")
            return Path(hub.hf_hub_download(*place))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, httpx2.HTTPError, errors.HFValidationError) as error:
            reason = str(error).strip().splitlines()[0].rstrip(".")
            raise UserError(
                f"{self.key} is {self.name}, which is no folder and can't be fetched from the "
                f"hub: {reason}. Check the name, or download the model and name its folder."
            ) from error
