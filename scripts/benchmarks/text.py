"""Preparing a large corpus: how its time grows, and the memory that it takes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from _commands import MAIN

_LINE, _LINES_AT_ONCE, _SHARE = 1024, 2**14, 8


def measure(scratch: Path, gigabytes: float) -> dict[str, float]:
    """The corpus is JSON lines of a kilobyte each, whose many documents are the harder case."""
    (small, _), (large, peak) = (_prepared(scratch, x) for x in (gigabytes / _SHARE, gigabytes))
    return {
        "corpus_gb": gigabytes,
        "corpus_megabytes_per_second": 1e3 * gigabytes / large,
        "corpus_time_for_a_byte_over_an_eighths": large / small / _SHARE,
        "memory_for_the_corpus_gb": peak / 1e9,
    }


def _prepared(scratch: Path, gigabytes: float) -> tuple[float, int]:
    random, file = np.random.default_rng(0), scratch / "corpus.jsonl"
    with file.open("wb") as lines:
        for _ in range(max(round(gigabytes * 1e9 / _LINE / _LINES_AT_ONCE), 1)):
            text = random.integers(ord("a"), ord("z"), (_LINES_AT_ONCE, _LINE), np.uint8)
            text[:, :9], text[:, -3:] = list(b'{"text":"'), list(b'"}\n')
            lines.write(text.data)
    flags = ["--mode=data", "--config=text", f"--config.data.path={file}", f"--workdir={scratch}"]
    started = time.perf_counter()
    command = [*MAIN, *flags, f"--config.data.cache_dir={scratch / 'cache'}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(os.waitstatus_to_exitcode(status))
    return time.perf_counter() - started, usage.ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
