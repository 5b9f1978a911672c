"""Downloads, checks and prepares an archive through tensorflow-datasets, without TensorFlow.

The library's own builders need TensorFlow to unpack archives and to encode images. This one reads
the archive itself and stores raw bytes.
"""

import dataclasses
import hashlib
import queue
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import requests
import tensorflow_datasets as tfds
from absl import logging as absl_logging

from vdm.data.source import Columns
from vdm.errors import UserError
from vdm.logs import log
from vdm.redaction import HIDDEN, redacted

_SECONDS_TO_ANSWER = 7
# Decoding a record costs far more than its bytes do, so each holds many examples.
_EXAMPLES_PER_RECORD = 1000
_ChecksumError = tfds.core.download.download_manager.NonMatchingChecksumError

# The library warns of a missing dataset_info.json before every first download.
absl_logging.get_absl_logger().addFilter(
    lambda line: "no dataset_info.json" not in line.getMessage()
)


@dataclasses.dataclass(frozen=True)
class Archive:
    name: str
    urls: Sequence[str]
    image_shape: tuple[int, int, int]
    read: Callable[..., Mapping[str, Columns]]  # from the files to uint8 `images` and `labels`


def prepared(archive: Archive, ignore_cache: bool, way_out: str) -> dict[str, Columns]:
    """The archive's splits, downloaded on first use into TFDS_DATA_DIR (~/tensorflow_datasets)."""
    builder, url = _builder(archive), archive.urls[0]
    if ignore_cache or not builder.is_prepared():
        if HIDDEN in url:
            raise UserError(
                f"data.url is {url}, since a run never stores a password or a token. Give the "
                "whole address again, as --config.data.url=URL."
            )
        try:
            _require_answer(url)
            log.info("Downloading %s into %s", url, builder.data_dir_root)
            _download_and_prepare(builder)
        except _ChecksumError as error:
            raise UserError(f"{url} came with the wrong checksum. {way_out}") from error
        except (OSError, tfds.download.DownloadError) as error:
            raise UserError(f"Can't download {url}: {error} {way_out}") from error
    return {split: _columns(builder, split, archive) for split in builder.info.splits}


def prepare_with_own_builder(builder: Any) -> None:
    """One of the library's data sets. Its downloads are kept, since they can be large."""
    for url in list(builder.url_infos or ())[:1]:
        if url.startswith("http"):
            _require_answer(url)
    log.info("Preparing %s into %s", builder.name, builder.data_dir)
    tfds.display_progress_bar(sys.stderr.isatty())
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )


def _download_and_prepare(builder: Any) -> None:
    tfds.display_progress_bar(sys.stderr.isatty())
    mode = tfds.GenerateMode.FORCE_REDOWNLOAD
    settings = tfds.download.DownloadConfig(download_mode=mode, try_download_gcs=False)
    Path(builder.data_dir_root).mkdir(parents=True, exist_ok=True)
    # The archive isn't kept: the library would refuse a whole one after it has seen a damaged one.
    with tempfile.TemporaryDirectory(dir=builder.data_dir_root) as downloads:
        builder.download_and_prepare(download_dir=downloads, download_config=settings)


def _builder(archive: Archive) -> Any:
    address = redacted(archive.urls[0])  # So a stored config finds the same folder.

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        # A mirror gets a folder of its own, since only the official address has a checksum.
        name = f"vdm_{archive.name}_{hashlib.sha256(address.encode()).hexdigest()[:8]}"
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> Any:
            raw_bytes = tfds.features.Tensor(shape=(), dtype=np.str_)
            features = tfds.features.FeaturesDict({"images": raw_bytes, "labels": raw_bytes})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
            splits = archive.read(*map(Path, dl_manager.download(list(archive.urls))))
            return {split: self._generate_examples(columns) for split, columns in splits.items()}

        def _generate_examples(self, columns: Columns) -> Iterator[tuple[int, dict[str, bytes]]]:
            for start in range(0, len(columns["images"]), _EXAMPLES_PER_RECORD):
                rows = slice(start, start + _EXAMPLES_PER_RECORD)
                yield start, {name: column[rows].tobytes() for name, column in columns.items()}

    return Builder(file_format="array_record")


def _columns(builder: Any, split: str, archive: Archive) -> Columns:
    source = builder.as_data_source(split)
    records = [source[i] for i in range(len(source))]
    images, labels = (
        np.frombuffer(b"".join(record[name] for record in records), np.uint8)
        for name in ("images", "labels")
    )
    return {"images": images.reshape(-1, *archive.image_shape), "labels": labels}


def _require_answer(url: str) -> None:
    """Fails within seconds where the library would retry for minutes."""
    failures: queue.Queue[OSError | None] = queue.Queue()

    def ask() -> None:
        try:
            with requests.get(url, stream=True, timeout=2 * _SECONDS_TO_ANSWER) as response:
                response.raise_for_status()
        except requests.ConnectionError:
            failures.put(OSError("no connection."))
        except OSError as error:
            failures.put(OSError(f"{error}."))
        else:
            failures.put(None)

    # In a thread, because a request's time-out doesn't cover looking up the host's name.
    threading.Thread(target=ask, daemon=True).start()
    try:
        failure = failures.get(timeout=_SECONDS_TO_ANSWER)
    except queue.Empty:
        failure = OSError(f"no answer in {_SECONDS_TO_ANSWER} s.")
    if failure:
        raise failure
