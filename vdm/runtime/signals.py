"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, which is answered at safe places."""

import concurrent.futures
import contextlib
import contextvars
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from vdm.errors import Interrupted
from vdm.io.threads import in_background

_Result = TypeVar("_Result")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_BETWEEN_LOOKS = 0.1

_received: contextvars.ContextVar[list[int] | None] = contextvars.ContextVar(
    "signals", default=None
)


@contextlib.contextmanager
def handled() -> Iterator[list[int]]:
    """Yields the signals received so far. Only a second Ctrl-C has its usual effect: a scheduler
    may well send SIGTERM twice, and that must not cut the save short."""
    if (received := _received.get()) is not None:
        yield received
        return
    received = []
    # Python delivers signals to the main thread alone.
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
    if previous.get(signal.SIGHUP) == signal.SIG_IGN:  # The job runs under nohup.
        del previous[signal.SIGHUP]

    def receive(number: int, _: Any) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, previous[signal.SIGINT])

    token = _received.set(received)
    for number in previous:
        signal.signal(number, receive)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _received.reset(token)


def is_requested() -> bool:
    """Whether this host has had a signal."""
    return bool(_received.get())


def check() -> None:
    """Raises `Interrupted` on every host if any of them has had a signal."""
    from vdm.runtime import hosts  # It imports JAX, which the command line may not need.

    if _received.get() is not None and hosts.maximum([is_requested()])[0]:
        raise Interrupted


def abandon() -> None:
    raise Interrupted


def watched(work: Callable[[], _Result], on_signal: Callable[[], None] = abandon) -> _Result:
    """Runs `work` in a thread, since Python hears no signal while XLA compiles or computes.

    A signal calls `on_signal` once. If that raises, the work is left to end by itself.
    """
    outcome = in_background(work)
    while not outcome.done():
        if is_requested():
            on_signal()
            break
        concurrent.futures.wait([outcome], _SECONDS_BETWEEN_LOOKS)
    return outcome.result()


@contextlib.contextmanager
def beside(work: Callable[[], _Result]) -> Iterator[concurrent.futures.Future[_Result]]:
    """Runs `work` in a thread, and unless a signal has come, waits for it when the block ends.

    Python's exit can crash while XLA compiles.
    """
    outcome = in_background(work)
    try:
        yield outcome
    finally:
        while not (outcome.done() or is_requested()):
            concurrent.futures.wait([outcome], _SECONDS_BETWEEN_LOOKS)
