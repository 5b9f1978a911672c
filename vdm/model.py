"""A trained model, for use from Python on NumPy arrays."""

import copy
import functools
import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from vdm.config import keys, plugins
from vdm.config.files import ConfigLike
from vdm.data.dataset import Split, check_levels, checked_split
from vdm.data.layout import channels_last
from vdm.data.source import Source
from vdm.data.windows import WholePictures
from vdm.diffusion.samplers import DETERMINISTIC
from vdm.diffusion.schedules import Denoiser, Schedule
from vdm.errors import UserError
from vdm.evaluation import by_example, estimate
from vdm.evaluation.base import Forecaster
from vdm.evaluation.sampling import Sampler, joined, sample_steps
from vdm.io.logs import log
from vdm.plan import frozen_models
from vdm.plan.configs import Request, read_config, with_checkpoint
from vdm.plan.setup import Builder
from vdm.runs import adapter_files, ancestry, code
from vdm.runs.identity import Identity
from vdm.runs.locating import find_on_process_0
from vdm.runs.models import MODEL_KEYS, Checkpoint
from vdm.runtime import devices
from vdm.tasks import find_task, protocols
from vdm.tasks.common import adapters
from vdm.tasks.likelihood import BoundTask
from vdm.tasks.protocols import Gaussian, Staged, with_density
from vdm.tasks.task import SampleRequest, Task, Tree

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from vdm.evaluation.forecasts import Forecasts

_INPUTS = ("label", "prompt", "image", "mask", "reference", "inputs")
_OF_ANY_SIZE = ("inputs", "noise", "draws")
_SETS = 8


class Scores(NamedTuple):
    """Each image's bound, [n], its Monte Carlo error, [n], and where its bits are, [n, …]."""

    bits_per_dim: np.ndarray
    stderr: np.ndarray
    bits_per_pixel: np.ndarray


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
    resolved = with_checkpoint(found, config, overrides, trust_code=trust_code)
    return Model(resolved, found, trust_code)


