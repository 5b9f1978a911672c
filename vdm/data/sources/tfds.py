"""`tfds:NAME`: an image data set of tensorflow-datasets."""

import functools
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import logging as absl_logging

from vdm.data.ingest.entries import Found, Note
from vdm.data.sources.bucket_copy import local_path
from vdm.data.sources.download import require_answer
from vdm.data.sources.files import Files
from vdm.errors import UserError, blamed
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

    @functools.cached_property
    def _data_dir(self) -> str | None:
        """Returns TFDS's local data_dir.

        From a bucket, only the named set is copied, and it must have been prepared there.
        """
        data = self._data
        if "://" not in data.path:
            return data.path or None
        name = re.split("[/:]", data.dataset.removeprefix("tfds:"))[0]
        return str(local_path(f"{data.path}/{name}", data.cache_dir, data.ignore_cache).parent)

    def _prepared_builder(self) -> Any:
        """`data.path` is TFDS's data_dir, and `data.args` go to the builder."""
        import tensorflow_datasets as tfds  # It takes seconds to import.

        from vdm.data.ingest.formats import tfds as formats

        name = self._data.dataset.removeprefix("tfds:")
        needs_tensorflow = UserError(
            f"tensorflow-datasets can't prepare {name} without TensorFlow. Install it with "
            "`pip install '.[tfds]'` in the checkout; once the data is prepared, it isn't needed."
        )
        options = {"data_dir": self._data_dir, **self._data.args.to_dict()}
        try:
            builder = tfds.builder(name, **options)
            if not builder.is_prepared():
                # Both mistakes show before a download that may take hours.
                formats.roles_of(builder.info.features, self._reading(), name)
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
            raise blamed(error, f"tensorflow-datasets can't prepare {name}: {error}") from error
        return builder

    def _entries(self, builder: Any) -> Found:
        from vdm.data.ingest.formats import tfds

        if builder.name in ("downsampled_imagenet", "imagenet_resized"):
            authors = "van den Oord" if builder.name.startswith("down") else "Chrabaszcz"
            yield Note(f"{self._name()} (the ImageNet of {authors} et al.)", "name")
        yield from tfds.read(builder, self._reading(), self._name())


def _prepare(builder: Any) -> None:
    """Downloads and prepares a data set. Its downloads are kept, since they can be large."""
    import tensorflow_datasets as tfds

    downloads = Path(builder.data_dir_root, "downloads")
    is_begun = any(file.is_file() for file in (downloads / builder.name).glob("*"))
    for url, file in (builder.url_infos or {}).items() if not is_begun else ():
        if url.startswith("http") and not (downloads / "manual" / (file.filename or url)).exists():
            require_answer(url)  # The library would try for minutes.
            break
    log.info("Preparing %s into %s", builder.name, builder.data_dir)
    tfds.display_progress_bar(sys.stderr.isatty())
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
