"""A trained model, for use from Python on NumPy arrays."""

import copy
import functools
import os
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from vdm import loading
from vdm.config import keys
from vdm.config.files import ConfigLike
from vdm.data.dataset import checked_split
from vdm.errors import UserError
from vdm.evaluation import estimate
from vdm.evaluation.sampling import Sampler, joined, sample_steps
from vdm.evaluation.scoring import Scorer
from vdm.io.logs import log
from vdm.runs import adapter_files, code, frozen_models
from vdm.runs.identity import Identity
from vdm.runs.locating import find_on_process_0
from vdm.runs.models import MODEL_KEYS, Checkpoint
from vdm.runtime import devices, hosts
from vdm.tasks import build_task, find_task, keys_of
from vdm.tasks.common import adapters
from vdm.tasks.denoising.task import DenoisingTask
from vdm.tasks.likelihood import BoundTask, with_density
from vdm.tasks.shapes.base import ShapeTask, shapes_of
from vdm.tasks.shapes.features import FIRST_STAGE, SparseFlowTask, TwoStages
from vdm.tasks.shapes.structure import StructureTask
from vdm.tasks.task import SampleRequest, Task, Tree
from vdm.tasks.variational.task import VariationalTask

_INPUTS = ("label", "prompt", "image", "mask", "reference", "inputs")


def load(
    checkpoint: str | os.PathLike[str],
    config: ConfigLike | None = None,
    *,
    weights: str | None = None,
    trust_code: bool = False,
) -> "Model":
    """Opens a run, `RUN@STEP`, `RUN@best`, an export, or diffusers' or google-research/vdm's files.

    Args:
      config: A nested dict of keys to override. Or a whole config, its file or a recipe's name,
        which can't change what describes the weights. google-research/vdm's checkpoints have no
        config, and need one.
      weights: 'ema', 'raw', or another value of the key `weights`. By default the config's.
      trust_code: Let the checkpoint or a `config.json` run the user's files that it names.
    """
    found = find_on_process_0(checkpoint)
    overrides: dict[str, str | None] = {"weights": weights} if weights else {}
    resolved = loading.with_checkpoint(found, config, overrides, trust_code=trust_code)
    return Model(resolved, found, trust_code)