class Model:
    """A trained model, as `vdm.load` returns it.

    `config` is the resolved config, which is frozen, and `step` the checkpoint's step.
    """

    def __init__(
        self,
        config: ConfigDict,
        checkpoint: Checkpoint,
        trust_code: bool = False,
        workdir: str | None = None,
    ) -> None:
        self._checkpoint, self._trust_code, self._workdir = checkpoint, trust_code, workdir
        request = Request(config, find_task(config.task), trust_code=trust_code)
        self._schema, self._builder = request.schema, Builder(request)
        setup = self._builder.setup(request.values)
        self.config = config = setup.whole_config
        self._task = setup.task
        self._shapes = shapes = jax.eval_shape(lambda: self._task.init(jax.random.key(0)))
        self._variables, self.step = checkpoint.variables(shapes, config.weights)
        self._hashes = hashes = code.hashes(config.to_dict(), self._schema, type(self._task))
        identity = Identity(config.to_dict(), self._schema, hashes, None)
        self._changes = checkpoint.changes(identity, MODEL_KEYS)
        self._samplers: dict[Any, Sampler] = {}
        self._variants: dict[str, Model] = {}
        self._scorers: dict[tuple[int, int, bool], estimate.Scorer] = {}

    def sample(
        self,
        count: int,
        *,
        steps: int | None = None,
        seed: int | None = None,
        noise: ArrayLike | None = None,
        **choices: Any,
    ) -> Any:
        """Returns [count, height, width, channels] levels, measurements as the data had them, or
        for shapes a list of `Voxels`.

        Each keyword takes the place of the config's key in `sample`, such as `guidance`.
        `label` and `prompt` may be lists, and `image`, `mask` and `reference` arrays of levels.
        For a paired model, sample i is drawn for entry i of `inputs`, modulo their number.

        `noise` is standard normal, in the shape of the samples or of their latents. With it, a
        stochastic sampler in the config gives way to `ddim`.
        """
        given = {}
        if noise is not None:
            choices, z = self._deterministic("noise", choices), np.asarray(noise, np.float32)
            if z.shape[:1] != (count,):
                raise UserError(
                    f"noise is {z.shape}, but must have a row for each of {count} samples."
                )
            given["noise"] = channels_last(z, self._task.source.layout.channel_axis, 1)
        samples = self._drawn("sample", count, steps, seed, given, choices)
        return protocols.sampling(self._task).to_user(samples)

    def forecast(
        self,
        table: "pd.DataFrame | str | os.PathLike[str]",
        *,
        draws: int | None = None,
        seed: int | None = None,
    ) -> "xr.DataArray":
        """Returns futures of a table like the training file, over `draw`, `time` and `column`, and
        over `id` if it has ids.

        Its last rows whose targets are empty are the future. Without any, `data.horizon` steps are.
        """
        return self._forecasts(table, draws, seed).future()

    def fill(
        self,
        table: "pd.DataFrame | str | os.PathLike[str]",
        *,
        draws: int | None = None,
        seed: int | None = None,
    ) -> "xr.DataArray":
        """Returns draws like `forecast`'s for the rows that have a gap, given the values on both
        sides. The values that such a row has stay as they are."""
        return self._forecasts(table, draws, seed).gaps()

    def invert(
        self, examples: ArrayLike, *, steps: int | None = None, **choices: Any
    ) -> np.ndarray:
        """Returns the `noise` from which `sample` draws these examples, with the same keywords.

        It takes seven times as long as sampling.
        """
        layout, choices = self._task.source.layout, self._deterministic("invert", choices)
        sample = self.config.sample.to_dict() | choices
        if hasattr(self._task, "generate") or not _is_deterministic(sample):
            raise UserError(
                f"invert needs one of the samplers {', '.join(DETERMINISTIC)}, without an eta."
            )
        given = {"given": layout.from_user(examples, "examples")}
        return layout.in_user_order(
            self._drawn("invert", len(given["given"]), steps, 0, given, choices)
        )

    def bits_per_dim(
        self,
        images: ArrayLike,
        *,
        draws: int | None = None,
        seed: int = 0,
        timesteps: int | None = None,
    ) -> np.ndarray:
        """Returns the bound for each of [n, height, width, channels] images of whole-number levels.

        Each is the mean of `draws` evenly spread times. By default those are enough to compare
        single images. `timesteps` is T, 0 for continuous time, or by default the model's.
        Pictures of another size than the model's are scored whole, and a list may mix sizes.
        """
        split, score = self._to_score("bits_per_dim", images), self._scoring(seed, timesteps, False)
        return by_example.bounds(score, split, np.arange(len(split)), self._draws(draws), 1).means

    def score(
        self,
        images: ArrayLike,
        *,
        draws: int | None = None,
        seed: int = 0,
        timesteps: int | None = None,
    ) -> Scores:
        """Returns each image's `bits_per_dim`, with its `stderr` and a map of `bits_per_pixel`.

        The draws are made in eight independent sets, whose spread gives the error.
        """
        split, each = self._to_score("score", images), math.ceil(self._draws(draws) / _SETS)
        score, rows = self._scoring(seed, timesteps, with_map=True), np.arange(len(split))
        found = by_example.bounds(score, split, rows, each, _SETS, with_maps=True)
        return Scores(found.means, found.errors, found.maps)

    def predict_noise(self, z: Any, gamma: Any, conditioning: Any = None) -> Any:
        """Returns ε̂ for z of shape [n, height, width, channels], without dropout.

        `gamma` and `conditioning` (1 for an augmented image, and 0 by default) are each one number,
        or one for each example. For a denoising model, `conditioning` is labels or prompts.
        A variational model with a schedule for each value also takes γ in z's shape.
        Given a JAX array it is a JAX function, and given NumPy arrays it returns one.
        """
        asked, is_jax = self._asked("predict_noise", conditioning), _has_jax(z, gamma, conditioning)
        z, shape = jnp.asarray(z, jnp.float32), self._layout.shape
        channels = getattr(self._task, "latent_channels", shape[-1])
        axes = ("length", "height, width", "depth, height, width")[len(shape) - 2]
        if z.ndim != 1 + len(shape) or z.shape[-1] != channels:
            raise UserError(f"z is {z.shape}, but must be [n, {axes}, {channels}].")
        gamma = jnp.asarray(gamma)
        is_for_each_value = gamma.ndim == z.ndim and gamma.size > len(gamma)
        gamma = _per_example("gamma", gamma, len(z), gamma.shape[1:] if is_for_each_value else ())
        given = {n: _per_example("conditioning", x, len(z), x.shape[1:]) for n, x in asked.items()}
        eps = self._predict_noise(self._on_one_device, z, gamma.astype(jnp.float32), given)
        return eps if is_jax else np.array(eps)

    def denoiser(self, conditioning: Any = None) -> Denoiser:
        """Returns the model as a denoiser for `vdm.diffusion`, whose schedule is `schedule`."""
        asked = self._asked("denoiser", conditioning)
        return self._gaussian("denoiser").denoiser(self._on_one_device, asked)

    @property
    def schedule(self) -> Schedule:
        return self._gaussian("A schedule").schedule(adapters.base_of(self._variables))

    def gamma(self, t: Any) -> Any:
        """Returns γ = log(σ²/α²) at times in [0, 1], as a JAX array if they are one."""
        gamma = self.schedule(jnp.asarray(t, jnp.float32)).gamma
        return gamma if _has_jax(t) else np.array(gamma)

    @property
    def _layout(self) -> Any:
        return self._task.source.layout

    def _drawn(
        self,
        method: str,
        count: int,
        steps: int | None,
        seed: int | None,
        given: dict[str, np.ndarray],
        choices: dict[str, Any],
    ) -> Any:
        inputs = {name: x for name, x in choices.items() if name in _INPUTS and x is not None}
        settings = {name: x for name, x in choices.items() if name not in _INPUTS}
        model = (self._with_sample_keys(settings) if settings else self)._drawing
        seed = self._checked("sample.seed", self.config.sample.seed if seed is None else seed)
        request = protocols.sampling(model._task).sample_brief(model._variables, None, **inputs)
        request |= SampleRequest(given)
        sampler = model._sampler_for(count, steps, request, method)
        return joined(sampler(model._on_devices, seed, request))

    def _forecasts(self, table: Any, draws: int | None, seed: int | None) -> "Forecasts":
        from vdm.evaluation.forecasts import Forecasts  # pandas and xarray are slow to import.

        task: Any = self._task
        if not isinstance(self._task, Forecaster):
            raise UserError(
                f"Only a model of --config=forecast takes a table. This one's task is "
                f"{self.config.task}."
            )
        sample = self.config.sample
        draws = self._checked("sample.draws", sample.draws if draws is None else draws)
        seed = self._checked("sample.seed", sample.seed if seed is None else seed)

        def draw(request: SampleRequest) -> np.ndarray:
            sampler = self._sampler_for(len(request.fields["draws"]), None, request)
            return joined(sampler(self._on_devices, seed, request))

        return Forecasts(task, table, draws, draw)

    def _deterministic(self, what: str, choices: dict[str, Any]) -> dict[str, Any]:
        """Returns the choices with `ddim`, unless they or the config have a sampler that suits."""
        task, sample = self._gaussian(what), self.config.sample.to_dict()
        if hasattr(task, "generate") or "sampler" in choices:
            return choices
        is_fit = _is_deterministic(sample)
        return choices if is_fit else {"sampler": "ddim", "sampler_args": {}} | choices

    def _to_score(self, what: str, images: ArrayLike) -> Split:
        adapters.require_none_named(self.config)
        task, layout = with_density(self._task, what), self._layout
        if layout.is_picture and (pictures := _of_other_sizes(images, task.source)):
            whole = WholePictures.of(pictures, layout.shape, layout.levels)
            columns: Any = whole.columns(np.arange(len(pictures)))
        else:
            given = np.asarray(images) if layout.is_picture else layout.from_user(images, "images")
            columns = {"images": given}
        return checked_split("The input", columns, task.source, task.image_spec())

    def _draws(self, draws: int | None) -> int:
        draws = estimate.draws_for_one(self._layout.shape) if draws is None else draws
        return keys.checked("draws", keys.Key(1, "", at_least=1), draws)

    def _scoring(self, seed: int, timesteps: int | None, with_map: bool) -> Callable[..., Any]:
        task, training = with_density(self._task, "Scoring"), self.config.training
        steps = task.timesteps if timesteps is None else timesteps
        steps = keys.checked("timesteps", keys.Key(0, "", at_least=0), steps)
        seed = self._checked("training.eval_seed", seed)

        def score(split: Split, plan: estimate.Draws) -> Any:
            wanted = min(len(plan.row), training.batch_size_eval)
            if (key := (steps, wanted, with_map)) not in self._scorers:
                bound = BoundTask(task, steps, with_map)
                self._scorers[key] = estimate.Scorer(training, bound, self._shapes, wanted)
            return self._scorers[key](self._on_devices, split, plan, seed)

        return score

    def _asked(self, what: str, conditioning: Any) -> Any:
        adapters.require_none_named(self.config)
        return self._gaussian(what).conditions_for(self._variables, conditioning)

    def _sampler_for(
        self, count: int, steps: int | None, request: SampleRequest, method: str = "sample"
    ) -> Sampler:
        count = self._checked("sample.count", count)
        if count == 0:
            raise UserError("sample.count is 0, so there is nothing to draw. Set it to 1 or more.")
        steps = self._checked("sample.steps", steps or 0) or sample_steps(self.config, self._task)
        sizes = [x.shape[1:] for name, x in request.fields.items() if name in _OF_ANY_SIZE]
        if (key := (count, steps, *sorted(request.fields), *sizes, method)) not in self._samplers:
            self._samplers[key] = Sampler(
                self.config, self._task, self._shapes, count, steps, request, method
            )
        return self._samplers[key]

    def _with_sample_keys(self, choices: dict[str, Any]) -> "Model":
        """Returns this model with other `sample` keys, and keeps that for its compiled code."""
        if (key := repr(sorted(choices.items()))) not in self._variants:
            variant = copy.copy(self)
            variant.__dict__["_on_devices"] = self._on_devices
            changed = read_config(
                {"sample": choices}, stored=self.config.to_dict(), trust_code=True
            )
            setup = self._builder.setup(keys.flatten(changed.to_dict(), self._schema))
            variant.config, variant._task, variant._samplers = setup.whole_config, setup.task, {}
            for name in ("_two_stages", "_adapted"):
                variant.__dict__.pop(name, None)
            self._variants[key] = variant
        return self._variants[key]

    def _checked(self, name: str, value: Any) -> Any:
        return keys.checked(name, self._schema[name], value)

    def _gaussian(self, what: str) -> Gaussian:
        if not isinstance(self._task, Gaussian):
            raise UserError(
                f"{what} is for variational models and denoising models, and the task is "
                f"{self.config.task}."
            )
        return self._task

    def _trained_on(self) -> np.ndarray:
        """Returns the training record of `data.held_out`."""
        spec = protocols.raw_spec(self._task)
        return ancestry.training_record(self._checkpoint, self.config.data, spec)

    @functools.cached_property
    def _first_stage(self) -> "Model | None":
        if not isinstance(self._task, Staged):
            return None
        if not self.config.model[part := self._task.linked_parts[0]]:
            return None
        found = frozen_models.beside(self.config, part, self._checkpoint, self._workdir)
        log.info(f"The first stage is {found.location}")
        return Model(with_checkpoint(found, None, {}, trust_code=self._trust_code), found)

    @property
    def _drawing(self) -> "Model":
        """The model that samples: this one, with its first stage or with the config's adapters."""
        model = self._adapted if self.config.sample.adapter else self
        return model._two_stages if isinstance(self._task, Staged) else model

    @functools.cached_property
    def _adapted(self) -> "Model":
        return self._with(self._task, adapter_files.for_sampling(self.config, self._variables))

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
        assert isinstance(self._task, Staged)
        (part,) = self._task.linked_parts
        if (first := self._first_stage) is None:
            raise UserError(f"Sampling needs a first stage. Name it in model.{part}.")
        return self._with(self._task.after(first._task), {part: first._variables})

    @functools.cached_property
    def _on_devices(self) -> Any:
        return devices.replicate(self._variables)

    @functools.cached_property
    def _on_one_device(self) -> Any:
        with jax.ensure_compile_time_eval():  # The first call may be traced.
            return jax.device_put(self._variables)

    @functools.cached_property
    def _predict_noise(self) -> Any:
        return jax.jit(self._gaussian("predict_noise").predict_noise)


