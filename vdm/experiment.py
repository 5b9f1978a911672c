"""`Experiment`: trains and evaluates any task."""

import contextlib
import functools
import os
import time
from typing import Any

import jax
from clu import parameter_overview
from ml_collections import ConfigDict

from vdm import files, logs
from vdm.config.loading import ConfigLike, keys_of, resolve
from vdm.data.batching import training_batches
from vdm.data.dataset import Dataset, load_dataset
from vdm.errors import UserError
from vdm.evaluation.evaluator import Evaluator, choose_split
from vdm.evaluation.sampling import Sampler, snapshot_size
from vdm.logs import log
from vdm.restoring import MODEL_KEYS, Checkpoint, find_checkpoint
from vdm.tasks import build_task
from vdm.tasks.task import Task, can_sample
from vdm.training import checkpoints, devices, memory, record, writers
from vdm.training.ema import Ema
from vdm.training.loop import Loop, intervals
from vdm.training.optimizer import build_optimizer
from vdm.training.pace import Pace
from vdm.training.programs import choose_program
from vdm.training.state import TrainState
from vdm.training.step import StepRule
from vdm.training.tensorboard import TensorBoardWriter
from vdm.training.trainer import Trainer

PathLike = str | os.PathLike[str]

# Left out of the console's rows, which would be too wide. The other writers have them.
_NOT_ON_CONSOLE = (
    *("train_bpd_latent", "train_bpd_recon", "train_bpd_diff", "train_var0", "train_var"),
    *("eval_var0", "eval_var", "param_norm", "clipped_share", "steps_per_sec", "data_wait_seconds"),
)


