"""One attempt at a run: opens it, sets the loop going, and closes it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from flax import serialization
from ml_collections import ConfigDict

from vdm.data import held_out
from vdm.data.batching import Packer, training_batches
from vdm.data.dataset import Dataset
from vdm.errors import DivergedError, Interrupted, MachineError, Stopped
from vdm.evaluation.evaluator import Evaluator
from vdm.evaluation.sampling import Sampler
from vdm.logs import log
from vdm.loop import Loop, Referee
from vdm.restoring import Checkpoint
from vdm.restoring.starting import Starter
from vdm.runs.finding import Destination
from vdm.runs.identity import Identity
from vdm.runs.keeper import Keeper
from vdm.runs.opening import Start, open_run
from vdm.tasks.task import encoded
from vdm.training import devices, hosts, signals
from vdm.training.diagnosis import Diagnosis
from vdm.training.pace import Pace
from vdm.training.programs import Carry, Program
from vdm.training.step import StepRule
from vdm.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class Job:
    """Its parts have been checked, and none is compiled yet."""

    config: ConfigDict
    identity: Identity
    dataset: Dataset
    rule: StepRule
    program: Program
    flops_per_step: int
    evaluator: Evaluator
    sampler: Sampler | None
    for_data: Callable[[Dataset], tuple[Evaluator, Sampler | None]]  # Makes those two anew.
    packer: Packer | None

    def run(
        self,
        destination: Destination,
        checkpoint: Checkpoint | None,
        log_into: Callable[[Path], None],
        referee: Referee = None,
    ) -> dict[str, Any]:
        try:
            with contextlib.ExitStack() as stack:
                start, carry, keeper, seen = self._open(stack, destination, checkpoint, log_into)
                if start.final_evaluation is not None:
                    result = _result_at(start, carry) | start.final_evaluation
                else:
                    loop = self._loop(stack, destination, start, carry, keeper, seen)
                    del carry  # the devices have their own copy
                    result = loop.run(referee)
        except (Stopped, DivergedError):
            hosts.barrier()  # no host may exit while the leader still writes
            raise
        hosts.barrier()
        return result

    def _open(
        self,
        stack: contextlib.ExitStack,
        destination: Destination,
        checkpoint: Checkpoint | None,
        log_into: Callable[[Path], None],
    ) -> tuple[Start, Carry, Keeper, dict[str, np.ndarray]]:
        """The leader opens the run. It tells the other hosts where that takes up, and which
        held-out examples its weights have seen."""
        blank, keeper = Carry(self.rule.shapes, self.program.no_metrics()), Keeper()

        def on_leader() -> dict[str, Any]:
            nonlocal keeper
            given = (self.dataset, self.identity, checkpoint, destination.beside)
            starter = Starter(self.config, self.rule, *given)
            identity = dataclasses.replace(self.identity, origin=starter.origin())
            cost = {"loss_name": self.rule.task.loss_name, "flops_per_step": self.flops_per_step}
            try:
                start, carry, keeper, record = open_run(
                    stack, destination, identity, blank, starter, log_into, cost
                )
            except OSError as error:
                raise MachineError(f"Couldn't open the run: {error}.") from error
            seen = {} if record is None else held_out.seen(self.dataset, record)
            state = serialization.to_state_dict(carry)
            return {"start": start._asdict(), "carry": state, "seen": seen}

        told = hosts.from_leader(on_leader)
        carry = serialization.from_state_dict(blank, told["carry"])
        return Start(**told["start"]), carry, keeper, told["seen"]

    def _loop(
        self,
        stack: contextlib.ExitStack,
        destination: Destination,
        start: Start,
        carry: Carry,
        keeper: Keeper,
        seen: dict[str, np.ndarray],
    ) -> Loop:
        evaluator, sampler = self.evaluator, self.sampler
        if any(mask.any() for mask in seen.values()):
            evaluator, sampler = self.for_data(held_out.without(self.dataset, seen))
        config, task, variables = self.config, self.rule.task, carry.state.variables()

        def patiently(work: Callable[[], Any]) -> Any:
            try:
                # Several hosts can stop only together, which the loop sees to.
                return signals.watched(work) if hosts.count() == 1 else work()
            except Interrupted:
                raise Stopped(_result_at(start, carry)) from None

        # With the run's own copy of a frozen part, which is known only now.
        train = patiently(lambda: encoded(task, variables, self.dataset.splits["train"]))
        patiently(lambda: evaluator.encode(variables))
        size, last_step = config.training.batch_size_train, config.training.num_steps_train
        steps, prefetch = range(int(carry.state.step), last_step), self.program.capacity + 2
        seed, part = config.training.seed, hosts.part(size)
        batches = stack.enter_context(
            training_batches(task.source, train, size, seed, steps, prefetch, part, self.packer)
        )
        log.info(f"Compiling the step for {devices.describe()}")
        shapes = self.packer.usual if self.packer else (0,)
        trainer = patiently(functools.partial(Trainer, self.program, carry, batches, shapes))

        pace = Pace(trainer, last_step, size, len(train), self.flops_per_step)
        workdir = str(destination.workdir or "")
        diagnosis = Diagnosis(config, start.run_dir, workdir, bool(self.identity.code))
        return Loop(config, task, start, trainer, pace, evaluator, sampler, keeper, diagnosis)


def _result_at(start: Start, carry: Carry) -> dict[str, Any]:
    """Of an attempt that takes no step."""
    return {
        "workdir": start.run_dir,
        "start_step": int(carry.state.step),
        "step": int(carry.state.step),
        "train_seconds": 0.0,
        "train_flops": 0,
        "skipped_steps": int(carry.state.health.skipped),
    }
