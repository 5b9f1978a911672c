"""A sampler that needs only JAX: the way from noise to finished samples, as StableHLO."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

from vdm.data.layout import channels_last
from vdm.errors import UserError
from vdm.evaluation.sampling import sample_keys, sample_steps
from vdm.model import Model
from vdm.nets import kernels
from vdm.runs import checkpoints
from vdm.tasks.task import SampleRequest, Variables

FILE = "sampler.bin"
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_PIECE = 32
_MOST_BYTES = 2**31 - 2**24  # A flatbuffer holds 2 GiB, and the program needs some of that.
# What a caller gives after the noise, in this order.
_ARGUMENTS = {
    "labels": "Each sample's class, from 0 to {last_class}. {classes} is no class.",
    "text": "The last hidden states of `{text_encoder}` for each prompt, with zeros for padding.",
    "reference": "The tokens of `{image_encoder}` for a picture of {image_encoder_size} pixels.",
    "inputs": "Each sample's input, as the training data had them. Any gaps must be like theirs.",
}
_CARD = """\
# A sampler in StableHLO

vdm has exported this model of {data}. `{file}` has its `{weights}` weights at step
{step:,}, and draws samples in {steps} steps{sampler}. It runs on a CPU, a GPU or a TPU, at any
batch size, and needs only `pip install "jax>={version}" flatbuffers`.

```python
import pathlib

import jax

sampler = jax.export.deserialize(bytearray(pathlib.Path("{file}").read_bytes()))
noise = jax.random.normal(jax.random.key(0), {noise})
{stand_ins}samples = jax.jit(sampler.call)({names})
```

{arrays}

## Figures

{figures}

The licence of the data, and of any model that this one started from, may bind it too.
"""


def files(model: Model) -> dict[str, bytes]:
    """Returns the model card and the sampler, by their names."""
    choices = model._deterministic("export.format=stablehlo", {})
    model = model._with_sample_keys(choices) if choices else model
    if sum(x.nbytes for x in jax.tree.leaves(model._variables)) > _MOST_BYTES:
        raise UserError("A file of jax.export holds 2 GB, and this model is larger.")
    function, one = _sampler(model)
    (count,) = jax.export.symbolic_shape("n")
    batch = (jax.ShapeDtypeStruct((count, *x.shape), x.dtype) for x in one.values())
    exported = jax.export.export(jax.jit(function), platforms=PLATFORMS)(*batch)
    card = _card(model, list(one), exported)
    return {"README.md": card.encode(), FILE: bytes(exported.serialize())}


def _sampler(model: Model) -> tuple[Callable[..., jax.Array], dict[str, jax.ShapeDtypeStruct]]:
    """Returns `Model.sample` as a JAX function, and one sample's arguments by name."""
    task: Any = model._task
    stats, layout, inputs = model._variables.stats, task.source.layout, task.source.input_layout
    given, fixed = _fields(model)
    steps = sample_steps(model.config, task)

    def sample_one(variables: Variables, key: jax.Array, asked: Mapping[str, jax.Array]) -> Any:
        """The tasks count examples with `len`, which a symbolic batch doesn't have."""
        return task.sample(variables, key[None], steps, **{n: x[None] for n, x in asked.items()})[0]

    def on_a_cpu(*arguments: Any) -> jax.Array:
        with kernels.traced_for("cpu"):
            return _in_pieces(jax.vmap(sample_one, (None, 0, 0)), *arguments)

    def elsewhere(*arguments: Any) -> jax.Array:
        with kernels.traced_for("plain"):
            return jax.vmap(sample_one, (None, 0, 0))(*arguments)

    def sample(noise: jax.Array, *conditions: Any) -> jax.Array:
        own, numbers = dict(zip(given, conditions, strict=True)), jnp.arange(noise.shape[0])
        own["noise"] = channels_last(noise, layout.channel_axis, 1)
        if inputs:
            own["inputs"] = channels_last(own["inputs"], inputs.channel_axis, 1)
        asked = {name: jnp.asarray(x)[numbers % len(x)] for name, x in fixed.items()}
        drawn = jax.lax.platform_dependent(
            jax.tree.map(jnp.asarray, model._variables),
            sample_keys(model.config.sample.seed, numbers),
            asked | task.standardised(stats, own),
            cpu=on_a_cpu,
            default=elsewhere,
        )
        with warnings.catch_warnings():  # The card gives the type that 64 bits have become.
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            return task.to_user(task.in_units(stats, drawn, own))

    shape = task.noise_shape(given) if hasattr(task, "noise_shape") else layout.shape
    one = {"noise": jax.ShapeDtypeStruct(shape, np.float32), **given}
    for name, own in (("noise", layout), ("inputs", inputs)):
        if own:
            one[name] = jax.eval_shape(lambda x, own=own: own.in_user_order(x[None])[0], one[name])
    return sample, one