class Experiment:
    """Checks the config when it is made. Data is read, and code compiled, only when needed.

    Args:
      config: A `ConfigDict` or nested dict (missing keys take their defaults), the path of a config
        file, or the name of a shipped recipe.
      task: A `Task`, or its class, in place of the one that the config names.
    """

    def __init__(self, config: ConfigLike, task: Task | type[Task] | None = None) -> None:
        task_class = type(task) if isinstance(task, Task) else task
        self.config: ConfigDict = resolve(config, task=task_class)
        if task_class is not None:
            self.config.task = f"<{task_class.__name__}>"
        self.task = task if isinstance(task, Task) else build_task(self.config, task_class)
        self._schema = keys_of(type(self.task))
        self._rule = StepRule(
            self.task,
            build_optimizer(self.config),
            Ema(self.config.optimizer.ema_rate, self.config.optimizer.ema_warmup),
            self.config.training.seed,
            self.config.training.batch_size_train,
        )
        devices.require_one_host()

    def train_and_evaluate(
        self,
        workdir: PathLike,
        *,
        checkpoint: Checkpoint | PathLike | None = None,
        resume: bool = True,
    ) -> dict[str, Any]:
        """Trains up to `training.num_steps_train`, and returns what `--mode=train` prints.

        Args:
          workdir: The run's own directory.
          checkpoint: A saved state to continue, unless `workdir` has checkpoints of its own.
          resume: Whether to carry on a run that is in `workdir`. If False and `workdir` exists,
            the run goes into `workdir-2`.
        """
        config, training = self.config, self.config.training
        run_dir = files.writable_dir(workdir, "--workdir")
        with logs.recording() as log_into, contextlib.ExitStack() as stack:
            # All that can be the user's mistake comes before the directory is made.
            split = choose_split(config, in_training=True)
            self._check_batches()
            facts = self._origin()
            if resume:
                record.require_same_run(run_dir, config, self._schema, self._dataset.fingerprint)
                if checkpoints.saved_steps(run_dir / "checkpoints"):
                    checkpoint = run_dir
            state, started_from = self._first_state(checkpoint)
            plan = self._plan()
            evaluator, sampler = self._evaluator(split), self._snapshot_sampler()
            program = choose_program(self._rule, plan, min(training.substeps, *intervals(config)))

            run_dir = run_dir if resume else files.new_dir(run_dir)
            record.write(run_dir, config, started_from=started_from, **facts)
            log_into(run_dir / "train.log")
            log.info(f"Training from step {state.step} on {devices.describe()}, in {run_dir}")

            train, step = self._dataset.splits["train"], int(state.step)
            batch_size, prefetch = training.batch_size_train, program.capacity + 2
            steps = range(step, training.num_steps_train)
            batches = stack.enter_context(
                training_batches(
                    self.task.source, train, batch_size, training.seed, steps, prefetch
                )
            )
            writer = stack.enter_context(writers.run_writer(run_dir, steps, _NOT_ON_CONSOLE))
            writer.write_hparams(config.to_dict())
            metadata = {"config": config.to_dict(), **facts}
            saver = stack.enter_context(
                checkpoints.saver(run_dir / "checkpoints", training.checkpoints_to_keep, metadata)
            )
            log.info("Compiling the step")
            trainer = Trainer(program, state, batches)
            del state  # the devices have their own copy
            pace = Pace(trainer, training.num_steps_train, batch_size, len(train))
            parts = (trainer, pace, evaluator, sampler, saver, writer)
            return Loop(config, self.task, run_dir, *parts, plan.flops_per_step).run()

    def evaluate(self, logdir: PathLike, checkpoint_dir: Checkpoint | PathLike) -> dict[str, Any]:
        """Evaluates a checkpoint on `training.num_steps_eval` batches, or with 0 on a whole split.

        The result has the fields that `--mode=eval` prints. It also goes into `logdir/evals/`, as a
        JSON file and for TensorBoard.
        """
        config = self.config
        evals_dir = files.writable_dir(logdir, "--output") / "evals"
        split = choose_split(config, in_training=False)
        devices.share(config.training.batch_size_eval, "training.batch_size_eval")
        checkpoint = find_checkpoint(checkpoint_dir)
        variables, step = checkpoint.variables(self._rule.shapes.variables(), config.weights)
        fingerprint = self._dataset.fingerprint
        if split == "validation":
            checkpoint.require_unseen(config.data.validation_size, fingerprint)
        changes = checkpoint.changes(config, self._schema, MODEL_KEYS, fingerprint)

        evaluation = self._evaluator(split)(devices.replicate(variables))
        result = {"checkpoint": checkpoint.location, "step": step, "changes": changes}
        result |= {**evaluation.subject, **evaluation.scalars}
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-step={step}-{split}-{config.weights}"
        folder = files.new_dir(evals_dir / name)
        folder.with_name(f"{folder.name}.json").write_text(files.json_line(result) + "\n")
        with contextlib.closing(TensorBoardWriter(folder)) as events:
            events.write_scalars(step, evaluation.scalars)
            events.write_images(step, evaluation.pictures)
        writers.CustomLoggingWriter(hidden=_NOT_ON_CONSOLE).write_scalars(step, evaluation.scalars)
        return result

    def dry_run(self) -> dict[str, Any]:
        """Checks the config, and returns the run's size and cost. Reads no data."""
        choose_split(self.config, in_training=True)
        self._check_batches()
        plan = self._plan()
        return {
            "parameters": self._parameter_count(),
            "flops_per_step": plan.flops_per_step,
            "train_flops": plan.flops_per_step * self.config.training.num_steps_train,
            "memory_gb": plan.memory_bytes / memory.GB,
            "micro_batches": plan.micro_batches,
            "remat": plan.remat,
        }

    @functools.cached_property
    def _dataset(self) -> Dataset:
        source = self.task.source
        dataset = load_dataset(source, self.task.example_spec(), self.config.data.validation_size)
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in dataset.splits.items())
        log.info(f"Data: {source.description} ({sizes})")
        return dataset

    def _origin(self) -> dict[str, Any]:
        """What the weights depend on beside the config."""
        code = record.code_hashes(self.config, self._schema)
        return {"data_fingerprint": self._dataset.fingerprint, "code": code}

    def _check_batches(self) -> None:
        training = self.config.training
        share = devices.share(training.batch_size_train, "training.batch_size_train")
        devices.share(training.batch_size_eval, "training.batch_size_eval")
        if training.micro_batches and share % training.micro_batches:
            raise UserError(
                f"training.micro_batches is {training.micro_batches}, which doesn't divide each "
                f"device's {share} examples."
            )

    def _parameter_count(self) -> int:
        return int(parameter_overview.count_parameters(self._rule.shapes.params))

    def _plan(self) -> memory.Plan:
        training = self.config.training
        budget = memory.budget_bytes(training.memory_gb)
        plan = memory.plan_training(self._rule, budget, training.micro_batches, training.remat)
        parameters = self._parameter_count()
        log.info(f"Model: {parameters:,} parameters, {plan.flops_per_step / 1e9:,.1f} GFLOP a step")
        memory.explain(plan, budget, training.batch_size_train)
        return plan

    def _first_state(
        self, checkpoint: Checkpoint | PathLike | None
    ) -> tuple[TrainState, str | None]:
        """The state on the host, and the checkpoint that it came from."""
        dataset, shapes = self._dataset, self._rule.shapes
        if checkpoint is not None:
            found = find_checkpoint(checkpoint)
            state = found.state(shapes)
        elif self.config.ckpt_restore_dir not in ("None", ""):
            found = find_checkpoint(self.config.ckpt_restore_dir)
            state = found.partial_state(shapes, self._fresh_state)
        else:
            return self._fresh_state(), None
        found.require_unseen(self.config.data.validation_size, dataset.fingerprint)
        found.changes(self.config, self._schema, data_fingerprint=dataset.fingerprint)
        if state.step > self.config.training.num_steps_train:
            raise UserError(
                f"{found.location} is at step {state.step}, past training.num_steps_train "
                f"({self.config.training.num_steps_train}). Raise that to train on."
            )
        return state, found.location

    def _fresh_state(self) -> TrainState:
        variables = jax.jit(self._rule.initial_variables)()
        variables = self.task.prepare(variables, self._dataset.splits["train"])
        return jax.device_get(jax.jit(self._rule.initial_state)(variables))

    def _evaluator(self, split: str) -> Evaluator:
        shapes = self._rule.shapes.variables()
        return Evaluator(self.config, self.task, shapes, self._dataset, split)

    def _snapshot_sampler(self) -> Sampler | None:
        if not (can_sample(self.task) and self.config.sample.count):
            return None
        count, steps = snapshot_size(self.config, self.task)
        log.info(f"Snapshots: {count} samples of {steps} steps")
        return Sampler(self.config, self.task, self._rule.shapes.variables(), count, steps)
