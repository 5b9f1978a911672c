"""What is learned. A task is one file or one folder, and only the one that is named is imported."""

import pkgutil
from collections.abc import Mapping

from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.config.keys import Key, declared
from vdm.config.plugins import returning
from vdm.config.schema import COMMON_KEYS
from vdm.data.source import Source
from vdm.data.text import Corpus
from vdm.errors import UserError
from vdm.runtime import memory
from vdm.tasks import protocols
from vdm.tasks.common import adapters
from vdm.tasks.task import Loss, SampleRequest, Task, Variables

# Each of our tasks by its name, with the place of its class.
TASK_NAMES = {
    "variational": "vdm.tasks.variational.task:VariationalTask",
    "denoising": "vdm.tasks.denoising.task:DenoisingTask",
    "mean_flow": "vdm.tasks.mean_flow:MeanFlowTask",
    "autoencoder": "vdm.tasks.autoencoder:AutoencoderTask",
    "structure": "vdm.tasks.shapes.flow:StructureTask",
    "sparse_flow": "vdm.tasks.shapes.flow:SparseFlowTask",
    "voxel_autoencoder": "vdm.tasks.shapes.autoencoder:VoxelAutoencoderTask",
    "masked": "vdm.tasks.masked:MaskedTask",
    "text": "vdm.tasks.text.task:TextTask",
    "forecast": "vdm.tasks.forecast:ForecastTask",
    "distil": "vdm.tasks.distil:DenoisingStudent",
    "distil_variational": "vdm.tasks.distil:VariationalStudent",
}
STUDENTS = {"denoising": "distil", "variational": "distil_variational"}  # by the teacher's task
_CONTRACTS = {
    **dict.fromkeys(("init", "prepare"), returning(Variables, "a vdm.Variables")),
    **dict.fromkeys(("loss", "evaluated_loss"), returning(Loss, "a vdm.Loss")),
    **dict.fromkeys(
        ("example_spec", "raw_example_spec", "encoded_fields", "curves", "figures"),
        returning(Mapping, "a dict"),
    ),
    "describe_evaluation": returning(Mapping, "a dict"),
    "gradient": returning(tuple, "the gradient and the vdm.Loss"),
    "sample_brief": returning(SampleRequest, "a vdm.SampleRequest"),
}


def find_task(name: str) -> type[Task]:
    if name in TASK_NAMES:
        return pkgutil.resolve_name(TASK_NAMES[name])
    if name.startswith("<"):
        raise UserError(
            f"The task {name} was handed to Experiment in Python. Name its file and class, as "
            "--config.task=my_file.py:Name, or as config={'task': 'my_file.py:Name'} in Python."
        )
    task = plugins.find("task", name, TASK_NAMES)
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise UserError(f"task is {name}, which is not a subclass of vdm.Task.")
    return task


def keys_of(task: type[Task]) -> dict[str, Key]:
    return COMMON_KEYS | declared(task.keys)


def build_task(config: ConfigDict, task: type[Task], source: Source) -> Task:
    """Builds a task of that class, without reading any data."""
    if isinstance(source, Corpus) and config.task in TASK_NAMES.keys() - {"text"}:
        raise UserError(f"task={config.task} isn't for text. Use --config=text.")
    memory.require_possible(config, source.image_shape)
    plugins.require_complete(task)
    protocols.join(task)
    return ready(task(config, source))


def ready(task: Task) -> Task:
    """Returns a built task with its protocols, checks on a user's methods, and adapters."""
    protocols.join(type(task))
    for name in ("transforms", "static_columns"):
        if task.config.data.get(name) and not getattr(task, "transforms_channels", False):
            raise UserError(
                f"data.{name} is for a new run of --config=arrays or pairs on measurements."
            )
    plugins.hold_methods(task, {n: x for n, x in _CONTRACTS.items() if hasattr(type(task), n)})
    return adapters.wrap(task)


def size_keys(task: type[Task]) -> set[str]:
    """Returns the keys of the model and of its data that a budget can choose for this task."""
    sizing = getattr(task, "sizing", None)
    return {*sizing.FOR_DATA, *sizing.FOR_MODEL} if sizing else set()
