"""Downsampled ImageNet (van den Oord et al. 2016), from its official archives of PNG files.

Chrabaszcz et al. (2017) made another, easier data set of the same name, whose bits/dim are about
0.26 lower. VDM's figures are for this one.
"""

import dataclasses
import hashlib
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from vdm import files
from vdm.data.source import Columns, Source
from vdm.errors import UserError
from vdm.logs import log
from vdm.progress import progress


@dataclasses.dataclass
class _ImageNet(Source):
    path: str = ""
    ignore_cache: bool = False

    @property
    def description(self) -> str:
        return f"ImageNet-{self.image_shape[0]} of van den Oord et al.; test is its validation set"

    def load(self) -> dict[str, Columns]:
        size = "{}x{}".format(*self.image_shape)
        names = {"train": f"train_{size}.tar", "test": f"valid_{size}.tar"}
        if not self.path or not all(Path(self.path, name).is_file() for name in names.values()):
            raise UserError(
                f"ImageNet isn't downloaded for you. Put {' and '.join(names.values())} (van den "
                "Oord et al. 2016) in a folder, and pass it as --config.data.path=FOLDER"
                + (f"; {self.path} doesn't hold both." if self.path else ".")
            )
        return {
            split: {"images": self._decoded(Path(self.path, name))} for split, name in names.items()
        }

    def _decoded(self, archive: Path) -> np.ndarray:
        """The archive's images, mapped from a cache that the first use writes."""
        status = archive.stat()
        identity = f"1 {archive.resolve()} {status.st_size} {status.st_mtime_ns}"
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        cache = files.cache_dir() / "data" / f"{archive.stem}-{digest}.npy"
        if self.ignore_cache or not cache.exists():
            log.info("Decoding %s into %s", archive, cache)
            try:
                with files.atomic(cache) as temporary:
                    _decode(archive, self.image_shape, temporary)
            except (OSError, EOFError, tarfile.TarError) as error:
                raise UserError(f"Can't decode {archive} into {cache}: {error}") from error
        return np.load(cache, mmap_mode="r")


class ImageNet32(_ImageNet):
    image_shape = (32, 32, 3)


class ImageNet64(_ImageNet):
    image_shape = (64, 64, 3)


def _decode(path: Path, shape: tuple[int, ...], output: Path) -> None:
    with tarfile.open(path) as archive, output.open("wb") as file:
        members = sorted(filter(_is_png, archive), key=lambda member: member.name)
        if not members:
            raise UserError(f"{path} holds no PNG files, so it isn't the official archive.")
        # tarfile takes an archive that ends between two members for a whole one.
        if path.stat().st_size < archive.offset + 2 * tarfile.BLOCKSIZE:
            raise UserError(f"{path} is cut off, or compressed. Give the official .tar file.")
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(members), *shape)}
        np.lib.format.write_array_header_1_0(file, header)
        with progress("Decoding", len(members), "images") as bar:
            for member in members:
                content = archive.extractfile(member)
                assert content is not None
                image = np.asarray(Image.open(content).convert("RGB"))
                if image.shape != shape:
                    raise UserError(f"{member.name} in {path} is {image.shape}, not {shape}.")
                file.write(image.tobytes())
                bar.advance(1)


def _is_png(member: tarfile.TarInfo) -> bool:
    path = PurePosixPath(member.name)
    return member.isfile() and path.suffix == ".png" and not path.name.startswith(".")
