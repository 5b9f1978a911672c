"""Our checkpoints: an orbax directory per step, with the state's arrays and the config."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from flax import serialization, traverse_util

from vdm.errors import UserError
from vdm.training.state import TrainState

FORMAT_VERSION = 1

Arrays = dict[tuple[str, ...], Any]  # by path, such as ("emas", "ema", "gamma", "w")


def arrays_of(state: Any) -> Arrays:
    return traverse_util.flatten_dict(serialization.to_state_dict(state))


class Saver:
    def __init__(self, manager: ocp.CheckpointManager, metadata: Mapping[str, Any]) -> None:
        self._manager = manager
        self._metadata = {"format_version": FORMAT_VERSION, **metadata}

    def save(self, state: TrainState) -> None:
        """Starts writing a state that is on the host. A failure is raised by the next call."""
        step = int(state.step)
        if step == self._manager.latest_step():
            return
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(traverse_util.unflatten_dict(arrays_of(state))),
            metadata=ocp.args.JsonSave(self._metadata),
        )
        if not self._manager.save(step, args=items, force=True):
            raise RuntimeError(f"orbax declined to save step {step} in {self._manager.directory}.")

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def newest_step(self) -> int | None:
        self.wait()
        return self._manager.latest_step()


@contextlib.contextmanager
def saver(directory: Path, keep: int, metadata: Mapping[str, Any]) -> Iterator[Saver]:
    """On leaving, waits until the last checkpoint is whole."""
    options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(directory.absolute(), options=options) as manager:
        yield Saver(manager, metadata)


def saved_steps(directory: Path) -> list[int]:
    """A step that is still being written has a suffix, and so isn't among them."""
    return sorted(int(path.name) for path in directory.glob("*") if path.name.isdecimal())


def read_metadata(step_dir: Path) -> dict[str, Any]:
    with _reading(step_dir), ocp.Checkpointer(ocp.JsonCheckpointHandler()) as reader:
        metadata = reader.restore(step_dir.absolute() / "metadata")
    if metadata["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{step_dir} has checkpoint format {metadata['format_version']}, and this release "
            f"reads up to {FORMAT_VERSION}. Update vdm."
        )
    return metadata


def read_arrays(step_dir: Path) -> Arrays:
    with _reading(step_dir), ocp.PyTreeCheckpointer() as reader:
        tree = reader.restore(step_dir.absolute() / "state")
    return {path: np.asarray(x) for path, x in traverse_util.flatten_dict(tree).items()}


@contextlib.contextmanager
def _reading(step_dir: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # orbax raises a bare Exception for a damaged array
        reason = str(error).splitlines()[0][:200]
        raise UserError(
            f"The checkpoint {step_dir} is damaged ({reason}). Name an earlier one as RUN@STEP."
        ) from error
