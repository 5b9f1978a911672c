"""From any files to one stored form. Training never sees a file format.

`build_source` gives the shapes of the data that a config names, and `load_dataset` reads it. Each
source's module is imported only once it is named.
"""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.data import dataset
from vdm.data.augment import Augmented
from vdm.data.cache import Cache
from vdm.data.dataset import Dataset, Spec
from vdm.data.given import Given, Pictures
from vdm.data.layout import Layout
from vdm.data.source import Source
from vdm.errors import UserError
from vdm.legacy import splits
from vdm.prepare.rules import Rules

# These have a shape of their own, and are built as a user's source is.
_OF_OWN_SHAPE = {
    "cifar10": "named:Cifar10",
    "cifar10_aug": "named:Cifar10Augmented",
    "cifar10_aug_with_channel": "named:Cifar10AugmentedWithChannels",
    "mnist": "named:Mnist",
    "fashion_mnist": "named:FashionMnist",
    "digits": "named:Digits",
}
SOURCES = {
    "files": "files.source:Files",
    "arrays": "arrays.source:Arrays",
    "series": "series:SeriesTable",
    "shapes": "files.shapes:ShapeFiles",
    "text": "text.source:TextFiles",
    "text8": "text.source:Text8",
    **_OF_OWN_SHAPE,
    "imagenet32": "files.source:ImageNet",
    "imagenet64": "files.source:ImageNet",
    "tfds:NAME": "files.source:Tfds",
}
_CONTRACTS = dict.fromkeys(("load", "augment"), plugins.returning(Mapping, "a dict"))


def build_source(data: ConfigDict) -> Source:
    """Returns the source that the config's `data` names. It has shapes, but has loaded nothing."""
    _check(data)
    name = "tfds:NAME" if data.dataset.startswith("tfds:") else data.dataset
    part = plugins.find("data.dataset", name, SOURCES)
    if name in SOURCES:
        part = pkgutil.resolve_name(f"{__name__}.{part}")
    if not (isinstance(part, type) and issubclass(part, Source)):
        raise UserError(f"data.dataset is {data.dataset}, which is not a subclass of vdm.Source.")

    rules = Rules(**splits.rules_for(data.to_dict()))
    if name in _OF_OWN_SHAPE or plugins.is_user_code(name):
        source = _in_configured_shape(part, data, rules)
    else:
        source = part(data, rules)  # type: ignore[call-arg]
    if data.get("degrade"):
        from vdm.data.degrading import Degraded

        source = Degraded(source, data)
    if data.get("flip") or data.get("turn"):
        source = Augmented(source, data.flip, data.turn)
    add_reader(source, data)
    return source


def load_dataset(
    source: Source, spec: Spec, validation_size: int, validation_share: float = 0.0
) -> Dataset:
    """Reads the source, and returns its splits with the fields in `spec`."""
    loaded = source.load()
    found = dataset.checked_dataset(loaded, source, spec, validation_size, validation_share)
    if sampled := splits.sampled_fingerprint(dataset.fingerprinted(loaded, spec)):
        return dataclasses.replace(found, sampled_fingerprint=sampled)
    return found


def add_reader(source: Source, data: ConfigDict) -> None:
    """Lets a task read, through `source.given`, the files that are given beside the data."""
    vars(source)["given"] = _GivenReader(data)


@dataclasses.dataclass(frozen=True)
class _GivenReader:
    """Most runs are given nothing, so the readers are imported on use."""

    data: ConfigDict

    def pictures(
        self, given: Any, shape: tuple[int, ...], levels: int, key: str, is_mask: bool = False
    ) -> Pictures:
        from vdm.prepare.given import read_pictures

        return read_pictures(given, shape, levels, key, is_mask)

    def examples(self, given: Any, layout: Layout, what: str) -> Given:
        from vdm.prepare.given import read_examples

        return read_examples(given, layout, self.data, what)


def _check(data: ConfigDict) -> None:
    window = data.get("value_range")
    if window and not (len(window) == 2 and window[0] < window[1]):
        raise UserError(f"data.value_range must be (black, white), the lower first, not {window}.")
    if data.get("levels") == 1:
        raise UserError("data.levels must be at least 2, or 0 for the data's own.")
    if data.get("degrade_args") and not data.degrade:
        raise UserError("data.degrade_args is set, but data.degrade isn't.")
    if data.get("channel_axis") == "none" and data.dataset != "arrays":
        raise UserError("data.channel_axis=none is for data.dataset=arrays. Set data.channels=1.")
    if data.path and data.dataset == "digits":
        raise UserError(
            "data.path is set, but data.dataset is digits, which reads no files. For your own "
            "images, use --config=folder."
        )


def _in_configured_shape(part: type[Source], data: ConfigDict, rules: Rules) -> Source:
    settings = {"path": data.path, "url": data.url, "ignore_cache": data.ignore_cache}
    if not plugins.is_user_code(data.dataset):
        settings |= {"cache": Cache.of(data), "download_seconds": data.download_seconds}
    source = plugins.build(part, "data.args", data.args.to_dict(), **settings)
    if not hasattr(source, "image_shape"):
        raise UserError(f"{part.__name__} needs an image_shape, such as (32, 32, 3).")
    plugins.hold_methods(source, _CONTRACTS)

    own = (*source.image_shape, source.levels)
    asked = (data.image_size, data.image_width or data.image_size, data.channels, data.levels)
    if not any(asked):
        return source
    if len(own) == len(asked) and all(x in (0, y) for x, y in zip(asked, own, strict=True)):
        return source
    from vdm.prepare.files.source import Reshaped

    return Reshaped(data, rules, source)
