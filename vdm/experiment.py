"""`Experiment`: trains and evaluates any task."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
from clu import parameter_overview
from ml_collections import ConfigDict

from vdm import logs, storage
from vdm.assessment import Assessment
from vdm.config import rules
from vdm.config.loading import ConfigLike, flatten, is_partial, keys_of, names_in, resolve
from vdm.config.overrides import Overrides
from vdm.data.batching import Packer
from vdm.data.dataset import Dataset, Split, load_dataset
from vdm.errors import UserError
from vdm.evaluation.evaluator import Evaluator, choose_split
from vdm.evaluation.sampling import Sampler, snapshot_size
from vdm.job import Job
from vdm.logs import log
from vdm.loop import Referee, intervals
from vdm.redaction import redacted
from vdm.restoring import (
    Checkpoint,
    adapter_files,
    find_checkpoint,
    find_on_leader,
    inheriting,
    parts,
)
from vdm.restoring.starting import Starter
from vdm.runs import code
from vdm.runs.finding import Destination, InDirectory
from vdm.runs.identity import Identity
from vdm.storage import PlaceLike
from vdm.tasks import adapters, build_task, find_task
from vdm.tasks.shapes.features import FIRST_STAGE, SparseFlowTask
from vdm.tasks.task import Task, can_sample
from vdm.training import devices, hosts, memory, signals, wandb
from vdm.training.programs import choose_program
from vdm.training.step import build_rule

_POSTHOC_STEPS = 20  # From this many checkpoints, an EMA of any width can be rebuilt.


class Experiment:
    """Checks the config when it is made. Data is read, and code compiled, only when needed.

    Args:
      config: A `ConfigDict` or nested dict (missing keys take their defaults), the path of a config
        file, or the name of a shipped recipe.
      task: A `Task`, or its class, in place of the one that the config names.
      trust_code: Let a `config.json` or a checkpoint run the user's files that it names.
    """

    def __init__(
        self, config: ConfigLike, task: Task | type[Task] | None = None, *, trust_code: bool = False
    ) -> None:
        self._task_class = task_class = type(task) if isinstance(task, Task) else task
        self._trust_code = trust_code
        self.config: ConfigDict = resolve(config, task=task_class, trust_code=trust_code)
        self._explicit = names_in(config) if is_partial(config) else set()
        if task_class is not None:
            self.config.task = f"<{task_class.__name__}>"
        parts.describe(self.config, task_class or find_task(self.config.task))
        self.task = task if isinstance(task, Task) else build_task(self.config, task_class)
        self._schema = keys_of(type(self.task))
        self._rule = build_rule(self.config, self.task)

    def train_and_evaluate(
        self, workdir: PlaceLike, *, checkpoint: PlaceLike | None = None
    ) -> dict[str, Any]:
        """Trains up to `training.num_steps_train`, and returns what `--mode=train` prints.

        Args:
          workdir: The run's own directory. If it holds this run already, that is resumed.
          checkpoint: A saved state to continue, unless `workdir` has checkpoints of its own.
        """
        destination = InDirectory(hosts.writable_dir(workdir, "--workdir"))
        if not checkpoint:
            return self._train(destination, None)
        found = find_on_leader(checkpoint)
        return self._of_checkpoint(found, for_training=True)._train(destination, found)

    def evaluate(self, logdir: PlaceLike, checkpoint_dir: Checkpoint | PlaceLike) -> dict[str, Any]:
        """Evaluates a checkpoint on `training.num_steps_eval` batches, or with 0 on a whole split.

        The result has the fields that `--mode=eval` prints. It also goes into `logdir/evals/`, as a
        JSON file and for TensorBoard. The model is the checkpoint's own, but for keys that a
        partial config sets.
        """
        evals, found = (
            hosts.writable_dir(logdir, "--output") / "evals",
            find_on_leader(checkpoint_dir),
        )
        return self._of_checkpoint(found, for_training=False)._assessment()(found, evals)

    def dry_run(self) -> dict[str, Any]:
        """Checks the config, logs the model's table, and returns the run's size and cost.

        Reads no data.
        """
        self._check_batches()
        params = self._rule.variable_shapes.params
        table = parameter_overview.get_parameter_overview(params, include_stats=False)
        log.info(f"Parameters:\n{table}")
        plan = self._plan()
        return {
            "parameters": self._parameter_count(),
            "trained_parameters": self._parameter_count(only_trained=True),
            "flops_per_step": plan.flops_per_step,
            "train_flops": plan.flops_per_step * self.config.training.num_steps_train,
            "memory_gb": plan.memory_bytes / memory.GB,
            "micro_batches": plan.micro_batches,
            "remat": plan.remat,
        }

    def _assessment(self) -> Assessment:
        shapes = self._rule.variable_shapes
        return Assessment(self.config, self.task, shapes, lambda: self._dataset, self._identity)

    def _of_checkpoint(self, checkpoint: Checkpoint, for_training: bool) -> "Experiment":
        """Returns this experiment with the checkpoint's own model."""
        values = flatten(self.config.to_dict(), self._schema)
        overrides: Overrides = {name: str(values[name]) for name in self._explicit & values.keys()}
        options: Any = {"task": self._task_class, "for_training": for_training}
        return self._with(
            checkpoint.config_with(self.config, overrides, self._trust_code, **options)
        )

    def _with(self, config: ConfigDict) -> "Experiment":
        is_same = config.to_dict() == self.config.to_dict()
        return self if is_same else Experiment(config, self._task_class)

    def _with_keys(self, values: Mapping[str, Any]) -> "Experiment":
        overrides: Overrides = {name: str(value) for name, value in values.items()}
        return (
            self._with(resolve(self.config, overrides, task=self._task_class)) if values else self
        )

    def _continuing(self, destination: Destination, checkpoint: Checkpoint | None) -> "Experiment":
        """Returns this experiment with its open keys as the run that it resumes has them."""

        def resumes(other: Experiment, identity: Identity) -> bool:
            given = (other._dataset, identity, checkpoint, destination.beside)
            origin = Starter(other.config, other._rule, *given).origin()
            return bool(destination.choose(dataclasses.replace(identity, origin=origin)).resumed)

        open_identity = Identity(self.config.to_dict(), self._schema, self._hashes, None)
        candidates = hosts.from_leader(lambda: inheriting.from_runs(open_identity, destination))
        for values in candidates if any(candidates) else ():
            other = self._with_keys(values)
            if hosts.from_leader(functools.partial(resumes, other, other._identity())):
                return other
        inherited = hosts.from_leader(lambda: inheriting.from_weights(self.config, destination))
        return self._with_keys(inherited)

    def _train(
        self, destination: Destination, checkpoint: Checkpoint | None, referee: Referee = None
    ) -> dict[str, Any]:
        with signals.handled(), logs.recording() as log_into:
            job = signals.watched(lambda: self._continuing(destination, checkpoint)._job())
            result = job.run(destination, checkpoint, log_into, referee)
        run = storage.place(result["workdir"])
        if adapters.is_in(self.config.to_dict()):
            write = functools.partial(adapter_files.write, run)
            result["adapter"] = hosts.from_leader(lambda: write(find_checkpoint(run)))
        if isinstance(self.task, SparseFlowTask) and hosts.is_leader():
            parts.pin_if_trained(self.config, FIRST_STAGE, run, destination.beside)
        return result

    def _job(self) -> Job:
        """What can be the user's mistake shows here, before any directory is made."""
        config, training, rule = self.config, self.config.training, self._rule
        self._check_batches()
        if rules.is_posthoc(config.weights):
            raise UserError(f"weights={config.weights} is rebuilt after training. Leave it out.")
        adapters.require_none_named(config)
        if config.optimizer.power_emas and not training.keep_every:
            saves = math.ceil(training.num_steps_train / training.steps_per_save / _POSTHOC_STEPS)
            training.keep_every = saves * training.steps_per_save
        if config.wandb.project:
            wandb.require_installed()
        slow_work = self._slow_work(self._dataset)
        identity, plan = self._identity(), self._plan()
        most_steps = min(training.substeps, *intervals(config))
        program = choose_program(rule, plan, training.deterministic, most_steps)
        packer = self._packer(plan)
        flops = memory.packed_flops(rule, plan, packer.usual) if packer else plan.flops_per_step
        return Job(
            config,
            identity,
            self._dataset,
            rule,
            program,
            flops,
            *slow_work,
            self._slow_work,
            packer,
        )

    def _packer(self, plan: memory.Plan) -> Packer | None:
        if self.task.packing is None:
            return None
        training, sizes = self.config.training, self._dataset.splits["train"].column("sizes")[:]
        packs = devices.count() * plan.micro_batches
        packer = Packer(self.task.packing, sizes, training.batch_size_train, packs, training.seed)
        rows = " or ".join(f"{rows * training.batch_size_train:,}" for rows in packer.usual)
        log.info(f"Packing: a batch takes {rows} rows. The mean example has {sizes.mean():,.0f}")
        return packer

    @functools.cached_property
    def _dataset(self) -> Dataset:
        source, spec = self.task.source, self.task.raw_example_spec()
        dataset = load_dataset(source, spec, self.config.data.validation_size)
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in dataset.splits.items())
        log.info(f"Data: {source.description} ({sizes})")
        return dataset

    @functools.cached_property
    def _hashes(self) -> dict[str, str]:
        return code.hashes(self.config.to_dict(), self._schema, type(self.task))

    def _identity(self) -> Identity:
        data = self._dataset  # Reading it fills in `data.dead_links`.
        config, fingerprints = (
            redacted(self.config.to_dict()),
            (data.fingerprint, data.sampled_fingerprint),
        )
        identity = Identity(config, self._schema, self._hashes, *fingerprints)
        identity.require_same_on_all_hosts()
        return identity

    def _check_batches(self) -> None:
        training = self.config.training
        share = devices.share(training.batch_size_train, "training.batch_size_train")
        devices.share(training.batch_size_eval, "training.batch_size_eval")
        if training.micro_batches and share % training.micro_batches:
            raise UserError(
                f"training.micro_batches is {training.micro_batches}, which doesn't divide each "
                f"device's {share} examples."
            )

    def _parameter_count(self, only_trained: bool = False) -> int:
        arrays, labels = map(
            jax.tree.leaves, (self._rule.variable_shapes.params, self._rule.labels)
        )
        pairs = zip(arrays, labels, strict=True)
        return sum(x.size for x, label in pairs if label.trained or not only_trained)

    def _plan(self) -> memory.Plan:
        training = self.config.training
        budget = memory.budget_bytes(training.memory_gb)
        plan = memory.plan_training(self._rule, budget, training.micro_batches, training.remat)
        parameters = self._parameter_count()
        cost = f"{'up to ' * bool(self.task.packing)}{plan.flops_per_step / 1e9:,.1f} GFLOP"
        log.info(f"Model: {parameters:,} parameters, {cost} a step")
        if training.freeze:
            log.info(f"Training {self._parameter_count(only_trained=True):,} of them")
        log.info(f"Optimiser: {self._rule.optimizer.describe()}")
        memory.explain(plan, budget, training.batch_size_train)
        return plan

    def _slow_work(self, dataset: Dataset) -> tuple[Evaluator, Sampler | None]:
        """Returns what evaluates in training, and what draws its snapshots."""
        split, shapes = (
            choose_split(self.config, dataset, in_training=True),
            self._rule.variable_shapes,
        )
        evaluator = Evaluator(self.config, self.task, shapes, dataset, split)
        return evaluator, self._snapshot_sampler(dataset.splits[split])

    def _snapshot_sampler(self, split: Split) -> Sampler | None:
        if not (can_sample(self.task) and self.config.sample.count):
            return None
        count, steps = snapshot_size(self.config, self.task)
        log.info(f"Snapshots: {count} samples of {steps} steps")
        brief = self.task.sample_brief(None, split.shuffled(count))
        return Sampler(self.config, self.task, self._rule.variable_shapes, count, steps, brief)
