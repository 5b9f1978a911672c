"""A limit on a whole download. A socket's own time-out starts again with each byte."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


def within(
    seconds: float, work: Callable[[], _Result], progress: Callable[[], int] = lambda: 0
) -> _Result:
    """Returns `work()`, or raises `TimeoutError` once `progress` has stood still for that long."""
    outcome: concurrent.futures.Future[_Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001  (It is raised in the caller's thread.)
            outcome.set_exception(error)

    # A daemon, so that work that is given up doesn't delay the exit.
    threading.Thread(target=run, daemon=True).start()
    reached = progress()
    while not concurrent.futures.wait([outcome], seconds).done:
        if reached == (reached := progress()):
            raise TimeoutError(f"next to nothing came for {seconds:g} s")
    return outcome.result()
