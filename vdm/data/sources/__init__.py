"""The data sets that `data.dataset` names, one file for each format."""

from ml_collections import ConfigDict

from vdm import plugins
from vdm.data.source import Source
from vdm.data.sources import cifar10, digits, imagenet
from vdm.errors import UserError

SOURCES = {
    "cifar10": cifar10.Cifar10,
    "cifar10_aug": cifar10.Cifar10Augmented,
    "cifar10_aug_with_channel": cifar10.Cifar10AugmentedWithChannels,
    "imagenet32": imagenet.ImageNet32,
    "imagenet64": imagenet.ImageNet64,
    "digits": digits.Digits,
}


def build_source(data: ConfigDict) -> Source:
    part = plugins.find("data.dataset", data.dataset, SOURCES)
    if not (isinstance(part, type) and issubclass(part, Source)):
        raise UserError(f"data.dataset is {data.dataset}, which is not a subclass of vdm.Source.")
    if data.path and part is digits.Digits:
        raise UserError(
            "data.path is set, but data.dataset is digits, which reads no files. Name the data set "
            "that the path holds, for instance with --config=cifar10_small."
        )
    return plugins.build(
        part,
        "data.args",
        data.args.to_dict(),
        path=data.path,
        url=data.url,
        ignore_cache=data.ignore_cache,
    )
