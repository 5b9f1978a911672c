"""Checks that every device holds the same state. A faulty chip or link shows up here."""

import numpy as np

from vdm.errors import MachineError
from vdm.training import devices
from vdm.training.state import TrainState


class Replicas:
    def __init__(self) -> None:
        self._checksums = devices.Parallel(lambda state: devices.checksum(state)[None])

    def require_equal(self, state: TrainState, step: int) -> None:
        if devices.count() == 1:
            return
        checksums = devices.gather(self._checksums(state))
        values, counts = np.unique(checksums, return_counts=True)
        if len(values) > 1:
            odd = np.flatnonzero(checksums != values[counts.argmax()]).tolist()
            raise MachineError(
                f"At step {step} the devices no longer hold the same weights: those numbered {odd} "
                "differ from the rest, which points to faulty hardware. This state wasn't saved. "
                "The same command carries on from the last checkpoint."
            )
