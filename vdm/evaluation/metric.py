"""The user's own metric of samples."""

import numbers
from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.data.dataset import Split
from vdm.errors import UserError
from vdm.evaluation.sampling import Sampler, joined, sample_steps
from vdm.tasks.task import Task, Variables, request_like


class Metric:
    """The user's own metric of samples.

    Sample i is asked for the conditions of example i.
    """

    def __init__(self, config: ConfigDict, task: Task, shapes: Variables, split: Split) -> None:
        settings, self._seed = config.metric, config.sample.seed
        function = plugins.find("metric.function", settings.function, {})
        self._function = plugins.bind(function, "metric.args", settings.args.to_dict())
        self._file, self._name = plugins.split(settings.function)
        self._examples = split.shuffled(settings.count)
        steps, request = sample_steps(config, task), request_like(task, self._examples)
        self._sampler = Sampler(config, task, shapes, settings.count, steps, request)

    def __call__(self, variables: Variables) -> dict[str, float]:
        samples = joined(self._sampler(variables, self._seed))
        examples = {name: self._examples.column(name)[:] for name in self._examples.columns}
        try:
            found = self._function(samples, examples)
        except Exception as error:
            raise plugins.failure_in(self._file, error) from error
        named = found if isinstance(found, Mapping) else {self._name: found}
        if not all(isinstance(np.asarray(x)[()], numbers.Real) for x in named.values()):
            raise UserError(f"{self._name} must return a number, or a dict of numbers by name.")
        return {name: float(value) for name, value in named.items()}
