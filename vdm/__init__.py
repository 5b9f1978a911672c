"""A config-driven experiment runner for diffusion models.

The public interface is `vdm.utils`, and the names in `__all__` here and in `vdm.diffusion`,
`vdm.nets` and `vdm.optim`. All else is private.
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
    from vdm.model import Model, load
    from vdm.plan.configs import default_config, load_config
    from vdm.tasks.autoencoder import AutoencoderTask
    from vdm.tasks.denoising.task import DenoisingTask
    from vdm.tasks.frozen import FrozenModel
    from vdm.tasks.masked import MaskedTask
    from vdm.tasks.mean_flow import MeanFlowTask
    from vdm.tasks.shapes.autoencoder import VoxelAutoencoderTask
    from vdm.tasks.shapes.flow import SparseFlowTask, StructureTask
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
    from vdm.tasks.text.task import TextTask
    from vdm.tasks.variational.task import VariationalTask

__all__ = [
    "AutoencoderTask",
    "Average",
    "Context",
    "Curve",
    "DenoisingTask",
    "DivergedError",
    "Experiment",
    "FrozenModel",
    "Key",
    "Label",
    "Loss",
    "MachineError",
    "MaskedTask",
    "MeanFlowTask",
    "Model",
    "SampleFiles",
    "SampleRequest",
    "Source",
    "SparseFlowTask",
    "Split",
    "StructureTask",
    "Task",
    "TextTask",
    "UserError",
    "Variables",
    "VariationalTask",
    "VoxelAutoencoderTask",
    "Voxels",
    "default_config",
    "load",
    "load_config",
]

# Imported on first use, so that `--help` and a mistyped key don't wait for the whole stack.
_HOMES = {
    "vdm.config.keys": ("Key",),
    "vdm.plan.configs": ("default_config", "load_config"),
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
    "vdm.tasks.autoencoder": ("AutoencoderTask",),
    "vdm.tasks.denoising.task": ("DenoisingTask",),
    "vdm.tasks.frozen": ("FrozenModel",),
    "vdm.tasks.masked": ("MaskedTask",),
    "vdm.tasks.mean_flow": ("MeanFlowTask",),
    "vdm.tasks.shapes.autoencoder": ("VoxelAutoencoderTask",),
    "vdm.tasks.shapes.flow": ("SparseFlowTask", "StructureTask"),
    "vdm.tasks.text.task": ("TextTask",),
    "vdm.tasks.variational.task": ("VariationalTask",),
}


def __getattr__(name: str) -> Any:
    if name in ("diffusion", "nets", "optim"):
        return importlib.import_module(f"vdm.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'vdm' has no attribute {name!r}")
