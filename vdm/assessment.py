"""Evaluates checkpoints after training. What it compiles for one serves the next."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from vdm import files
from vdm.config import rules
from vdm.data import held_out
from vdm.data.dataset import Dataset
from vdm.errors import UserError
from vdm.evaluation import likelihoods, results, settings
from vdm.evaluation.evaluator import Evaluator, choose_split, require_split
from vdm.evaluation.journal import Journal, scored_by
from vdm.logs import log
from vdm.restoring import MODEL_KEYS, Checkpoint, ancestry, posthoc
from vdm.runs.identity import Identity
from vdm.storage import Place
from vdm.tasks import adapters
from vdm.tasks.likelihood import has_density, with_density
from vdm.tasks.task import Task, Variables, digest
from vdm.training import devices, hosts


@dataclasses.dataclass
class Assessment:
    """`dataset` and `identity` read the data, and so wait until a checkpoint has proved to fit."""

    config: ConfigDict
    task: Task
    shapes: Variables
    dataset: Callable[[], Dataset]
    identity: Callable[[], Identity]

    def __post_init__(self) -> None:
        config = self.config
        adapters.require_none_named(config)
        devices.share(config.training.batch_size_eval, "training.batch_size_eval")
        self._evaluators: dict[tuple[str, str], Evaluator] = {}
        wish = likelihoods.asked_for(config.eval)
        adds_bound = config.eval.bound and has_density(self.task) and self.task.loss_name != "bpd"
        self._likelihoods = None
        if wish or adds_bound:
            task = with_density(self.task, wish)
            self._likelihoods = likelihoods.Likelihoods(task, self.shapes, adds_bound)

    def __call__(
        self, checkpoint: Checkpoint, evals: Place, series: Place | None = None
    ) -> dict[str, Any]:
        """The result, which is also kept in `evals`."""
        weights, choice = self.config.weights, {}
        unseen = functools.cache(functools.partial(self._unseen_by, checkpoint))
        if weights == rules.POSTHOC:
            checkpoint = checkpoint.with_posthoc(posthoc.CANDIDATES)
            losses = self._posthoc_losses(checkpoint, unseen())
            weights, choice = min(losses, key=losses.__getitem__), {"on_validation": losses}
        variables, step = checkpoint.variables(self.shapes, weights)
        identity, evaluator = self.identity(), self._evaluator(unseen(), self.split)
        result = {"checkpoint": checkpoint.location, "step": step}
        result["changes"] = checkpoint.changes(identity, MODEL_KEYS)

        subject = (scored_by(identity.config), identity.code, identity.data_fingerprint)
        journal = Journal(evals, digest([variables, evaluator.examples.rows]), *subject)
        evaluator.encode(variables)
        on_devices = devices.replicate(variables)
        evaluation, more = (
            evaluator(on_devices, journal.part(self.config.eval.draws)),
            likelihoods.Findings(),
        )
        if self._likelihoods:
            more = self._likelihoods(on_devices, evaluator.examples, journal)

        result |= {**evaluation.subject, "weights": weights, **choice}
        result["settings"] = evaluation.subject["settings"] | settings.after_training(self.config)
        result["split_size"] = len(unseen().splits[self.split])
        result |= {**evaluation.scalars, **more.scalars, **more.facts}
        contents = more.files | {"curves.json": files.json_line(evaluation.curves).encode()}
        result = results.keep(evals, result, evaluation.pictures, contents, series)
        journal.remove()
        return result

    @functools.cached_property
    def split(self) -> str:
        return choose_split(self.config, self.dataset(), in_training=False)

    def _unseen_by(self, checkpoint: Checkpoint) -> Dataset:
        dataset = self.dataset()

        def seen() -> dict[str, Any]:
            record = ancestry.training_record(checkpoint, self.config.data, dataset)
            return held_out.seen(dataset, record)

        return held_out.without(dataset, hosts.from_leader(seen))

    def _evaluator(self, dataset: Dataset, split: str) -> Evaluator:
        require_split(dataset, split)
        if (
            key := (split, digest([x.rows for x in dataset.splits.values()]))
        ) not in self._evaluators:
            model, draws = (self.config, self.task, self.shapes), self.config.eval.draws or 1
            self._evaluators[key] = Evaluator(*model, dataset, split, draws)
        return self._evaluators[key]

    def _posthoc_losses(self, checkpoint: Checkpoint, dataset: Dataset) -> dict[str, float]:
        """Of each candidate width, on validation data and on the same noise."""
        if "validation" not in self.dataset().splits:
            raise UserError(
                "weights=posthoc chooses on validation data, and the run has none "
                "(data.validation_size). Name a width, as in weights=posthoc_0.05."
            )
        evaluator, losses = self._evaluator(dataset, "validation"), {}
        for name in (f"{rules.POSTHOC}_{width}" for width in posthoc.CANDIDATES):
            variables, _ = checkpoint.variables(self.shapes, name)
            evaluator.encode(variables)
            loss = evaluator(devices.replicate(variables)).scalars[f"eval_{self.task.loss_name}"]
            losses[name] = loss if math.isfinite(loss) else math.inf
            log.info(f"{name}: {loss:.5g} on validation data")
        return losses
