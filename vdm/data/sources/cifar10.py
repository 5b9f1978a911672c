"""CIFAR-10 (Krizhevsky 2009), from its official binary files."""

import dataclasses
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from vdm.data import augment
from vdm.data.ingest.formats import cifar
from vdm.data.source import Columns, Source
from vdm.data.sources.bucket_copy import local_path
from vdm.data.sources.download import read_downloaded
from vdm.errors import UserError
from vdm.io.logs import log

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
_SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_FILES = {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]}
_NAMES = [name for names in _FILES.values() for name in names]
_OFFICIAL_SIZES = {"train": 50_000, "test": 10_000}
_USE_LOCAL_FILES = (
    f"Fetch {URL} where you can, and pass that file, or the folder that it unpacks to, as "
    "--config.data.path=PATH."
)


@dataclasses.dataclass
class Cifar10(Source):
    path: str = ""
    url: str = ""
    ignore_cache: bool = False
    cache_dir: str = ""
    download_seconds: float = 20.0

    image_shape = (32, 32, 3)
    description = "CIFAR-10"
    has_official_test = True

    def load(self) -> Mapping[str, Columns]:
        path = local_path(self.path, self.cache_dir, self.ignore_cache)
        splits = read(path) if self.path else self._download()
        sizes = {split: len(splits[split]["images"]) for split in _FILES}
        if sizes != _OFFICIAL_SIZES:
            log.warning(
                "These files hold %d training and %d test images, not CIFAR-10's 50,000 and "
                "10,000. Results aren't comparable with published ones.",
                *sizes.values(),
            )
        return splits

    def _download(self) -> Mapping[str, Columns]:
        archive = {URL: _SHA256} if self.url in ("", URL) else {self.url: None}
        return read_downloaded(
            archive,
            read,
            self.cache_dir,
            self.ignore_cache,
            _USE_LOCAL_FILES,
            self.download_seconds,
        )


class Cifar10Augmented(Cifar10):
    description = "CIFAR-10, trained with flips and turns"

    def augment(self, batch: Columns, uniforms: np.ndarray) -> Columns:
        return augment.flip_and_turn(batch, uniforms)


class Cifar10AugmentedWithChannels(Cifar10):
    description = "CIFAR-10, trained with flips, turns and permuted channels"

    def augment(self, batch: Columns, uniforms: np.ndarray) -> Columns:
        return augment.permute_channels(augment.flip_and_turn(batch, uniforms), uniforms[:, 3:])


def read(path: Path) -> dict[str, Columns]:
    """Returns the splits in the official archive, in the folder that it unpacks to, or in the one
    above."""
    if not path.exists():
        raise UserError(f"data.path is {path}, which doesn't exist.")
    try:
        contents = _read_folder(path) if path.is_dir() else _read_archive(path)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise UserError(
            f"Can't read {path} as CIFAR-10's archive or folder ({reason}). {_USE_LOCAL_FILES}"
        ) from error
    if missing := [name for name in _NAMES if name not in contents]:
        raise UserError(
            f"{path} lacks {', '.join(missing)}. It must hold CIFAR-10's binary version; the "
            f"Python version is pickled, and is never read. {_USE_LOCAL_FILES}"
        )

    records = {
        name: cifar.records(path / name, np.frombuffer(contents[name], np.uint8), 1)
        for name in _NAMES
    }
    shortest, *_, longest = sorted(_FILES["train"], key=lambda name: len(records[name]))
    if len(records[shortest]) != len(records[longest]):
        raise UserError(
            f"{path / shortest} is cut off: it has {len(records[shortest])} images, and {longest} "
            f"has {len(records[longest])}. Fetch it again."
        )
    return {
        split: _columns(np.concatenate([records[name] for name in names]))
        for split, names in _FILES.items()
    }


def _read_folder(folder: Path) -> dict[str, bytes]:
    if (folder / "cifar-10-batches-bin").is_dir():
        folder /= "cifar-10-batches-bin"
    return {name: (folder / name).read_bytes() for name in _NAMES if (folder / name).exists()}


def _read_archive(path: Path) -> dict[str, bytes]:
    contents = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in _NAMES and (file := archive.extractfile(member)):
                contents[name] = file.read()
    return contents


def _columns(records: np.ndarray) -> Columns:
    return {"images": cifar.images(records).copy(), "labels": records[:, 0].copy()}
