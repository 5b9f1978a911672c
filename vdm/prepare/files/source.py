"""The sources whose pictures are prepared into the cache: `files`, ImageNet and TFDS."""

import dataclasses
import functools
import glob
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from ml_collections import ConfigDict

from vdm.data.cache import Cache
from vdm.data.columns import TEXT, Lazy
from vdm.data.dataset import fingerprint
from vdm.data.layout import Layout
from vdm.data.source import Columns, Source
from vdm.data.stored import Draft, Summary
from vdm.errors import UserError
from vdm.io import storage
from vdm.io.logs import log
from vdm.prepare import folders
from vdm.prepare.conversion import Target
from vdm.prepare.entries import Entry, Found, Reading, Skipped, warn_of
from vdm.prepare.fetching import listed_version, local_path
from vdm.prepare.files import reading
from vdm.prepare.files.building import SIZES, Builder, ImageBuilder
from vdm.prepare.files.urls import Downloader
from vdm.prepare.files.whole_pictures import WindowBuilder
from vdm.prepare.rules import Rules, options
from vdm.prepare.splitting import Splitting

_RESHAPING = ("resized", "enlarged", "cropped")
_WINDOW = 32
_OFFICIAL_TRAINING_IMAGES = (1_281_149, 1_281_167)  # van den Oord et al., Chrabaszcz et al.


