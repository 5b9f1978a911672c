"""Downloads a named data set's official files once, and checks them."""

import hashlib
import logging
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import filelock

from vdm.errors import HIDDEN, UserError, redacted
from vdm.io import files
from vdm.io.logs import log

_Result = TypeVar("_Result")
SECONDS_TO_ANSWER = 7


def read_downloaded(
    sha256_by_url: Mapping[str, str | None],
    read: Callable[..., _Result],
    cache_dir: str,
    ignore_cache: bool,
    way_out: str,
) -> _Result:
    """Returns what `read` makes of the files. A mirror's have no checksum, and so have None."""
    from vdm.data.ingest.cache import cache_folder

    folder = cache_folder(cache_dir, "named")
    # Named after the address without its secrets, so that a stored config finds the same file.
    paths = {
        url: folder / hashlib.sha256(redacted(url).encode()).hexdigest()[:24]
        for url in sha256_by_url
    }
    with filelock.FileLock(min(paths.values()).with_suffix(".lock")):
        missing = [url for url in paths if ignore_cache or not files.is_intact(paths[url])]
        for url in missing:
            _download(url, sha256_by_url[url], paths[url], way_out)
        result = read(*paths.values())
        for url in missing:  # Only now, so that a file that can't be read is fetched again.
            files.record_checksum(paths[url])
    return result


def _download(url: str, sha256: str | None, path: Path, way_out: str) -> None:
    import pooch
    import requests

    if HIDDEN in url:
        raise UserError(
            f"data.url is {url}, since a run never stores a password or a token. Give the whole "
            "address again, as --config.data.url=URL."
        )
    log.info(f"Downloading {url} into {path}")
    pooch.get_logger().setLevel(logging.ERROR)  # Its own lines would show a password.
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=SECONDS_TO_ANSWER)
    try:
        with files.atomic(path) as temporary:
            pooch.retrieve(url, sha256, temporary.name, temporary.parent, downloader=downloader)
    except OSError as error:
        if isinstance(error, requests.Timeout):
            reason = f"no answer in {SECONDS_TO_ANSWER} s"
        else:
            reason = "no connection" if isinstance(error, requests.ConnectionError) else str(error)
        raise UserError(f"Can't download {url}: {reason}. {way_out}") from error
    except ValueError as error:
        raise UserError(f"{url} came with the wrong checksum. {way_out}") from error