class Model:
    """Made by `vdm.load`. `config` is the resolved config, and `step` the checkpoint's step."""

    def __init__(
        self,
        config: ConfigDict,
        checkpoint: Checkpoint,
        trust_code: bool = False,
        workdir: str | None = None,
    ) -> None:
        self.config, self._checkpoint = config, checkpoint
        self._trust_code, self._workdir = trust_code, workdir
        frozen_models.describe(config, find_task(config.task))
        self._task = build_task(config)
        self._schema = keys_of(type(self._task))
        self._shapes = shapes = jax.eval_shape(lambda: self._task.init(jax.random.key(0)))
        self._variables, self.step = checkpoint.variables(shapes, config.weights)
        self._hashes = hashes = code.hashes(config.to_dict(), self._schema, type(self._task))
        identity = Identity(config.to_dict(), self._schema, hashes, None)
        self._changes = checkpoint.changes(identity, MODEL_KEYS)
        self._samplers: dict[Any, Sampler] = {}
        self._variants: dict[str, Model] = {}
        self._scorers: dict[tuple[int, int], Scorer] = {}

    def sample(
        self, count: int, *, steps: int | None = None, seed: int | None = None, **choices: Any
    ) -> Any:
        """Returns [count, height, width, channels] levels, measurements as the data had them, or
        for shapes a list of `Voxels`.

        Each keyword takes the place of the config's key in `sample`, such as `guidance`.
        `label` and `prompt` may be lists, and `image`, `mask` and `reference` arrays of levels.
        For a paired model, sample i is drawn for entry i of `inputs`, modulo their number.
        """
        inputs = {name: choices.pop(name) for name in _INPUTS if name in choices}
        inputs = {name: x for name, x in inputs.items() if x is not None}
        model = (self._with_sample_keys(choices) if choices else self)._drawing
        seed = self._checked("sample.seed", self.config.sample.seed if seed is None else seed)
        request = model._task.sample_brief(model._variables, None, **inputs)
        sampler = model._sampler_for(count, steps, request)
        samples = joined(sampler(model._on_devices, seed, request))
        if isinstance(self._task, ShapeTask):
            return shapes_of(samples)
        layout = self._task.source.layout
        is_ours = isinstance(self._task, DenoisingTask | VariationalTask)
        return layout.to_user(samples) if is_ours and not layout.is_picture else samples

    def bits_per_dim(
        self,
        images: ArrayLike,
        *,
        draws: int | None = None,
        seed: int = 0,
        timesteps: int | None = None,
    ) -> np.ndarray:
        """The bound for each of [n, height, width, channels] images of whole-number levels.

        Each is the mean of `draws` evenly spread times. By default those are enough to compare
        single images. `timesteps` is T, 0 for continuous time, or by default the model's.
        """
        adapters.require_none_named(self.config)
        task = with_density(self._task, "bits_per_dim")
        draws = estimate.draws_for_one(task.source.image_shape) if draws is None else draws
        draws = keys.checked("draws", keys.Key(1, "", at_least=1), draws)
        steps = task.timesteps if timesteps is None else timesteps
        steps = keys.checked("timesteps", keys.Key(0, "", at_least=0), steps)
        layout = task.source.layout
        given = np.asarray(images) if layout.is_picture else layout.from_user(images, "images")
        columns = {"images": given}
        split = checked_split("The input", columns, task.source, task.image_spec())
        plan = estimate.plan_each(np.arange(len(split)), draws)
        wanted = min(len(plan.row), self.config.training.batch_size_eval)
        if (steps, wanted) not in self._scorers:
            bound = BoundTask(task, steps)
            scorer = Scorer(self.config.training, bound, self._shapes, wanted)
            self._scorers[steps, wanted] = scorer
        seed = self._checked("training.eval_seed", seed)
        scores = self._scorers[steps, wanted](self._on_devices, split, plan, seed)
        return scores["bpd"].total.reshape(-1, draws).mean(axis=1)

    def predict_noise(
        self, z: ArrayLike, gamma: ArrayLike, conditioning: ArrayLike | None = None
    ) -> np.ndarray:
        """ε̂ for z of shape [n, height, width, channels], without dropout.

        `gamma` and `conditioning` (1 for an augmented image, and 0 by default) are each one number,
        or one for each example. For a denoising model, `conditioning` is labels or prompts.
        """
        adapters.require_none_named(self.config)
        task, z = self._task, np.asarray(z, np.float32)
        if isinstance(task, DenoisingTask):
            if task.model.grid:
                raise UserError("predict_noise isn't for task=denoising on measurements or pairs.")
            channels = task.model.space.channels
        else:
            channels = self._variational("predict_noise").source.image_shape[-1]
        axes = ("length", "height, width", "depth, height, width")[len(task.source.image_shape) - 2]
        if z.ndim != 1 + len(task.source.image_shape) or z.shape[-1] != channels:
            raise UserError(f"z is {z.shape}, but must be [n, {axes}, {channels}].")
        gamma = _per_example("gamma", gamma, len(z))
        given: Any
        if isinstance(task, DenoisingTask):
            given = task.noise_inputs(self._variables, z, conditioning)
        else:
            given = _per_example(
                "conditioning", 0 if conditioning is None else conditioning, len(z)
            )
        return np.array(self._predict_noise(self._on_one_device, z, gamma, given))

    def gamma(self, t: ArrayLike) -> np.ndarray:
        """γ = log(σ²/α²) at times in [0, 1]."""
        schedule: Any
        if isinstance(self._task, DenoisingTask):
            schedule = self._task.model.schedule
        else:
            schedule = self._variational("gamma").schedule(self._variables.params)
        return np.array(schedule(jax.numpy.asarray(t, np.float32)).gamma)

    def _sampler_for(
        self, count: int, steps: int | None, request: SampleRequest, with_steps: bool = False
    ) -> Sampler:
        count = self._checked("sample.count", count)
        if count == 0:
            raise UserError("sample.count is 0, so there is nothing to draw. Set it to 1 or more.")
        steps = self._checked("sample.steps", steps or 0) or sample_steps(self.config, self._task)
        size = request.fields["inputs"].shape[1:] if "inputs" in request.fields else ()
        if (key := (count, steps, *sorted(request.fields), size, with_steps)) not in self._samplers:
            self._samplers[key] = Sampler(
                self.config, self._task, self._shapes, count, steps, request, with_steps
            )
        return self._samplers[key]

    def _with_sample_keys(self, choices: dict[str, Any]) -> "Model":
        """Returns this model with other `sample` keys, and keeps that for its compiled code."""
        if (key := repr(sorted(choices.items()))) not in self._variants:
            variant = copy.copy(self)
            variant.__dict__["_on_devices"] = self._on_devices
            variant.config = loading.resolve(
                {"sample": choices}, stored=self.config.to_dict(), trust_code=True
            )
            variant._task, variant._samplers = build_task(variant.config), {}
            for name in ("_two_stages", "_adapted"):
                variant.__dict__.pop(name, None)
            self._variants[key] = variant
        return self._variants[key]

    def _checked(self, name: str, value: Any) -> Any:
        return keys.checked(name, self._schema[name], value)

    def _variational(self, method: str) -> VariationalTask:
        if not isinstance(self._task, VariationalTask):
            raise UserError(f"{method} is for variational models; the task is {self.config.task}.")
        return self._task

    @functools.cached_property
    def _first_stage(self) -> "Model | None":
        if not (isinstance(self._task, SparseFlowTask) and self.config.model.structure):
            return None
        found = frozen_models.beside(self.config, FIRST_STAGE, self._checkpoint, self._workdir)
        log.info(f"The first stage is {found.location}")
        return Model(loading.with_checkpoint(found, None, {}, trust_code=self._trust_code), found)

    @property
    def _drawing(self) -> "Model":
        """The model that samples: this one, with its first stage or with the config's adapters."""
        if "sample.adapter" in self._schema and self.config.sample.adapter:
            return self._adapted
        return self._two_stages if isinstance(self._task, SparseFlowTask) else self

    @functools.cached_property
    def _adapted(self) -> "Model":
        base, names = adapters.base_of(self._variables), self.config.sample.adapter
        loaded = hosts.from_process_0(
            lambda: {name: adapter_files.read(name, base, "sample.adapter")[0] for name in names}
        )
        return self._with(self._task, {adapters.LOADED: [loaded[name] for name in names]})

    def _with(self, task: Task, frozen: Tree) -> "Model":
        other = copy.copy(self)
        placed = self._on_devices
        placed = placed.replace(frozen={**placed.frozen, **devices.replicate(frozen)})
        other.__dict__["_on_devices"] = placed
        other._task, other._samplers = task, {}
        other._variables = self._variables.replace(frozen={**self._variables.frozen, **frozen})
        other._shapes = jax.eval_shape(lambda variables: variables, other._variables)
        return other

    @functools.cached_property
    def _two_stages(self) -> "Model":
        if (first := self._first_stage) is None:
            raise UserError("Sampling needs a first stage. Name it in model.structure.")
        assert isinstance(first._task, StructureTask)
        both = TwoStages(self.config, self._task.source, first._task)
        return self._with(both, {FIRST_STAGE: first._variables})

    @functools.cached_property
    def _on_devices(self) -> Any:
        return devices.replicate(self._variables)

    @functools.cached_property
    def _on_one_device(self) -> Any:
        return jax.device_put(self._variables)

    @functools.cached_property
    def _predict_noise(self) -> Any:
        return jax.jit(self._task.predict_noise)  # type: ignore[attr-defined]


def _per_example(name: str, values: ArrayLike, count: int) -> np.ndarray:
    array = np.asarray(values, np.float32).ravel()
    if len(array) not in (1, count):
        raise UserError(f"{name} has {len(array)} values for {count} examples.")
    return np.broadcast_to(array, (count,))
