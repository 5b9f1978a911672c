"""Evaluates weights on a split: the task's loss, and then each figure of samples that applies."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.config.evaluators import EVALUATION_KEYS, EXAMPLES
from vdm.config.keys import declared
from vdm.data import signatures, windows
from vdm.data.dataset import Dataset, Split
from vdm.data.text import Corpus
from vdm.errors import UserError
from vdm.evaluation import estimate
from vdm.evaluation.base import Evaluation, Forecaster, SampleEvaluator, Setup, Student
from vdm.evaluation.cache import EvaluationCache
from vdm.evaluation.sampling import SharedSampler, Snapshots, sample_steps
from vdm.io import images, storage
from vdm.io.logs import log
from vdm.runtime import devices
from vdm.tasks.protocols import Sampling, encoded, raw_spec, render, reporting
from vdm.tasks.task import Task, Variables, require_pictures

_INPUTS_SHOWN, _PLOTS_SHOWN = 64, 16


def sample_evaluators(config: ConfigDict, task: Task) -> list[type[SampleEvaluator]]:
    """Returns the evaluators that apply, and imports no others. It reads no data.

    A key that asks for one which can't apply is refused.
    """
    found: list[type[SampleEvaluator]] = []
    source = task.source
    if config.distances.count:
        from vdm.evaluation.distances import Distances

        require_pictures(source, "distances.count", may_be_paired=True)
        found.append(Distances)
    elif config.copies.count:  # The distances come with a copy rate of their own samples.
        from vdm.evaluation.copies import CopyRate

        require_pictures(source, "copies.count", may_be_paired=True)
        found.append(CopyRate)
    if config.metric.function:
        from vdm.evaluation.metric import Metric

        found.append(Metric)
    if isinstance(source, Corpus):
        from vdm.evaluation.text import TextFigures

        found.append(TextFigures)
    elif config.statistics.count and isinstance(task, Sampling):
        if isinstance(task, Forecaster):
            from vdm.evaluation.forecast_scores import ForecastScores

            found.append(ForecastScores)
        elif source.input_layout or not source.layout.is_picture or isinstance(task, Student):
            from vdm.evaluation.statistics import Statistics

            found.append(Statistics)
    return found


class Evaluator:
    """`draws` is how often each example's loss is evaluated."""

    def __init__(
        self,
        config: ConfigDict,
        task: Task,
        shapes: Variables,
        dataset: Dataset,
        split: str,
        draws: int = 1,
    ) -> None:
        examples = dataset.splits[split]
        if task.source.is_cropped:  # Otherwise the first windows would all be of one example.
            examples = examples.shuffled(len(examples))
        sampler = SharedSampler(config, task, shapes)
        setup = Setup(config, task, shapes, dataset, split, examples, sampler)
        self.loss = LossEvaluator(setup, draws)
        kinds = sample_evaluators(config, task)
        self._others: list[Any] = [evaluator(setup) for evaluator in kinds]
        self._settings = _settings(setup, self._others, self.loss.examples)
        if isinstance(task, Student):
            from vdm.evaluation.teacher import TeacherFigures

            self._others.append(TeacherFigures(setup, kinds))

    def compile_ahead(self) -> None:
        self.loss.scorer.compile_ahead()

    def encode(self, variables: Variables) -> None:
        """Encodes the split, as it must be before the first call. `variables` are on the host."""
        self.loss.encode(variables)

    def __call__(
        self, variables: Variables, cache: EvaluationCache | None = None, train_flops: float = 0
    ) -> Evaluation:
        """`variables` are on the devices."""
        found = Evaluation(train_flops)
        self.loss.add_to(found, variables, cache)
        for evaluator in self._others:
            evaluator.add_to(found, variables)
        found.subject["settings"] = self._settings
        for name in found.scalars:
            if not name.endswith("_stderr"):
                found.deviations.setdefault(name, [])
        return found