def _of_other_sizes(images: Any, source: Source) -> list[np.ndarray]:
    """Returns the pictures if they are to be scored in windows, and otherwise none."""
    shape = tuple(source.image_shape)
    pictures = list(map(np.asarray, images if isinstance(images, list) else np.atleast_1d(images)))
    if not source.has_whole_pictures and all(x.shape == shape for x in pictures):
        return []
    for picture in pictures:
        if picture.shape[2:] != shape[2:] or not picture.size:
            raise UserError(
                f"The input has a picture of shape {picture.shape}, but the model takes a list or "
                f"an array of pictures of (height, width, {shape[2]})."
            )
        check_levels("The input", picture, source.levels)
    return pictures


def _is_deterministic(sample: dict[str, Any]) -> bool:
    """A sampler of the user's is taken at its word."""
    is_ours = sample["sampler"] in DETERMINISTIC and not sample["sampler_args"].get("eta")
    return is_ours or plugins.is_user_code(sample["sampler"])


def _has_jax(*arrays: Any) -> bool:
    return any(isinstance(x, jax.Array) for x in arrays)


def _per_example(name: str, values: Any, count: int, shape: tuple[int, ...] = ()) -> jax.Array:
    array = jnp.asarray(values).reshape(-1, *shape)
    if len(array) not in (1, count):
        raise UserError(f"{name} has {len(array)} values for {count} examples.")
    return jnp.broadcast_to(array, (count, *shape))
