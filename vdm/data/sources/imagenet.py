"""Downsampled ImageNet, from the official files of either data set of that name."""

import glob
from collections.abc import Mapping
from pathlib import Path

from ml_collections import ConfigDict

from vdm.data.source import Columns
from vdm.data.sources.files import Files
from vdm.errors import UserError
from vdm.io.logs import log

_OFFICIAL_TRAINING_IMAGES = (1_281_149, 1_281_167)  # van den Oord et al., Chrabaszcz et al.


class ImageNet(Files):
    keeps_order = True

    def __init__(self, data: ConfigDict) -> None:
        self._side = int(data.dataset.removeprefix("imagenet"))
        super().__init__(data, (self._side, self._side, 3))

    @property
    def description(self) -> str:
        return f"{super().description}; test is its validation set"

    def load(self) -> Mapping[str, Columns]:
        splits = super().load()
        if [name.split()[0] for name in self._summary["names"]] != [self._name()]:
            raise self._not_official()
        if len(splits["train"]["images"]) not in _OFFICIAL_TRAINING_IMAGES:
            log.warning("These files aren't the whole data set, so results aren't comparable.")
        return splits

    def _name(self) -> str:
        return f"ImageNet-{self._side}"

    def _paths(self) -> dict[str, Path]:
        folder, size = self._local_paths.get("data.path", Path()), f"{self._side}x{self._side}"
        if not (self._data.path and folder.is_dir()):
            raise self._not_official()
        if all((folder / f"{split}_{size}.tar").is_file() for split in ("train", "valid")):
            # A pattern for train and valid alone, since the folder may hold the other size too.
            return {"data.path": Path(glob.escape(str(folder)), f"[tv][ra][al]i[nd]_{size}.tar")}
        if not any(folder.rglob("val_data.npz")):
            raise self._not_official()
        return {"data.path": Path(glob.escape(str(folder)), "**", "*_data*.npz")}

    def _not_official(self) -> UserError:
        size = f"{self._side}x{self._side}"
        return UserError(
            f"ImageNet isn't downloaded for you. Put train_{size}.tar and valid_{size}.tar (van "
            "den Oord et al. 2016) in a folder, or else the unpacked .npz files of Chrabaszcz "
            "et al. (2017), and pass it as --config.data.path=FOLDER"
            + (f"; {self._data.path} holds neither." if self._data.path else ".")
        )