class LossEvaluator:
    """The task's loss with its standard error, and the task's own metrics, curves and pictures.

    `examples` are those that are evaluated. Of whole pictures, a limit takes some of the windows.
    """

    def __init__(self, setup: Setup, draws: int) -> None:
        task, training = setup.task, setup.config.training
        self._setup, self._split, self.seed = setup, setup.examples, training.eval_seed
        most, of_windows = training.num_steps_eval * training.batch_size_eval or None, {}
        self.examples = dataclasses.replace(self._split, rows=self._split.rows[:most])
        if windows.has_whole_pictures(self._split):
            cover = windows.Cover(self._split)
            rows = np.sort(cover.split.shuffled(most).rows) if most else cover.split.rows
            touched = self._split.rows[np.unique(cover.owners(rows))]
            self.examples = dataclasses.replace(self._split, rows=touched)
            self._split = dataclasses.replace(cover.split, rows=rows)
            of_windows = {"windows": len(rows), "split_windows": len(cover.split)}
        self._count = len(self._split.rows[:most])
        self.draws = estimate.plan_draws(self._count, training.eval_repeats, draws)
        self._swapped = reporting(task).condition_fields() if training.eval_shuffled else ()
        if training.eval_shuffled and not (self._swapped and self._count > 1):
            raise UserError("training.eval_shuffled needs a conditional model, and two examples.")
        self.scorer = estimate.Scorer(training, task, setup.shapes, len(self.draws.row))
        self._subject = {
            "dataset": task.source.description,
            "split": setup.split,
            "examples": len(self.examples),
            **of_windows,
            "excluded": setup.dataset.excluded.get(setup.split, 0),
            "weights": setup.config.weights,
            "seed": self.seed,
            **reporting(task).describe_evaluation(),
        }
        if setup.split == "test" and setup.dataset.contaminated:
            self._subject["contaminated"] = setup.dataset.contaminated

    def encode(self, variables: Variables) -> None:
        self._split = encoded(self._setup.task, variables, self._split)
        if not windows.has_whole_pictures(self.examples):
            self.examples = dataclasses.replace(self._split, rows=self.examples.rows)

    def add_to(
        self, found: Evaluation, variables: Variables, cache: EvaluationCache | None = None
    ) -> None:
        task, draws, name = self._setup.task, self.draws, self._setup.task.loss_name
        scores = self.scorer(variables, self._split, draws, self.seed, cache)
        result = estimate.estimate(scores, draws, name)
        means = estimate.scalars(result.means)
        deviations = {key: estimate.deviations(scores[key], draws) for key in means}
        found.subject |= self._subject
        found.add({name: means[name], f"{name}_stderr": result.stderr} | means)
        if "bpd" in means:  # A task may give a bound beside its loss.
            found.add({"bpd_stderr": float(np.linalg.norm(deviations["bpd"]))})
        if self._swapped:
            split = self._split.with_swapped(self._swapped)
            wrong = self.scorer(variables, split, draws, self.seed, cache and cache.part("swapped"))
            gain, stderr = estimate.paired_difference(wrong[name], scores[name], draws)
            found.add({"condition_gain": gain, "condition_gain_stderr": stderr})
            deviations["condition_gain"] = (
                estimate.deviations(wrong[name], draws) - deviations[name]
            )
        found.deviations |= {f"eval_{key}": x.tolist() for key, x in deviations.items()}

        on_host = devices.to_host(variables)
        for title, curve in reporting(task).curves(on_host, result.means).items():
            found.add_curve(title, curve)
            found.pictures[title] = images.line_plot(*curve)
        found.pictures |= reporting(task).figures(on_host, result.means)
        if "images" in raw_spec(task):
            count = _INPUTS_SHOWN if task.source.layout.is_picture else _PLOTS_SHOWN
            inputs = render(task, self._split.column("images")[:count])
            found.pictures["inputs"] = images.contact_sheet(inputs)


def for_training(
    config: ConfigDict, task: Task, shapes: Variables, dataset: Dataset
) -> tuple[Evaluator, Snapshots | None]:
    """Returns what evaluates in training, and what draws its snapshots if it has any."""
    split = choose_split(config, dataset, in_training=True)
    evaluator = Evaluator(config, task, shapes, dataset, split)
    if not (isinstance(task, Sampling) and config.sample.count):
        return evaluator, None
    return evaluator, Snapshots(config, task, shapes, dataset.splits[split])


def choose_split(config: ConfigDict, dataset: Dataset, in_training: bool) -> str:
    name = config.data.eval_split
    if name == "auto":
        preferred = (
            ["validation", "test", "train"] if in_training else ["test", "validation", "train"]
        )
        name = next(split for split in preferred if split in dataset.splits)
        if "validation" in dataset.excluded and name != "validation":
            log.warning("No validation example is left, so no step is chosen as the best.")
        if name == "train":
            log.warning("No example is held out, so evaluation is on the training data.")
    require_split(dataset, name)
    return name


def require_split(dataset: Dataset, name: str) -> None:
    if name in dataset.splits:
        return
    if name in dataset.excluded:
        raise UserError(
            f"No {name} example is held out: the weights were trained on all "
            f"{dataset.excluded[name]:,}, or on their copies. Evaluate on other data, or set "
            "data.eval_split=train."
        )
    if name == "validation":
        raise UserError(
            "data.eval_split is validation, but data.validation_size is 0. Set it before "
            "training, so that the model never sees those examples."
        )
    raise UserError(f"data.eval_split is {name}, but no example is held out.")


def _settings(setup: Setup, others: list[SampleEvaluator], examples: Split) -> dict[str, Any]:
    """Returns the values that the figures depend on, beside those that decide the weights.

    With them, only like is compared with like.
    """
    config, task = setup.config, setup.task
    schema = EVALUATION_KEYS | declared(task.keys)
    values = traverse_util.flatten_dict(
        config.to_dict(), is_leaf=lambda path, _: ".".join(path) in schema, sep="."
    )
    names = [
        name
        for name, key in task.keys.items()
        if not (key.changes_weights or key.is_checkpoint or name.startswith("sample."))
    ]
    of_samples = tuple(name for evaluator in others for name in evaluator.settings)
    names += [n for n, key in schema.items() if n.startswith(of_samples) and key.changes_figures]
    if "sample.steps" in names:
        values["sample.steps"] = sample_steps(config, task)

    settings = {"training.eval_repeats": config.training.eval_repeats}
    settings |= {name: values[name] for name in names if name in values}
    for name, value in settings.items():
        if name in schema and schema[name].is_part and plugins.is_user_code(value):
            file, part = plugins.split(value)
            settings[name] = f"{part} ({storage.digest(file)[:6]})"
    hashes = examples.column("signatures")[:][:, [signatures.SOURCE, signatures.PREPARED]]
    if windows.has_whole_pictures(examples):  # Some of their windows may stand for them.
        settings["training.num_steps_eval"] = config.training.num_steps_eval
    settings[EXAMPLES] = hashlib.sha256(hashes.tobytes()).hexdigest()[:12]
    return json.loads(storage.json_line(settings))