class Files(Source):
    """The user's own pictures. A subclass says where others are, and how they are read.

    Attributes:
      keeps_order: It is a published data set, whose examples stay in the order of their names.
    """

    keeps_order: ClassVar[bool] = False
    reading_type: ClassVar[type[Reading]] = Reading

    def __init__(
        self, data: ConfigDict, rules: Rules, shape: tuple[int, ...] = (0, 0, 3), levels: int = 256
    ) -> None:
        """`shape` and `levels` are the data set's own, for where the config gives none."""
        self._data, self._rules, self._cache = data, rules, Cache.of(data)
        self._summary: Summary = {}
        self._copies: dict[str, Path] = {}
        self._listed: tuple[str, str] | None = None
        height = data.image_size or shape[0]
        width = data.get("image_width") or data.image_size or shape[1]
        self._shape = (height, width, data.get("channels") or shape[2])
        self.has_whole_pictures = self.is_cropped = bool(data.get("crop")) or not height
        self.image_shape = _window(data, self._shape) if self.is_cropped else self._shape
        self.levels = data.get("levels") or levels
        self._reading = options(self.reading_type, data, channels=self.image_shape[-1], rules=rules)
        self._splitting = options(Splitting, data, keep_order=self.keeps_order, rules=rules)
        self._own = (shape[2], levels) if shape[0] else None
        if width and not height:
            raise UserError("data.image_width is set, so set data.image_size to the height.")

    @property
    def description(self) -> str:
        name = " and ".join(self._summary.get("names", ())) or self._name()
        if self._own and self._own != (self.image_shape[-1], self.levels):
            name += f" in {self.image_shape[-1]} channels of {self.levels} levels"
        if any(change in self._summary.get("changes", ()) for change in _RESHAPING):
            height, width, _ = self._shape
            return (
                f"{name}, resized to {height}×{width} and so not comparable with published figures"
            )
        return name

    @property
    def layout(self) -> Layout:
        return dataclasses.replace(super().layout, value_range=self._reading.value_range)

    def facts(self) -> Mapping[str, Any]:
        names = ("skipped", "warnings", "ignored", "changes", "classes", "captioned", "is_streamed")
        return {name: self._summary[name] for name in (*names, "with_several_captions")}

    def load(self) -> Mapping[str, Columns]:
        data, splits = self._data, self._prepared_splits()
        self.found = {"data.dead_links": " ".join(self._summary["dead_links"])}
        self.is_streamed = self._summary["is_streamed"]
        self.has_official_test = self._is_named and self._summary["is_test_given"]
        self._report()
        if self.is_cropped:
            self._fit_window(self._summary["largest"])
        if data.get("caption"):
            return {name: _captioned(columns, data.caption) for name, columns in splits.items()}
        return splits

    def _fit_window(self, largest: np.ndarray) -> None:
        """Training never scores what lies beyond every picture, so samples would be noise there."""
        height, width = fitting = np.minimum(largest, self.image_shape[:2]).tolist()
        if (height, width) == self.image_shape[:2]:
            return
        if self._data.crop:
            log.warning(
                "No picture fills a window, so a sample's edge would be noise. Set "
                f"--config.data.crop={height},{width}."
            )
        else:
            log.info(f"The pictures are small, so a new run's windows are {height}×{width}")
            self.fitted = {"data.layout": {"window": fitting}}

    def _prepared_splits(self) -> dict[str, Columns]:
        data, cache, builder = self._data, self._cache, self._builder()
        name, version = self._listed or self._whereabouts()
        if cache.bucket:  # A later load reads the same copy, which mustn't pass for a newer one.
            self._listed = (name, version)

        def write(draft: Draft) -> Summary:
            if data.dataset == "files" and self._rules.refuses_doubts and not data.split_by:
                way_out = " If they are classes, set data.split_by=file."
                folders.require_no_pairs(self._path("data.path"), way_out)
            log.info(f"Preparing the data, once, into {draft.place}")
            summary = builder.write(self._read(draft.folder), draft, cache.most_bytes("prepared"))
            # A bucket keeps this version, to which the files might go back.
            if draft.is_in_bucket and self._whereabouts() != (name, version):
                raise UserError(f"{self._name()} changed while it was prepared. Run this again.")
            return summary

        subject = (name, builder, 0.0 if cache.bucket else cache.most_gb)
        with cache.entry("prepared", subject, write, version, self._has_other_links) as stored:
            self._summary = stored.summary
            if self.is_cropped:
                self._summary = stored.summary | {"largest": stored.array(SIZES).max(axis=0)}
            return builder.splits(stored)

    def _builder(self) -> Builder:
        how = (self._reading, self._splitting, self._data.max_damaged, self._target())
        return WindowBuilder(*how, self.image_shape) if self.is_cropped else ImageBuilder(*how)

    @property
    def _is_named(self) -> bool:
        """Whether it is a published data set, whose own test split is official."""
        return self.keeps_order

    def _target(self) -> Target:
        return Target(self._shape, self.levels, self._reading.value_range, rules=self._rules)

    def _has_other_links(self, summary: Summary, scratch: Path) -> bool:
        """Whether the cache has other dead links than this run should have.

        A new run tries dead links again, and a resumed one keeps to its own list. But what is in a
        bucket serves a new run as it is, or else every host would download all the pictures.
        """
        frozen = self._frozen_links()
        if set(summary["dead_links"]) == frozen or (self._cache.bucket and not frozen):
            return False
        found = itertools.chain.from_iterable(self._read(scratch))
        dead = {item.link for item in found if isinstance(item, Skipped) and item.link}
        return dead != set(summary["dead_links"])

    def _frozen_links(self) -> frozenset[str]:
        links = self.found.get("data.dead_links", self._data.dead_links)
        return frozenset(() if self._data.ignore_cache else links.split())

    def _name(self) -> str:
        return Path(self._data.path).name

    def _addresses(self) -> dict[str, str]:
        """Returns where the config says that the data is, by its key."""
        if not self._data.path:
            raise UserError("Name your data with --config.data.path=PATH.")
        return {f"data.{x}": self._data[x] for x in ("path", "eval_path") if self._data.get(x)}

    def _path(self, key: str) -> Path:
        """Returns what is read for the key. Data in a bucket is first copied."""
        if key not in self._copies:
            self._copies[key] = local_path(self._addresses()[key], self._cache, key)
        return self._copies[key]

    def _whereabouts(self) -> tuple[str, str]:
        """Returns a name for the data, and a version that changes when it does."""
        found = [
            self._as_listed(address, key) if self._is_listed(address) else self._as_on_disk(key)
            for key, address in self._addresses().items()
        ]
        names, versions = zip(*found, strict=True)
        return " ".join(names), " ".join(filter(None, versions))

    def _is_listed(self, address: str) -> bool:
        """Whether the data is known by its listing, and so is copied only to be prepared."""
        return bool(self._cache.bucket) and address.startswith("gs://")

    def _as_listed(self, address: str, key: str) -> tuple[str, str]:
        return f"{self._data.dataset} {storage.as_path(address)}", listed_version(address, key)

    def _as_on_disk(self, key: str) -> tuple[str, str]:
        path = self._path(key)
        next(folders.listing(path, key), None)  # If the path is wrong, this error names the key.
        table = reading.lone_table(path)
        if table and reading.lists_urls(table, self._reading):
            return storage.digest(table), ""  # So a copy of the list has the same cache.
        return str(path.resolve()), folders.signature(table.parent if table else path, key)

    def _read(self, scratch: Path) -> Sequence[Found]:
        downloader = Downloader(
            self._cache.folder("downloads"),
            self._data.download_seconds,
            self._cache.ignore,
            self._frozen_links(),
            self._rules.keeps_to_earlier_downloads,
        )
        reader = reading.Reader(self._reading, downloader, scratch)
        return [reader.read(self._path(key)) for key in self._addresses()]

    def _report(self) -> None:
        summary = self._summary
        for remark in summary["remarks"]:
            log.info(remark)
        for warning in summary["warnings"]:
            log.warning(warning)
        if skipped := summary["skipped"]:
            dead = sum(item["reason"].startswith("dead link") for item in skipped)
            among = f", of which {dead:,} are dead links" if dead else ""
            warn_of(f"Skipped {len(skipped):,}{among}:", [x.values() for x in skipped])
        if ignored := summary["ignored"]:
            warn_of(f"Not used, {len(ignored):,} in all:", list(ignored.items()))


def _window(data: ConfigDict, shape: tuple[int, ...]) -> tuple[int, ...]:
    crop = tuple(data.crop or data.layout.get("window", [_WINDOW]))
    if len(crop) > 2:
        raise UserError(f"data.crop is {crop}, but a picture has two axes.")
    return (crop[0], crop[-1], shape[2])


