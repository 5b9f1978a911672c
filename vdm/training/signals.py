"""Turns Ctrl-C, SIGTERM and SIGHUP into a request that the loop answers between calls."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def stop_request() -> Iterator[threading.Event]:
    """Yields an event that the first signal sets. A second signal has its usual effect."""
    requested = threading.Event()
    # Python delivers signals to the main thread alone.
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
    if previous.get(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        del previous[signal.SIGHUP]

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request(*_: Any) -> None:
        requested.set()
        restore()

    for number in previous:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        restore()
