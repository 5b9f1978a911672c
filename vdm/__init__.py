"""A config-driven experiment runner for diffusion models.

The names in `__all__` and in `vdm.utils` are the public interface. All else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vdm.runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from vdm.config.keys import Key
    from vdm.data.dataset import Split
    from vdm.data.source import Source
    from vdm.errors import DivergedError, MachineError, UserError
    from vdm.experiment import Experiment
    from vdm.geometry.voxels import Voxels
    from vdm.loading import default_config, load_config
    from vdm.model import Model, load
    from vdm.tasks.task import (
        Average,
        Context,
        Curve,
        Label,
        Loss,
        SampleFiles,
        SampleRequest,
        Task,
        Variables,
    )

__all__ = [
    "Average",
    "Context",
    "Curve",
    "DivergedError",
    "Experiment",
    "Key",
    "Label",
    "Loss",
    "MachineError",
    "Model",
    "SampleFiles",
    "SampleRequest",
    "Source",
    "Split",
    "Task",
    "UserError",
    "Variables",
    "Voxels",
    "default_config",
    "load",
    "load_config",
]

# Imported on first use, so that `--help` and a mistyped key don't wait for the whole stack.
_HOMES = {
    "vdm.config.keys": ("Key",),
    "vdm.loading": ("default_config", "load_config"),
    "vdm.data.source": ("Source",),
    "vdm.errors": ("DivergedError", "MachineError", "UserError"),
    "vdm.experiment": ("Experiment",),
    "vdm.geometry.voxels": ("Voxels",),
    "vdm.model": ("Model", "load"),
    "vdm.tasks.task": (
        "Average",
        "Context",
        "Curve",
        "Label",
        "Loss",
        "SampleFiles",
        "SampleRequest",
        "Task",
        "Variables",
    ),
    "vdm.data.dataset": ("Split",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'vdm' has no attribute {name!r}")