def _captioned(columns: Columns, caption: str) -> dict[str, Any]:
    def fetch(rows: np.ndarray) -> np.ndarray:
        own = columns["captions"][rows] if "captions" in columns else [""] * len(rows)
        return np.array([text or caption for text in own], TEXT)

    return {**columns, "captions": Lazy(fetch, np.arange(len(columns["names"])))}


class ImageNet(Files):
    """Downsampled ImageNet, from the official files of either data set of that name."""

    keeps_order = True

    def __init__(self, data: ConfigDict, rules: Rules) -> None:
        self._side = int(data.dataset.removeprefix("imagenet"))
        super().__init__(data, rules, (self._side, self._side, 3))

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

    def _addresses(self) -> dict[str, str]:
        if not self._data.path:
            raise self._not_official()
        return super()._addresses()

    def _path(self, key: str) -> Path:
        folder, size = super()._path(key), f"{self._side}x{self._side}"
        if not folder.is_dir():
            raise self._not_official()
        if all((folder / f"{split}_{size}.tar").is_file() for split in ("train", "valid")):
            # A pattern for train and valid alone, since the folder may hold the other size too.
            return Path(glob.escape(str(folder)), f"[tv][ra][al]i[nd]_{size}.tar")
        if not any(folder.rglob("val_data.npz")):
            raise self._not_official()
        return Path(glob.escape(str(folder)), "**", "*_data*.npz")

    def _not_official(self) -> UserError:
        size = f"{self._side}x{self._side}"
        return UserError(
            f"ImageNet isn't downloaded for you. Put train_{size}.tar and valid_{size}.tar (van "
            "den Oord et al. 2016) in a folder, or else the unpacked .npz files of Chrabaszcz "
            "et al. (2017), and pass it as --config.data.path=FOLDER"
            + (f"; {self._data.path} holds neither." if self._data.path else ".")
        )


class Tfds(Files):
    """An image data set of tensorflow-datasets, which takes seconds to import."""

    keeps_order = True

    def _name(self) -> str:
        return self._data.dataset

    def _whereabouts(self) -> tuple[str, str]:
        args = self._data.args.to_dict()
        if self._is_listed(self._address) and "data_dir" not in args:
            name, version = self._as_listed(self._address, "data.path")
            return f"{name} {sorted(args.items())}", version
        folder = Path(self._prepared.data_dir)
        return str(folder), folders.signature(folder, "data.path")

    def _read(self, scratch: Path) -> Sequence[Found]:
        from vdm.prepare.files import tfds

        return [tfds.read(self._prepared, self._reading, self._name())]

    @property
    def _address(self) -> str:
        """Where the named set is, with all its configs and versions."""
        own = re.split("[/:]", self._data.dataset.removeprefix("tfds:"))[0]
        return f"{self._data.path}/{own}"

    @functools.cached_property
    def _prepared(self) -> Any:
        """TFDS's builder. `data.path` is its data_dir, and `data.args` go to it."""
        from vdm.prepare.files import tfds

        name, folder = self._data.dataset.removeprefix("tfds:"), self._data.path or None
        if folder and "://" in folder:
            # From a bucket, only the named set is copied, and it must have been prepared there.
            folder = str(local_path(self._address, self._cache).parent)
        arguments = {"data_dir": folder, **self._data.args.to_dict()}
        return tfds.prepared_builder(name, arguments, self._reading)


class Reshaped(Files):
    """Another source, brought to the config's shape and levels."""

    keeps_order = True

    def __init__(self, data: ConfigDict, rules: Rules, source: Source) -> None:
        super().__init__(data, rules, source.image_shape, source.levels)
        self._source = source

    @property
    def _is_named(self) -> bool:
        return self._source.has_official_test

    @property
    def augments(self) -> bool:
        return self._source.augments

    def augment(self, batch: Columns, uniforms: np.ndarray) -> Columns:
        return self._source.augment(batch, uniforms)

    def load(self) -> Mapping[str, Columns]:
        self._splits = self._source.load()
        if others := sorted(self._splits["train"].keys() - {"images", "labels"}):
            raise UserError(
                f"Converting {self._name()} would lose its {others[0]}. Set data.image_size and "
                "data.channels to 0."
            )
        try:
            return super().load()
        finally:
            del self._splits

    def _target(self) -> Target:
        return dataclasses.replace(super()._target(), source_levels=self._source.levels)

    def _name(self) -> str:
        return self._source.description

    def _whereabouts(self) -> tuple[str, str]:
        return fingerprint(self._splits.values()), ""

    def _read(self, scratch: Path) -> Sequence[Found]:
        return [self._entries()]

    def _entries(self) -> Found:
        for split, columns in self._splits.items():
            for i, image in enumerate(columns["images"]):
                label = {"label": str(columns["labels"][i])} if "labels" in columns else {}
                window = (0, self._source.levels - 1)
                yield Entry(
                    f"{split}[{i:09}]", image, facts={"split": split, **label}, window=window
                )
