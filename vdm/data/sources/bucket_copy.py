"""Data in a bucket is read from a copy in the cache, which each start brings up to date."""

import fnmatch
import glob
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import bracex
import filelock

from vdm.errors import UserError
from vdm.io import files, storage
from vdm.io.buckets import BucketPath, Stat
from vdm.io.logs import log
from vdm.io.progress import progress
from vdm.io.threads import in_parallel

# Such a table may name the files beside it.
_TABLES = (".csv", ".tsv", ".txt", ".jsonl", ".json", "metadata.parquet")


def local_path(address: str, cache_dir: str, ignore_cache: bool, key: str = "data.path") -> Path:
    """Returns a local path as it is, and else the copy's. It may be a file, folder or pattern."""
    if "://" not in address:
        return Path(address)
    if not address.startswith("gs://"):
        raise UserError(f"{key} must be local, or begin with gs://. Download the data first.")
    from vdm.data.ingest.cache import cache_folder

    path, cache = BucketPath.parse(address), cache_folder(cache_dir, "buckets")
    if not files.stays_inside(name := f"{path.bucket}/{path.key}"):
        raise UserError(f"{key} is {address}, but a bucket has no parent folders.")
    try:
        is_pattern = bool(re.search(r"[*?[{]", str(path.key))) and not path.exists()
        folder, beginning, is_wanted = _of_pattern(path) if is_pattern else _of_name(path)
        found = {name: x for name, x in folder.files(beginning).items() if is_wanted(name)}
        if not found:
            raise UserError(f"{key} is {address}, which doesn't exist and matches no file.")
        with filelock.FileLock(cache / f"{path.bucket}.lock"):
            _update(folder, cache / path.bucket / folder.key, found, is_wanted, ignore_cache)
    except OSError as error:
        raise UserError(f"Can't copy {address} into {cache}: {storage.reason(error)}.") from error
    return Path(glob.escape(str(cache)) if is_pattern else cache, name)


_Choice = tuple[BucketPath, str, Callable[[str], bool]]  # a folder, and which names in it count


def _of_name(path: BucketPath) -> _Choice:
    if not path.is_file():
        return path, "", lambda name: True
    if path.name.lower().endswith(_TABLES):
        return path.parent, "", lambda name: True
    return path.parent, path.name, lambda name: name == path.name


def _of_pattern(path: BucketPath) -> _Choice:
    """It may choose too many, since here a star also matches slashes. The reader chooses again."""
    above, _, beginning = re.split(r"[*?[{]", str(path.key))[0].rpartition("/")
    pattern = str(path.key.relative_to(above)).replace("**/", "*")
    any_of = re.compile("|".join(map(fnmatch.translate, bracex.iexpand(pattern, limit=0))))
    return BucketPath(path.bucket, PurePosixPath(above)), beginning, lambda x: bool(any_of.match(x))


def _update(
    folder: BucketPath,
    copy: Path,
    found: dict[str, Stat],
    is_wanted: Callable[[str], bool],
    ignore_cache: bool,
) -> None:
    for name in sorted(name for name in found if not files.stays_inside(name)):
        log.warning(f"Not used: {folder}/{name}, since its name leads out of the folder.")
        del found[name]
    for name in storage.files_below(copy):
        if is_wanted(name) and name not in found:
            (copy / name).unlink()
    if not (new := [name for name in found if ignore_cache or _stat(copy / name) != found[name]]):
        return
    copy.mkdir(parents=True, exist_ok=True)
    size, free = sum(found[name].size for name in new), shutil.disk_usage(copy).free
    if size > free:
        raise UserError(
            f"A copy of {folder} needs {size / 1e9:,.1f} GB, and {copy} has {free / 1e9:,.1f}. Set "
            "data.cache_dir to a larger disk, or mount the bucket with gcsfuse."
        )
    log.info(f"Copying {len(new):,} files of {folder}, {size / 1e6:,.0f} MB, into {copy}")

    def fetch(name: str) -> None:
        with files.atomic(copy / name) as partial:
            (folder / name).download(partial)
            os.utime(partial, ns=(found[name].modified_ns,) * 2)
        bar.advance(1)

    with progress("Copying", len(new), "files") as bar:
        in_parallel(fetch, new)


def _stat(file: Path) -> Stat | None:
    return Stat(file.stat().st_size, file.stat().st_mtime_ns) if file.is_file() else None
