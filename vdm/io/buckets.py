"""`gs://` paths, with the part of pathlib's interface that runs need.

A bucket has no folders, no append and no rename. But an object appears whole or not at all, and
every read and listing is up to date.
"""

import contextlib
import dataclasses
import errno
import functools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any


@dataclasses.dataclass(frozen=True)
class BucketPath:
    bucket: str
    key: PurePosixPath

    @classmethod
    def parse(cls, address: str) -> "BucketPath":
        bucket, _, key = address.removeprefix("gs://").partition("/")
        return cls(bucket, PurePosixPath(key.lstrip("/")))

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self._prefix}".removesuffix("/")

    def __truediv__(self, name: str | PurePosixPath | Path) -> "BucketPath":
        return BucketPath(self.bucket, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.bucket, self.key.parent)

    def is_file(self) -> bool:
        with self._blob() as blob:
            return bool(self.name) and blob.exists()

    def is_dir(self) -> bool:
        with self._blob() as blob:
            return any(blob.bucket.list_blobs(prefix=self._prefix, max_results=1))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> list["BucketPath"]:
        with self._blob() as blob:
            listing = blob.bucket.list_blobs(prefix=self._prefix, delimiter="/")
            names = {found.name for found in listing} | set(listing.prefixes)
        return [BucketPath(self.bucket, PurePosixPath(n)) for n in names if n != self._prefix]

    def files(self) -> list[str]:
        """The names of all objects below, relative to this path."""
        with self._blob() as blob:
            names = [found.name for found in blob.bucket.list_blobs(prefix=self._prefix)]
        # Some tools make an empty object for each folder.
        return [name.removeprefix(self._prefix) for name in names if not name.endswith("/")]

    def read_bytes(self) -> bytes:
        with self._blob() as blob:
            return blob.download_as_bytes()

    def write_bytes(self, data: bytes) -> None:
        with self._blob() as blob:
            blob.upload_from_string(data, "application/octet-stream")

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._blob() as blob:
            blob.download_to_filename(str(file))

    def upload(self, file: Path) -> None:
        with self._blob() as blob:
            blob.upload_from_filename(str(file))

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            with self._blob() as blob:
                blob.delete()
        except FileNotFoundError:
            if not missing_ok:
                raise

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.name else ""

    @contextlib.contextmanager
    def _blob(self) -> Iterator[Any]:
        """This path's object. What still fails after the client's own retries is an `OSError`."""
        from google.api_core import exceptions
        from google.auth.exceptions import GoogleAuthError

        try:
            yield _client().bucket(self.bucket).blob(str(self.key))
        except exceptions.NotFound as error:
            raise FileNotFoundError(errno.ENOENT, "No such bucket or object", str(self)) from error
        except (exceptions.GoogleAPIError, GoogleAuthError) as error:
            raise OSError(errno.EIO, str(error), str(self)) from error


@functools.cache
def _client() -> Any:
    # Imported here: it is slow to import, and a local run doesn't need it.
    from google.cloud import storage

    return storage.Client(project=None)
