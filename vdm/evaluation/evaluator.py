"""Evaluates weights on a split, as the config asks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vdm import images
from vdm.data.dataset import Dataset
from vdm.errors import UserError
from vdm.evaluation import estimate
from vdm.evaluation.scoring import Scorer
from vdm.logs import log
from vdm.tasks.task import Task, Variables
from vdm.training import devices, memory

_INPUTS_SHOWN = 64


@dataclasses.dataclass(frozen=True)
class Evaluation:
    scalars: Mapping[str, float]  # eval_<loss>, its standard error, and the task's metrics
    pictures: Mapping[str, np.ndarray]
    subject: Mapping[str, Any]  # what the figures are of


def choose_split(config: ConfigDict, dataset: Dataset, in_training: bool) -> str:
    name = config.data.eval_split
    if name == "auto":
        preferred = (
            ["validation", "test", "train"] if in_training else ["test", "validation", "train"]
        )
        name = next(split for split in preferred if split in dataset.splits)
        if name == "train":
            log.warning("No example is held out, so evaluation is on the training data.")
    if name == "validation" and name not in dataset.splits:
        raise UserError(
            "data.eval_split is validation, but data.validation_size is 0. Set it before "
            "training, so that the model never sees those examples."
        )
    if name not in dataset.splits:
        raise UserError(f"data.eval_split is {name}, but no example is held out.")
    return name


class Evaluator:
    def __init__(
        self, config: ConfigDict, task: Task, shapes: Variables, dataset: Dataset, split: str
    ) -> None:
        training = config.training
        self._task, self._split, self._seed = task, dataset.splits[split], training.eval_seed
        examples = len(self._split)
        if training.num_steps_eval:
            examples = min(examples, training.num_steps_eval * training.batch_size_eval)
        self._draws = estimate.plan_draws(examples, training.eval_repeats)
        budget = memory.budget_bytes(training.memory_gb)
        wanted = min(training.batch_size_eval, len(self._draws.row))
        batch_size = memory.evaluation_batch_size(task, shapes, wanted, budget)
        self._scorer = Scorer(task, batch_size, training.deterministic)
        self._subject = {
            "dataset": task.source.description,
            "split": split,
            "examples": examples,
            "weights": config.weights,
            "seed": training.eval_seed,
            **task.describe_evaluation(),
        }

    def __call__(self, variables: Variables) -> Evaluation:
        """`variables` are on the devices."""
        name = self._task.loss_name
        scores = self._scorer(variables, self._split, self._draws, self._seed)
        result = estimate.estimate(scores, self._draws, name)
        scalars = estimate.scalars(result.means)
        scalars = {name: scalars[name], f"{name}_stderr": result.stderr} | scalars

        pictures = dict(self._task.figures(devices.first(variables), result.means))
        if "images" in self._split.spec:
            inputs = self._task.render(self._split[:_INPUTS_SHOWN]["images"])
            pictures["inputs"] = images.contact_sheet(inputs)
        return Evaluation({f"eval_{k}": v for k, v in scalars.items()}, pictures, self._subject)
