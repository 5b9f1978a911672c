"""Distillation into a flow map (Boffi et al. 2025), which samples in one to four network calls.

Every schedule's z/(α + σ) is (1 − u)·x + u·ε, where u = σ/(α + σ) is the share of noise. The
student is its teacher's network, which is also told how far to jump. Its x̂ is such that one DDIM
step from u lands where the teacher's flow would be at r. That is a mean flow (Geng et al. 2025),
learned without a JVP: a jump should land where one step of the guided teacher does, followed by the
student's own jump from there.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.scipy.special import logit, ndtri
from ml_collections import ConfigDict

from vdm.config.keys import Key, checked
from vdm.config.schema import COMMON_KEYS
from vdm.data.source import Source
from vdm.diffusion import noise
from vdm.diffusion.schedules import Denoiser, Schedule, noise_denoiser, require_one_gamma, time_of
from vdm.errors import UserError
from vdm.tasks.common import adapters, sampler
from vdm.tasks.denoising.model import Predictor
from vdm.tasks.denoising.task import DenoisingTask
from vdm.tasks.task import Batch, Context, Curve, Label, Loss, Task, Variables, with_values
from vdm.tasks.variational.task import VariationalTask

KEYS = {
    "model.teacher": Key(
        "",
        "This checkpoint is [distilled](reuse.md#distillation).",
        is_checkpoint=True,
        changes_loss=True,
    ),
    "model.teacher_sample": Key(
        {},
        "The teacher samples with these `sample` keys, such as `guidance`. Its run fills them in.",
        changes_loss=True,
    ),
}
TEACHER = "teacher"  # `frozen` has its parameters. The student shares all else with it.
# These `sample` keys are the teacher's. What they do to a prediction is folded into the student.
TEACHERS_OWN = (
    *("sampler", "sampler_args", "grid", "grid_args", "guidance", "guidance_interval"),
    *("linear_guidance", "threshold", "threshold_percentile", "threshold_limit"),
)
# The teacher's step shrinks over the run, but no faster than over this many training steps. A long
# one teaches fast, and a short one errs less.
_FIRST_STEP, _LAST_STEP, _LEAST_RUN = 0.1, 0.015, 200
_LEAST_SHARE, _SMOOTHING = 0.01, 1e-5
_MOST_GAIN = 10  # from an error of ε̂ to one of x̂
_EPS, _TARGET, _CONDITION, _DROPOUT = range(10, 14)  # The uses of an example's key.

# It gives x̂ for z of [n, …], a time of [n], and the length of the jump in [0, 1].
Jumper = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class FlowMap:
    """Its levels run from 0 to 1 over the schedule's range of u, which `shift` warps."""

    schedule: Schedule
    student: Jumper
    shift: float = 1.0

    def error(
        self, teacher: Denoiser, x: jax.Array, context: Context, step: jax.Array
    ) -> jax.Array:
        """Returns how far each value of the student's x̂ is from its target."""
        # About 8% of the jumps begin at the top, and a third end at the data, as sampling's do.
        start = 1.1 * jax.nn.sigmoid(0.3 + 1.4 * ndtri(context.uniforms.clip(1e-6)))
        start = start.clip(_LEAST_SHARE, 1)
        uniforms = jax.vmap(jax.random.uniform)(noise.fold_in(context.keys, _TARGET))
        end = start * jnp.clip(1.5 * uniforms - 0.5, 0, 0.999)
        goes_on = start - step > end + _LEAST_SHARE
        middle = jnp.where(goes_on, start - step, start)

        (t, u), (later, s), r = self._at(start, x), self._at(middle, x), self._share(end, x)
        y = x + u * (noise.normal(noise.fold_in(context.keys, _EPS), x.shape[1:]) - x)
        taught = teacher(self._z(y, t), t).x
        stepped = _jumped(y, taught, u, s)
        landed = _jumped(stepped, self.student(self._z(stepped, later), later, middle - end), s, r)
        target = jnp.where(_against(goes_on, x), (u * landed - r * y) / (u - r), taught)
        return self.student(self._z(y, t), t, start - end) - jax.lax.stop_gradient(target)

    def sample(self, z: jax.Array, calls: int) -> jax.Array:
        """Returns x for z at t = 1."""
        gap = jnp.full(len(z), 1 / calls)

        def jump(left: jax.Array, y: jax.Array) -> jax.Array:
            (t, u), r = self._at(left * gap, y), self._share((left - 1) * gap, y)
            return _jumped(y, self.student(self._z(y, t), t, gap), u, r)

        alpha, sigma, _ = self.schedule(jnp.ones(()))
        return jax.lax.fori_loop(0, calls, lambda i, y: jump(calls - i, y), z / (alpha + sigma))

    def _share(self, level: jax.Array, like: jax.Array) -> jax.Array:
        alpha, sigma, _ = self.schedule(jnp.ones(()))
        warped = self.shift * level / (1 + (self.shift - 1) * level)
        return _against(sigma / (alpha + sigma) * warped.clip(0, 1), like)

    def _at(self, level: jax.Array, like: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the schedule's time, and u."""
        share = self._share(level, like)
        return time_of(self.schedule, 2 * logit(share.ravel())), share

    def _z(self, y: jax.Array, t: jax.Array) -> jax.Array:
        alpha, sigma, _ = self.schedule(t).against(y)
        return (alpha + sigma) * y


def _jumped(y: jax.Array, x: jax.Array, u: jax.Array, r: jax.Array) -> jax.Array:
    return x + r / u * (y - x)


def _against(each: jax.Array, examples: jax.Array) -> jax.Array:
    return each.reshape(-1, *[1] * (examples.ndim - 1))


class Models(NamedTuple):
    """A batch's clean examples, and both models with its conditions."""

    x: jax.Array
    is_known: jax.Array
    teacher: Denoiser
    student: FlowMap


class Student(Task):
    """What a student adds to its teacher's task, which is `teachers_kind`."""

    teachers_kind: ClassVar[Any]
    loss_name, loss_is_bound, sizing = "loss", False, None
    evaluated_loss, gradient = Task.evaluated_loss, Task.gradient

    def __init__(self, config: ConfigDict, source: Source) -> None:
        _check(config, self.keys)
        super().__init__(config, source)
        self.lacks_density = "a student"
        self.teacher = self.teacher_with({})

    def teacher_with(self, sample: Mapping[str, Any]) -> Any:
        """Returns the teacher's task, with those of its `sample` keys changed."""
        sample = self.config.model.teacher_sample.to_dict() | sample
        values = {f"sample.{name}": value for name, value in sample.items()}
        return self.teachers_kind(with_values(self.config, values), self.source)

    def teachers_variables(self, variables: Variables) -> Variables:
        frozen = dict(variables.frozen)
        return Variables(frozen.pop(TEACHER), frozen, variables.stats)

    @abc.abstractmethod
    def models_for(self, variables: Variables, batch: Batch, context: Context) -> Models: ...

    def init(self, key: jax.Array) -> Variables:
        own = self.teachers_kind.init(self, key)
        teacher = jax.eval_shape(self.teacher.init, key).params
        return own.replace(frozen={**own.frozen, TEACHER: jax.tree.map(jnp.zeros_like, teacher)})

    def prepare(self, variables: Variables, train: Any) -> Variables:
        params = flatten_dict(variables.params) | flatten_dict(variables.frozen[TEACHER])
        return variables.replace(params=unflatten_dict(params))

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        """It is the root of each example's mean square, so that no hard jump drowns the others."""
        x, is_known, teacher, student = self.models_for(variables, batch, context)
        done = jnp.minimum(context.step / max(self.config.training.num_steps_train, _LEAST_RUN), 1)
        step = _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** done
        squares = jnp.where(is_known, student.error(teacher, x, context, step), 0) ** 2
        mean, weight = (y.reshape(len(x), -1).mean(axis=1) for y in (squares, is_known))
        return Loss(weight * jnp.sqrt(mean / weight.clip(1e-9) + _SMOOTHING), weight)

    def default_sample_steps(self) -> int:
        return 2

    def describe_evaluation(self) -> dict[str, Any]:
        return {}

    def curves(self, variables: Variables, metrics: Mapping[str, Any]) -> dict[str, Curve]:
        return {}


class DenoisingStudent(Student, DenoisingTask):  # type: ignore[misc]
    keys = DenoisingTask.keys | KEYS
    teachers_kind = DenoisingTask

    def extra_conditions(self, z: jax.Array) -> Batch:
        return {"jump": jnp.zeros(len(z))}

    def init(self, key: jax.Array) -> Variables:
        own = super().init(key)
        if flatten_dict(own.params).keys() == flatten_dict(own.frozen[TEACHER]).keys():
            raise UserError(
                f'To be distilled, {self.config.model.network} must read condition["jump"], with '
                "a layer that it has only when it is given that."
            )
        return own

    def models_for(self, variables: Variables, batch: Batch, context: Context) -> Models:
        # The teacher samples without augmentation, and so the student learns without it.
        x, predict, is_known = self.inputs(variables, batch, context.replace(training=False))
        if context.training:
            dropping = noise.fold_in(context.keys, _CONDITION)
            predict = dataclasses.replace(
                predict,
                condition=self.conditions.of_batch(variables.stats, batch, dropping),
                training=context.replace(keys=noise.fold_in(context.keys, _DROPOUT)),
            )
        own = (self.teachers_variables(variables), predict.condition, len(x), predict.grid)
        return Models(x, is_known, self.teacher._sampling.denoiser(*own), self._flow_map(predict))

    def generate(self, predict: Any, z: jax.Array, times: jax.Array, keys: jax.Array) -> jax.Array:
        return self._flow_map(predict).sample(z, len(times) - 1)

    def _flow_map(self, predict: Predictor) -> FlowMap:
        schedule, model = self.model.schedule, self.config.model

        def student(z: jax.Array, t: jax.Array, jump: jax.Array) -> jax.Array:
            x, (alpha, sigma, _) = predict.denoise(z, t, jump=jump).x, schedule(t).against(z)
            # Near pure noise, ε̂ says too little of x for a long jump to be learned through it.
            return (
                x * jnp.minimum(_MOST_GAIN * alpha / sigma, 1) if model.prediction == "eps" else x
            )

        return FlowMap(schedule, student, model.shift)


class VariationalStudent(Student, VariationalTask):  # type: ignore[misc]
    """Minus the jump is the network's `conditioning`, and the schedule stays the teacher's."""

    keys = VariationalTask.keys | KEYS
    teachers_kind = VariationalTask

    def label(self, path: tuple[str, ...]) -> Label:
        return dataclasses.replace(super().label(path), trained=path[0] != "gamma")

    def models_for(self, variables: Variables, batch: Batch, context: Context) -> Models:
        x = self._levels.values(batch["images"])
        teacher = self.teacher.denoiser(self.teachers_variables(variables), {})
        return Models(x, jnp.ones(x.shape, bool), teacher, self._flow_map(variables, context))

    def sample(self, variables: Variables, keys: jax.Array, steps: int, **asked: Any) -> jax.Array:
        if "image" in asked:
            raise UserError("A student samples in its own way, from no image.")
        z = sampler.starting_noise(keys, self.source.image_shape, asked)
        levels = self._levels.most_likely(self.generate(variables, z, steps))
        return levels.astype(self.example_spec()["images"].dtype)

    def generate(self, variables: Variables, z: jax.Array, steps: int) -> jax.Array:
        return self._flow_map(variables, None).sample(z, steps)

    def _flow_map(self, variables: Variables, context: Context | None) -> FlowMap:
        schedule = self.schedule(variables.frozen[TEACHER])
        require_one_gamma(schedule, "Distillation")

        def student(z: jax.Array, t: jax.Array, jump: jax.Array) -> jax.Array:
            def predict_noise(z: jax.Array, gamma: jax.Array) -> jax.Array:
                return self.predictor(variables, z, gamma, -jump, context)

            return noise_denoiser(predict_noise, schedule)(z, t).x

        return FlowMap(schedule, student)


def _check(config: ConfigDict, own: Mapping[str, Key]) -> None:
    schema, teachers = {**COMMON_KEYS, **own}, config.model.teacher_sample.to_dict()
    if not config.model.teacher:
        raise UserError("Name the model to distil, as in --config.model.teacher=RUN.")
    if adapters.is_in(config.to_dict()) or config.training.init_from:
        raise UserError(
            "A student learns from its teacher alone, and takes no adapter and no "
            "training.init_from. Adapt or fine-tune the teacher, and then distil that."
        )
    names = [name for name in TEACHERS_OWN if f"sample.{name}" in schema]
    for name in names:
        key, value = schema[f"sample.{name}"], config.to_dict()["sample"][name]
        if value != key.default:
            raise UserError(
                f"A student has no sample.{name}, since it has learned its teacher's. Distil with "
                f"model.teacher_sample.{name}."
            )
    for name, value in teachers.items():
        checked("model.teacher_sample", Key("", "", choices=("steps", *names)), name)
        checked(f"model.teacher_sample.{name}", schema[f"sample.{name}"], value)
