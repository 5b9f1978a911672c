"""A limit on a whole download. A socket's own time-out starts again with each byte."""

import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

from vdm.io.threads import in_background

_Result = TypeVar("_Result")


def within(
    seconds: float, work: Callable[[], _Result], progress: Callable[[], int] = lambda: 0
) -> _Result:
    """Returns `work()`, or raises `TimeoutError` once `progress` has stood still for that long."""
    outcome = in_background(work)
    reached = progress()
    while not concurrent.futures.wait([outcome], seconds).done:
        if reached == (reached := progress()):
            raise TimeoutError(f"next to nothing came for {seconds:g} s")
    return outcome.result()
