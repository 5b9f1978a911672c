"""MNIST (LeCun et al. 1998) and Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), from idx files."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from vdm.data.formats import idx
from vdm.data.formats.folders import File
from vdm.data.source import Columns, Source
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

    image_shape = (28, 28, 1)
    description = "MNIST"
    has_official_test = True
    official: ClassVar[str] = "https://storage.googleapis.com/cvdf-datasets/mnist/"

    def load(self) -> Mapping[str, Columns]:
        way_out = (
            f"Fetch {', '.join(f'{name}.gz' for name in _FILES.values())} from {self.official} "
            "where you can, and pass their folder as --config.data.path=FOLDER."
        )
        if self.path:
            return read(*(_find(Path(self.path), name, way_out) for name in _FILES.values()))
        from vdm.data import download  # imports tensorflow-datasets, which local files don't need

        urls = [f"{(self.url or self.official).rstrip('/')}/{name}.gz" for name in _FILES.values()]
        archive = download.Archive("mnist", urls, self.image_shape, read)
        return download.prepared(archive, self.ignore_cache, way_out)


class FashionMnist(Mnist):
    description = "Fashion-MNIST"
    official = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"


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
