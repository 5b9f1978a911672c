"""What an evaluator is given, and what it adds to."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from ml_collections import ConfigDict

from vdm.data.dataset import Dataset, Split
from vdm.evaluation.sampling import SharedSampler
from vdm.tasks.task import Curve, SampleRequest, Task, Variables


class Setup(NamedTuple):
    """`examples` are those of the split named `split`, in the order in which they are evaluated."""

    config: ConfigDict
    task: Task
    shapes: Variables
    dataset: Dataset
    split: str
    examples: Split
    sampler: SharedSampler


@dataclasses.dataclass
class Evaluation:
    """All that is known of one set of weights.

    Attributes:
      train_flops: What training took. It is 0 in the middle of a run, where costly figures wait.
      subject: What the figures are of.
      scalars: The figures, named `eval_…`, or `baseline_…` for those of a plain method.
      deviations: By figure, those of `Estimate`, for intervals. A figure of samples has none.
      files: Contents by name, which `--mode=eval` keeps beside its result.
    """

    train_flops: float = 0
    subject: dict[str, Any] = dataclasses.field(default_factory=dict)
    scalars: dict[str, float] = dataclasses.field(default_factory=dict)
    deviations: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    pictures: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    curves: dict[str, Any] = dataclasses.field(default_factory=dict)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)

    def add(self, figures: Mapping[str, float], prefix: str = "eval") -> None:
        self.scalars |= {f"{prefix}_{name}": value for name, value in figures.items()}

    def add_curve(self, name: str, curve: Curve) -> None:
        self.curves[name] = {field: np.asarray(x).tolist() for field, x in curve._asdict().items()}


class SampleEvaluator(Protocol):
    """Gives figures of samples. It is made before training, so that mistakes show early."""

    def __init__(self, setup: Setup) -> None: ...

    @property
    def settings(self) -> tuple[str, ...]:
        """The keys that its figures depend on, or their groups, such as `sample.`."""

    def add_to(self, found: Evaluation, variables: Variables) -> None: ...


@runtime_checkable
class Student(Protocol):
    """A task that holds the model which it imitates."""

    def teacher_with(self, sample: Mapping[str, Any]) -> Task: ...

    def teachers_variables(self, variables: Variables) -> Variables: ...


@runtime_checkable
class Forecaster(Protocol):
    """A task that draws the future of a table's windows."""

    framing: Any
    horizon: int

    def forecasts_of(self, examples: Split, draws: int) -> SampleRequest: ...
