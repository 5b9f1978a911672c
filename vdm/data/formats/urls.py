"""A list of URLs. Each is fetched once, and kept."""

import collections
import concurrent.futures
import dataclasses
import functools
import hashlib
import threading
import time
from pathlib import Path

import requests
import urllib3

import vdm
from vdm import files
from vdm.data import kinds
from vdm.data.entries import Entry, Found, Skipped, Unusable
from vdm.data.formats import loose, tables

_THREADS, _AHEAD, _TRIES = 32, 1024, 3
_FIRST_PAUSE = 0.5
# Worth another try: too many requests, and the server's own failures.
_PASSING = (408, 429, 500, 502, 503, 504)
_sessions = threading.local()


class _TryAgain(Unusable):
    pass


@dataclasses.dataclass(frozen=True)
class Downloader:
    folder: Path
    timeout: float
    ignore_cache: bool

    def read(self, records: tables.Records) -> Found:
        """In the list's order, however the answers arrive."""
        threads = concurrent.futures.ThreadPoolExecutor(_THREADS)
        under_way: collections.deque[tuple[tables.Record, concurrent.futures.Future[Path]]]
        under_way = collections.deque()
        try:
            for record in records:
                under_way.append((record, threads.submit(self._kept, record.image)))
                if len(under_way) > _AHEAD:
                    yield _outcome(*under_way.popleft())
            while under_way:
                yield _outcome(*under_way.popleft())
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _kept(self, url: str) -> Path:
        digest = hashlib.sha256(url.encode()).hexdigest()
        path = self.folder / digest[:2] / digest[2:32]
        if self.ignore_cache or not path.exists():
            data = self._with_retries(url)
            if kinds.of_content("", data[: kinds.HEAD_BYTES], len(data)) != "image":
                raise Unusable("dead link: the answer isn't an image")
            with files.atomic(path) as temporary:
                temporary.write_bytes(data)
        return path

    def _with_retries(self, url: str) -> bytes:
        if not tables.is_url(url):
            raise Unusable("dead link: it isn't an http or https address")
        for attempt in range(_TRIES - 1):
            try:
                return self._get(url)
            except _TryAgain:
                time.sleep(_FIRST_PAUSE * 4**attempt)
        return self._get(url)

    def _get(self, url: str) -> bytes:
        if not hasattr(_sessions, "session"):
            _sessions.session = requests.Session()
            _sessions.session.headers["User-Agent"] = f"vdm/{vdm.__version__}"
        too_slow = _TryAgain(f"dead link: no whole answer in {self.timeout:g} s")
        too_large = Unusable(f"it is over {kinds.MOST_BYTES_PER_DOWNLOAD:,} bytes")
        deadline, data = time.monotonic() + self.timeout, bytearray()
        try:
            with _sessions.session.get(url, stream=True, timeout=self.timeout) as response:
                if not response.ok:
                    kind = _TryAgain if response.status_code in _PASSING else Unusable
                    raise kind(f"dead link: HTTP {response.status_code}")
                if (response.raw.length_remaining or 0) > kinds.MOST_BYTES_PER_DOWNLOAD:
                    raise too_large
                # read1 returns what has come, so a server that trickles can't outlast the deadline.
                while piece := response.raw.read1(2**16, decode_content=True):
                    data += piece
                    if len(data) > kinds.MOST_BYTES_PER_DOWNLOAD:
                        raise too_large
                    if time.monotonic() > deadline:
                        raise too_slow
        except (requests.Timeout, urllib3.exceptions.TimeoutError) as error:
            raise too_slow from error
        except (requests.ConnectionError, urllib3.exceptions.ProtocolError) as error:
            raise _TryAgain("dead link: no connection, or a broken one") from error
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            raise Unusable(f"dead link: {type(error).__name__}") from error
        return bytes(data)


def _outcome(record: tables.Record, download: concurrent.futures.Future[Path]) -> Entry | Skipped:
    try:
        path = download.result()
    except Unusable as error:
        return Skipped(record.image or f"line {record.line}", str(error))
    read = functools.partial(loose.read_file, path)
    return Entry(record.image, read, (), record.facts, ("file", str(path)))
