"""Sets a student's figures of samples beside its teacher's: at its best, and in as many calls."""

from typing import Any

from vdm.evaluation.base import Evaluation, SampleEvaluator, Setup, Student
from vdm.evaluation.sampling import SharedSampler, network_calls, sample_steps
from vdm.tasks.task import Variables


class TeacherFigures:
    """They wait for the end of a run, since the teacher is slow and doesn't change."""

    def __init__(self, setup: Setup, kinds: list[type[SampleEvaluator]]) -> None:
        assert isinstance(setup.task, Student)
        self._setup, self._student, self._kinds = setup, setup.task, kinds

    def add_to(self, found: Evaluation, variables: Variables) -> None:
        if not (found.train_flops and self._kinds):
            return
        student, calls = self._student, sample_steps(self._setup.config, self._setup.task)
        each = 1 + (student.teacher_with({}).config.sample.get("guidance", 1) != 1)
        equal = {"steps": max(calls // each, 1), "sampler": "ddim", "sampler_args": {}}
        found.subject["network_calls"] = calls
        for name, sample in (("teacher", {}), ("equal_teacher", equal)):
            task: Any = student.teacher_with(sample)
            shapes = student.teachers_variables(self._setup.shapes)
            sampler = SharedSampler(task.config, task, shapes)
            setup = self._setup._replace(
                config=task.config, task=task, shapes=shapes, sampler=sampler
            )
            theirs = Evaluation()
            for kind in self._kinds:
                kind(setup).add_to(theirs, student.teachers_variables(variables))
            found.subject[f"{name}_calls"] = network_calls(task.config, task)
            for figure, value in theirs.scalars.items():
                if figure.startswith("eval_"):
                    found.add({figure.removeprefix("eval_"): value}, f"baseline_{name}")