def _in_pieces(function: Callable[..., jax.Array], shared: Any, *each: Any) -> jax.Array:
    """A few samples at a time stay in the processor's cache. The last piece may overlap."""
    count = each[0].shape[0]
    size = jax.core.min_dim(count, _PIECE)

    def piece(start: Any) -> jax.Array:
        own = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), each)
        return function(shared, *own)

    def add(i: jax.Array, whole: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(whole, piece(i * _PIECE), i * _PIECE, 0)

    like, pieces = jax.eval_shape(piece, 0), (count + _PIECE - 1) // _PIECE
    return jax.lax.fori_loop(0, pieces, add, jnp.zeros((count, *like.shape[1:]), like.dtype))


def _fields(model: Model) -> tuple[dict[str, jax.ShapeDtypeStruct], Mapping[str, np.ndarray]]:
    """Returns the fields that a caller gives for one sample, and those that the config fixes."""
    task: Any = model._task
    source, spec, request = task.source, task.example_spec(), SampleRequest()
    sample = model.config.sample
    has_example, edits = sample.get("image"), sample.get("mask") or sample.get("strength", 1) < 1
    if source.layout.domain and source.input_layout and not has_example:
        raise UserError(
            "This model knows the grid that it was trained on, so its sampler is for one part of "
            "that. Name an input of that size and place in sample.image."
        )
    if has_example or edits or source.layout.domain:  # The task refuses an edit of no picture.
        request = task.sample_brief(model._variables, None)
    given = {
        name: jax.ShapeDtypeStruct(spec[name].shape, np.int32 if name == "labels" else np.float32)
        for name in _ARGUMENTS
        if name in spec
    }
    if inputs := source.input_layout:
        shape = request.fields["inputs"].shape[1:] if has_example else inputs.shape
        dtype = inputs.column_dtype if inputs.is_picture else np.float32
        given["inputs"] = jax.ShapeDtypeStruct(shape, dtype)
        if len(np.unique(request.fields.get("start", [0]), axis=0)) > 1:
            raise UserError("The inputs in sample.image lie at several places. Name just one.")
    count = 1 if inputs else int(np.lcm.reduce([1, *map(len, request.fields.values())]))
    asked = task.standardised(model._variables.stats, request.arrays(np.arange(count)))
    return given, {name: x for name, x in asked.items() if name not in given}


def _card(model: Model, names: list[str], exported: jax.export.Exported) -> str:
    config, keys = model.config, model.config.model.to_dict()
    shapes = {name: (4, *x.shape[1:]) for name, x in zip(names, exported.in_avals, strict=True)}
    keys["last_class"] = keys.get("classes", 0) - 1
    meanings = [_ARGUMENTS.get(name, "Standard normal noise.").format(**keys) for name in names]
    arrays = zip(
        (f"`{name}`" for name in (*names, "samples")),
        (x.str_short() for x in (*exported.in_avals, *exported.out_avals)),
        (*meanings, "The result, in the data's own units."),
        strict=True,
    )
    stand_ins = (
        f'{name} = jax.numpy.zeros({shapes[name]}, "{x.dtype}")  # Put your own here.\n'
        for name, x in zip(names[1:], exported.in_avals[1:], strict=True)
    )
    return _CARD.format(
        data=model._task.source.description,
        file=FILE,
        weights=config.weights,
        step=model.step,
        steps=sample_steps(config, model._task),
        sampler="" if hasattr(model._task, "generate") else f" of `{config.sample.sampler}`",
        version=jax.__version__,
        noise=shapes["noise"],
        stand_ins="".join(stand_ins),
        names=", ".join(names),
        arrays=tabulate(arrays, ("array", "type and shape", "what it is"), "github"),
        figures=_figures(model),
    )


def _figures(model: Model) -> str:
    step_dir = model._checkpoint.step_dir
    reports = checkpoints.read_reports(step_dir.parent, [model.step]) if step_dir else {}
    if not (report := reports.get(model.step, {})).get("scalars"):
        return "The checkpoint came without an evaluation."
    subject, rows = report["subject"], ((f"`{n}`", x) for n, x in report["scalars"].items())
    return (
        f"The run measured these at this step, on {subject['examples']:,} {subject['split']} "
        f"examples, with its `{subject['weights']}` weights and its own `sample` keys.\n\n"
        + tabulate(rows, ("figure", "value"), "github", floatfmt=".4g")
    )
