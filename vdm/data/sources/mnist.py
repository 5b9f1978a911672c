"""MNIST (LeCun et al. 1998) and Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), from idx files."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from vdm.data.ingest.formats import idx
from vdm.data.ingest.formats.folders import File
from vdm.data.source import Columns, Source
from vdm.data.sources.bucket_copy import local_path
from vdm.data.sources.download import read_downloaded
from vdm.errors import UserError

_FILES = {
    (split, field): f"{prefix}-{field}-idx{rank}-ubyte"
    for split, prefix in (("train", "train"), ("test", "t10k"))
    for field, rank in (("images", 3), ("labels", 1))
}


@dataclasses.dataclass
class Mnist(Source):
    path: str = ""
    url: str = ""
    ignore_cache: bool = False
    cache_dir: str = ""
    download_seconds: float = 20.0

    image_shape = (28, 28, 1)
    description = "MNIST"
    has_official_test = True
    official: ClassVar[str] = "https://storage.googleapis.com/cvdf-datasets/mnist/"
    sha256: ClassVar[tuple[str, ...]] = (  # In the order of `_FILES`.
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    )

    def load(self) -> Mapping[str, Columns]:
        way_out = (
            f"Fetch {', '.join(f'{name}.gz' for name in _FILES.values())} from {self.official} "
            "where you can, and pass their folder as --config.data.path=FOLDER."
        )
        if self.path:
            local = local_path(self.path, self.cache_dir, self.ignore_cache)
            return read(*(_find(local, name, way_out) for name in _FILES.values()))
        folder = (self.url or self.official).rstrip("/") + "/"
        urls = {
            f"{folder}{name}.gz": sha256 if folder == self.official else None
            for name, sha256 in zip(_FILES.values(), self.sha256, strict=True)
        }
        return read_downloaded(
            urls, read, self.cache_dir, self.ignore_cache, way_out, self.download_seconds
        )


class FashionMnist(Mnist):
    description = "Fashion-MNIST"
    official = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
    sha256 = (
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    )


def read(*paths: Path) -> dict[str, Columns]:
    splits: dict[str, dict] = {"train": {}, "test": {}}
    for (split, field), path in zip(_FILES, paths, strict=True):
        values = idx.array_in(File(str(path), path)).whole()
        splits[split][field] = values[..., None] if field == "images" else values
    return dict(splits)


def _find(folder: Path, name: str, way_out: str) -> Path:
    # Some tools turn the dash before idx into a dot as they unpack.
    for spelling in (name, f"{name}.gz", name.replace("-idx", ".idx")):
        if (folder / spelling).is_file():
            return folder / spelling
    raise UserError(f"{folder} has no {name}, gzipped or not. {way_out}")
