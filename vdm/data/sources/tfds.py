"""`tfds:NAME`: an image data set of tensorflow-datasets."""

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging as absl_logging

from vdm.data.ingest.entries import SPLIT_WORDS, Classes, Entry, Found, Note, facts_in
from vdm.data.sources.download import require_answer
from vdm.data.sources.files import Files
from vdm.errors import UserError
from vdm.io.logs import log

# The library warns of a missing dataset_info.json before every first download.
absl_logging.get_absl_logger().addFilter(
    lambda line: "no dataset_info.json" not in line.getMessage()
)


class Tfds(Files):
    keeps_order = True

    def _name(self) -> str:
        return self._data.dataset

    def _whereabouts(self) -> tuple[str, str]:
        from vdm.data.ingest.formats import folders

        folder = Path(self._prepared_builder().data_dir)
        return str(folder), folders.signature(folder, "data.path")

    def _read(self, scratch: Path) -> Sequence[Found]:
        return [self._entries(self._prepared_builder())]

    def _prepared_builder(self) -> Any:
        """`data.path` is TFDS's data_dir, and `data.args` go to the builder."""
        import tensorflow_datasets as tfds  # It takes seconds to import.

        name = self._data.dataset.removeprefix("tfds:")
        needs_tensorflow = UserError(
            f"tensorflow-datasets can't prepare {name} without TensorFlow. Install it with "
            "`pip install '.[tfds]'` in the checkout; once the data is prepared, it isn't needed."
        )
        options = {"data_dir": self._data.path or None, **self._data.args.to_dict()}
        try:
            builder = tfds.builder(name, **options)
            if not builder.is_prepared():
                # Its module says so before any download does.
                uses_tensorflow = hasattr(sys.modules[type(builder).__module__], "tf")
                if uses_tensorflow and not importlib.util.find_spec("tensorflow"):
                    raise needs_tensorflow
                builder = tfds.builder(name, **options, file_format="array_record")
                _prepare(builder)
        except tfds.core.DatasetNotFoundError as error:
            raise UserError(f"tensorflow-datasets has no data set {name}.") from error
        except ImportError as error:
            if "tensorflow" in str(error).lower().replace("tensorflow-datasets", ""):
                raise needs_tensorflow from error
            raise UserError(f"Preparing {name} needs another package: {error}") from error
        except UserError:
            raise
        except (
            OSError,
            ValueError,
            TypeError,
            AssertionError,
            tfds.download.DownloadError,
        ) as error:
            raise UserError(f"tensorflow-datasets can't prepare {name}: {error}") from error
        if "array_record" not in str(builder.info.file_format).lower():
            raise UserError(
                f"{builder.data_dir} holds {name} as TFRecord files, which only TensorFlow reads. "
                "Set data.path to another folder, to prepare it there as array_record."
            )
        return builder

    def _entries(self, builder: Any) -> Found:
        from vdm.data.ingest.formats.tfds import records

        features, folder = builder.info.features, str(builder.data_dir)
        roles = self._reading().columns(features.keys(), self._name())
        if "image" not in roles or len(getattr(features[roles["image"]], "shape", ())) not in (
            2,
            3,
        ):
            listed = ", ".join(features.keys())
            raise UserError(f"{self._name()} has {listed}. Name its images in data.image_column.")
        if "label" in roles and (names := getattr(features[roles["label"]], "names", None)):
            yield Classes(names)
        if builder.name in ("downsampled_imagenet", "imagenet_resized"):
            authors = "van den Oord" if builder.name.startswith("down") else "Chrabaszcz"
            yield Note(f"{self._name()} (the ImageNet of {authors} et al.)", "name")
        for split in builder.info.splits:
            if split not in SPLIT_WORDS and len(builder.info.splits) > 1:
                yield Note(f"The split {split} isn't used.", "info")
                continue
            source = records(folder, split)
            for i in range(len(source)):
                record = {
                    k: v.decode(errors="replace") if isinstance(v, bytes) else v
                    for k, v in source[i].items()
                }
                facts = facts_in(record, roles) | {"split": SPLIT_WORDS.get(split, "train")}
                address = ("tfds", folder, split, roles["image"], i)
                yield Entry(
                    f"{split}[{i:09}]", np.atleast_3d(record[roles["image"]]), (), facts, address
                )


def _prepare(builder: Any) -> None:
    """Downloads and prepares a data set. Its downloads are kept, since they can be large."""
    import tensorflow_datasets as tfds

    for url in list(builder.url_infos or ())[:1]:
        if url.startswith("http"):
            require_answer(url)
    log.info("Preparing %s into %s", builder.name, builder.data_dir)
    tfds.display_progress_bar(sys.stderr.isatty())
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
