"""Downloads a named data set's official files once, and checks them."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import filelock

from vdm.errors import HIDDEN, OutageError, UserError, blamed, redacted
from vdm.io import deadline, files
from vdm.io.logs import log

_Result = TypeVar("_Result")
_FOLDER = "named"
_SECONDS_TO_ANSWER, _RETRIES = 7, 2
_LEAST_BYTES = 2**14  # A download has stalled if fewer come in `data.download_seconds`.


def read_downloaded(
    sha256_by_url: Mapping[str, str | None],
    read: Callable[..., _Result],
    cache_dir: str,
    ignore_cache: bool,
    way_out: str,
    seconds: float,
) -> _Result:
    """Returns what `read` makes of the files. A mirror's have no checksum, and so have None."""
    from vdm.data.ingest.cache import cache_folder

    # Each is named after its address without secrets, so that a stored config finds the same file.
    folder, paths = Path(cache_dir or files.cache_dir(), _FOLDER), {}
    for i, url in enumerate(sha256_by_url):
        paths[url] = folder / hashlib.sha256(f"{i} {redacted(url)}".encode()).hexdigest()[:24]

    def missing() -> list[str]:
        return [url for url in paths if ignore_cache or not files.is_intact(paths[url])]

    if not missing():  # The cache may be read-only.
        return read(*paths.values())
    with filelock.FileLock(cache_folder(cache_dir, _FOLDER) / f"{min(paths.values()).name}.lock"):
        for url in (fetched := missing()):
            _download(url, sha256_by_url[url], paths[url], way_out, seconds)
        result = read(*paths.values())
        for url in fetched:  # Only now, so that a file that can't be read is fetched again.
            files.record_checksum(paths[url])
    return result


def require_answer(url: str) -> None:
    """Raises `OSError` within seconds, where a download would wait and retry for minutes."""
    import requests

    def ask() -> None:
        with requests.get(url, stream=True, timeout=2 * _SECONDS_TO_ANSWER) as response:
            response.raise_for_status()

    try:
        deadline.within(_SECONDS_TO_ANSWER, ask)
    except TimeoutError as error:
        raise TimeoutError(f"no answer in {_SECONDS_TO_ANSWER} s") from error
    except requests.ConnectionError as error:
        raise ConnectionError("no connection") from error


def _download(url: str, sha256: str | None, path: Path, way_out: str, seconds: float) -> None:
    import pooch
    import requests

    if HIDDEN in url:
        raise UserError(
            f"data.url is {url}, since a run never stores a password or a token. Give the whole "
            "address again, as --config.data.url=URL."
        )
    pooch.get_logger().setLevel(logging.ERROR)  # Its own lines would show a password.
    fetch = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=2 * seconds)

    def downloader(url: str, file: str, registry: object) -> None:
        deadline.within(
            seconds,
            lambda: fetch(url, file, registry),
            lambda: os.path.getsize(file) // _LEAST_BYTES,
        )

    try:
        require_answer(url)
        log.info(f"Downloading {url} into {path}")
        with files.atomic(path) as new:
            registry = pooch.Pooch(new.parent, "", {new.name: sha256}, {new.name: url}, _RETRIES)
            registry.fetch(new.name, downloader=downloader)
    except requests.ConnectionError as error:
        raise OutageError(redacted(f"Can't download {url}: {error}. {way_out}")) from error
    except OSError as error:
        raise blamed(error, f"Can't download {url}: {error}. {way_out}") from error
    except ValueError as error:
        raise UserError(f"{url} came with the wrong checksum. {way_out}") from error
