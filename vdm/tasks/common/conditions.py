"""Class, text and image conditioning, from the data or a user's request to a network's inputs."""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.config.keys import Key, Setting, checked
from vdm.data import cache
from vdm.data.columns import TEXT, Lazy
from vdm.data.dataset import Field, Split
from vdm.data.source import NO_LABEL, Source
from vdm.diffusion import noise
from vdm.errors import UserError
from vdm.io import storage
from vdm.io.images import to_picture
from vdm.io.logs import log
from vdm.pretrained.dinov2 import ImageEncoder
from vdm.pretrained.hub import Repository
from vdm.pretrained.text import Embeddings, TextEncoder
from vdm.tasks.protocols import Encoding, Reporting, Sampling
from vdm.tasks.task import (
    Batch,
    SampleRequest,
    Task,
    Tree,
    Variables,
    require_pictures,
    with_values,
)

KEYS = {
    "model.conditions": Key(
        (), "What the model is conditioned on: any of `class`, `text` and `image`.", items=str
    ),
    "model.condition_drop": Key(
        0.12,
        "Training drops each condition at this rate, for classifier-free guidance.",
        at_least=0,
        below=1,
    ),
    "model.classes": Key(0, "The labels have this many classes.", at_least=0),
    "model.text_encoder": Key(
        "sentence-transformers/all-MiniLM-L6-v2",
        "The text encoder is a T5, BERT or CLIP, as a hub's id or a folder, or your own.",
        is_part=True,
    ),
    "model.text_encoder_args": Key({}, "Your own text encoder gets these arguments."),
    "model.text_length": Key(
        0,
        "A prompt has at most this many tokens. 0 fits the longest caption, from 16 up to 128.",
        at_least=0,
        is_filled=True,
    ),
    "model.text_width": Key(
        0, "The text encoder's tokens are this wide. 0 asks it.", at_least=0, is_filled=True
    ),
    "model.image_encoder": Key(
        "facebook/dinov2-small",
        "The image encoder is a DINOv2, as a hub's id or a folder, or your own.",
        is_part=True,
    ),
    "model.image_encoder_args": Key({}, "Your own image encoder gets these arguments."),
    "model.image_encoder_size": Key(224, "DINOv2 sees an image at this size.", at_least=1),
    "model.image_tokens": Key(
        (),
        "The image encoder gives this number and width of tokens. Empty asks it.",
        items=int,
        is_filled=True,
    ),
    "sample.label": Setting((), "Samples take these classes in turn. Empty is all.", items=int),
    "sample.prompt": Setting("", "Samples follow this text."),
    "sample.prompt_file": Setting("", "This UTF-8 file has a prompt on each line.", is_path=True),
    "sample.reference": Setting(
        "", "Samples are conditioned on this picture, or this folder's.", is_path=True
    ),
    "sample.guidance": Setting(
        1.0, "Classifier-free guidance has this scale. 1 is plain conditional sampling.", at_least=0
    ),
    "sample.guidance_interval": Setting(
        (0.0, 1.0), "Guidance applies between these two times.", at_least=0, at_most=1
    ),
}
_FIELDS = {"class": "labels", "text": "text", "image": "reference"}  # of a batch, by kind
_USUAL_TEXT_LENGTH = 32  # For a dry run, which reads no data, and for the user's own encoder.
_KINDS = {"label": "class", "prompt": "text", "reference": "image"}
_STORED = np.dtype(np.float16)  # of embeddings
_TEXTS_CHECKED_AT_ONCE, _MOST_FITTED_TOKENS = 4096, 128


class ConditionalTask(Task, Sampling, Encoding, Reporting):
    """A task whose subclass sets `conditions`."""

    refitted_stats: ClassVar[tuple[str, ...]] = ("empty_text", "empty_reference")
    conditions: "Conditions"

    @property
    def found(self) -> dict[str, Any]:
        """What building the task has found out of the keys that the config leaves open."""
        return self.conditions.found

    def fitted_keys(self, train: Split) -> dict[str, int]:
        """Returns the values that the data gives to the others."""
        return self.conditions.fitted_keys(train)

    def encoded_fields(self, variables: Variables, split: Split) -> dict[str, Any]:
        return self.conditions.encoded(variables.stats, split)

    def condition_fields(self) -> tuple[str, ...]:
        return tuple(self.conditions.spec())

    def guided_prediction(
        self, variables: Variables, predict: Callable[[Variables, bool], Any], strength: Any = 1.0
    ) -> Any:
        """Returns a sampling step's prediction. A wrapper may combine several models' here.

        Args:
          predict: The prediction with those variables, and with guidance or without.
          strength: How far the scale of guidance has risen from 1 at this step.
        """
        return predict(variables, True)


class Conditions:
    """The classes, text and pictures that a model is conditioned on.

    A condition is a dict with any of `labels`, `text` and `reference`. Padding in `text` is all
    zeros, which is how `for_network` knows it.
    """

    def __init__(self, config: ConfigDict, source: Source) -> None:
        self._config, self._source = config, source
        self._model = model = config.model
        if config.sample.reference:
            require_pictures(source, "sample.reference", may_be_paired=True)
        _check(model, config.sample)
        self._text_length = model.text_length or _USUAL_TEXT_LENGTH
        self._fields = [field for kind, field in _FIELDS.items() if kind in model.conditions]
        self.found: dict[str, Any] = {}
        for key in ("text_encoder", "image_encoder"):
            if model[key] and Path(model[key]).expanduser().is_dir():
                self.found[f"model.{key}"] = str(Path(model[key]).expanduser().absolute())
        self._model = with_values(config, self.found).model
        if "text" in self._fields and not model.text_width:
            self.found["model.text_width"] = self._text_encoder.width
        if "reference" in self._fields and not model.image_tokens:
            self.found["model.image_tokens"] = self._image_encoder.shape
        self._model = with_values(config, self.found).model
        self._require_inputs_fit(self.configured_inputs())

    def raw_spec(self) -> dict[str, Field]:
        wanted = {
            "labels": ("labels", Field((), np.dtype(np.int32))),
            "text": ("captions", Field((), TEXT)),
        }
        return dict(wanted[field] for field in self._fields if field in wanted)

    def spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        model = self._model
        every = {
            "labels": jax.ShapeDtypeStruct((), np.int32),
            "text": jax.ShapeDtypeStruct((self._text_length, model.text_width), _STORED),
            "reference": jax.ShapeDtypeStruct(model.image_tokens, _STORED),
        }
        return {field: every[field] for field in self._fields}

    def fitted_keys(self, train: Split) -> dict[str, int]:
        """Returns the values that the data gives to keys that the config leaves open."""
        if "text" not in self._fields or self._model.text_length:
            return {}
        pieces, fit = _in_pieces(_every_caption(train)[0]), self._text_encoder.fitting_length
        return {"model.text_length": max(fit(some, _MOST_FITTED_TOKENS) for some in pieces)}

    def blank_stats(self) -> Tree:
        shapes = {name: spec.shape for name, spec in self.spec().items() if name != "labels"}
        return {f"empty_{name}": jnp.zeros(shape) for name, shape in shapes.items()}

    def fitted_stats(self, train: Split) -> Tree:
        self._require_labels_fit(train)
        return self._encoders_stats()

    def absent(self, stats: Tree, count: int) -> dict[str, jax.Array]:
        """Returns the empty condition: no class, the empty prompt, and an image of zero tokens."""
        nothing = {"labels": self._model.classes, "text": stats.get("empty_text"), "reference": 0.0}
        return {
            name: jnp.broadcast_to(nothing[name], (count, *spec.shape))
            for name, spec in self.spec().items()
        }

    def of_batch(self, stats: Tree, batch: Batch, keys: jax.Array | None) -> dict[str, jax.Array]:
        """Returns the batch's condition. With `keys`, parts are dropped at random, for guidance."""
        condition = {}
        for name, absent in self.absent(stats, len(next(iter(batch.values())))).items():
            is_left_out = batch[name] == NO_LABEL if name == "labels" else jnp.zeros(1, bool)
            if keys is not None:
                own = noise.fold_in(keys, list(_FIELDS.values()).index(name))
                is_left_out |= jax.vmap(jax.random.uniform)(own) < self._model.condition_drop
            is_left_out = is_left_out.reshape(-1, *[1] * (absent.ndim - 1))
            condition[name] = jnp.where(is_left_out, absent, batch[name].astype(absent.dtype))
        return condition

    def for_sampling(self, stats: Tree, asked: Batch, count: int) -> tuple[Batch, Batch | None]:
        """Returns the condition, and the empty one for classifier-free guidance if they differ."""
        absent = self.absent(stats, count)
        condition = {name: asked.get(name, nothing) for name, nothing in absent.items()}
        return condition, absent if absent.keys() & asked.keys() else None

    def for_network(self, condition: Batch) -> dict[str, jax.Array]:
        found = {
            name: x.astype(jnp.int32 if name == "labels" else float)
            for name, x in condition.items()
        }
        return found | ({"text_mask": (found["text"] != 0).any(-1)} if "text" in found else {})

    def encoded(self, stats: Tree, split: Split) -> dict[str, Lazy]:
        """Returns the columns that the encoders add to a split."""
        self._require_labels_fit(split)
        columns, spec = {}, self.spec()
        if "text" in spec:
            self._require_same_encoder(stats, "text")
            captions, choices = _every_caption(split)
            made_by = (self._text_encoder.digest, self._read_through(captions))
            columns["text"] = cache.cached(
                self._config.data,
                split,
                "captions",
                spec["text"],
                made_by,
                lambda rows: self._embed(captions[rows]),
                choices,
            )
        if "reference" in spec:
            self._require_same_encoder(stats, "reference")
            columns["reference"] = self.image_features(split)
        return columns

    def image_features(self, split: Split) -> Lazy:
        """Returns the image encoder's tokens for each image, as a column that is cached."""
        images, spec = split.column("images"), self.image_features_spec()
        return cache.cached(
            self._config.data,
            split,
            "images",
            spec,
            self._image_encoder.digest,
            lambda rows: self._look_at(images[rows]),
        )

    def image_features_spec(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self._model.image_tokens or self._image_encoder.shape, _STORED)

    def sample_request(
        self, stats: Tree | None, examples: Split | None, inputs: dict[str, Any]
    ) -> SampleRequest:
        """Returns conditions from `inputs`, or else from the config, or else from `examples`."""
        request = self.only_of(stats, self.configured_inputs() | inputs, examples)
        for field in set(self._fields) - request.fields.keys():
            key = "sample.prompt" if field == "text" else "sample.reference"
            log.warning(f"{key} isn't set, so samples are drawn without that condition.")
        return request

    def only_of(
        self, stats: Tree | None, inputs: dict[str, Any], examples: Split | None = None
    ) -> SampleRequest:
        """Returns conditions from `inputs` or else from `examples`, whatever the config says."""
        self._require_inputs_fit(inputs)
        makers = {"labels": self._labels, "text": self._prompts, "reference": self._references}
        request = SampleRequest()
        for field in self._fields:
            request |= makers[field](inputs, examples)
            if field in request.fields and field != "labels":
                self._require_same_encoder(stats or self._encoders_stats(), field)
        return request

    def configured_inputs(self) -> dict[str, Any]:
        sample = self._config.sample
        prompts = configured_prompts(sample)
        inputs = {"label": sample.label, "prompt": prompts, "reference": sample.reference}
        return {name: value for name, value in inputs.items() if value}

    def takes(self, name: str) -> bool:
        return _KINDS[name] in self._model.conditions

    def _require_inputs_fit(self, inputs: dict[str, Any]) -> None:
        for name, kind in _KINDS.items():
            if name in inputs and not self.takes(name):
                raise UserError(f"sample.{name} is set, but model.conditions has no {kind}.")
        if "label" in inputs:
            in_range = Key((), "", items=int, at_least=0, below=self._model.classes)
            checked("sample.label", in_range, np.ravel(inputs["label"]).tolist() or None)

    def _labels(self, inputs: dict[str, Any], examples: Split | None) -> SampleRequest:
        classes = self._model.classes
        usual = np.arange(classes) if examples is None else examples.column("labels")[:]
        labels = np.ravel(inputs.get("label", usual)).astype(np.int32)
        fields = {"labels": np.where(labels == NO_LABEL, classes, labels).astype(np.int32)}
        return SampleRequest(fields, {"label": labels.tolist()})

    def _prompts(self, inputs: dict[str, Any], examples: Split | None) -> SampleRequest:
        if "prompt" in inputs:
            prompts = texts_of(inputs["prompt"])
            self._warn_of_length(self._text_encoder.too_long(list(prompts)), "prompts")
        elif examples is not None:
            prompts = examples.column("captions")[:]
        else:
            return SampleRequest()
        embedded = Lazy(lambda rows: self._embed(prompts[rows]), np.arange(len(prompts)))
        return SampleRequest({"text": embedded}, {"prompt": prompts})

    def _references(self, inputs: dict[str, Any], examples: Split | None) -> SampleRequest:
        notes = {}
        if "reference" in inputs:
            source = self._source
            names, images = source.given.pictures(
                inputs["reference"], source.image_shape, source.levels, "sample.reference"
            )
            notes["reference"] = names
        elif examples is not None:
            images = examples.column("images")
        else:
            return SampleRequest()
        seen = Lazy(lambda rows: self._look_at(images[rows]), np.arange(len(images)))
        return SampleRequest({"reference": seen}, notes)

    def _embed(self, texts: Any) -> np.ndarray:
        return self._text_encoder(list(map(str, texts))).tokens.astype(_STORED)

    def _look_at(self, images: np.ndarray) -> np.ndarray:
        return self._image_encoder(to_picture(images, self._source.levels)).astype(_STORED)

    def _encoders_stats(self) -> Tree:
        return {name: self._of_nothing(name) for name in self.blank_stats()}

    def _of_nothing(self, stat: str) -> np.ndarray:
        """Returns what an encoder makes of the empty prompt, or of a black picture."""
        field, black = stat.removeprefix("empty_"), np.zeros((1, *self._source.image_shape))
        found = (self._embed([""]) if field == "text" else self._look_at(black))[0]
        if found.shape != (wanted := self.spec()[field].shape):
            key, fit = ("text_width", found.shape[1]) if field == "text" else ("image_tokens", "()")
            raise UserError(
                f"The encoder gives {found.shape}, but model.{key} makes that {wanted}. Set it "
                f"to {fit}."
            )
        return found.astype(np.float32)

    def _require_same_encoder(self, stats: Tree, field: str) -> None:
        """An encoder isn't stored with the model, and a name may come to mean other weights."""
        before, now = np.asarray(stats[f"empty_{field}"]), self._of_nothing(f"empty_{field}")
        if not np.linalg.norm(before - now) <= 0.01 * np.linalg.norm(now):
            key = "text_encoder" if field == "text" else "image_encoder"
            raise UserError(
                f"model.{key} is {self._model[key]}, which isn't the encoder that these weights "
                "were trained with. Name that one."
            )

    def _require_labels_fit(self, split: Split) -> None:
        if "labels" in self._fields:
            labels, classes = split.column("labels")[:], self._model.classes
            if labels.min() < NO_LABEL or labels.max() >= classes:
                raise UserError(
                    f"The data has labels from {labels.min()} to {labels.max()}, but model.classes "
                    f"is {classes}, which allows 0 to {classes - 1}. Set it to {labels.max() + 1}."
                )

    def _read_through(self, captions: Lazy) -> str:
        """Warns of those that are too long, and gives a hash of all."""
        digest, too_long = hashlib.sha256(), []
        for some in _in_pieces(captions):
            digest.update(ascii(some).encode())
            too_long += self._text_encoder.too_long(some)
        self._warn_of_length(too_long, "captions")
        return digest.hexdigest()

    def _warn_of_length(self, texts: Sequence[str], what: str) -> None:
        if texts:
            log.warning(
                f"{len(texts):,} of the {what} have more than the {self._text_length} tokens "
                f"of model.text_length, and lose their ends. The first is {texts[0][:200]!r}."
            )

    @functools.cached_property
    def _text_encoder(self) -> Any:
        if plugins.is_user_code(name := self._model.text_encoder):
            return _OwnText(self._model, self._text_length)
        repository = Repository(name, "model.text_encoder", ("tokenizer.json",))
        return TextEncoder(repository, self._text_length)

    @functools.cached_property
    def _image_encoder(self) -> Any:
        if plugins.is_user_code(name := self._model.image_encoder):
            black = to_picture(np.zeros((1, *self._source.image_shape)), self._source.levels)
            return _OwnImages(self._model, black.shape[1:])
        return ImageEncoder(Repository(name, "model.image_encoder"), self._model.image_encoder_size)


class _Own:
    """An encoder of the user's, which is a function or a class."""

    def __init__(self, model: ConfigDict, key: str, **settings: Any) -> None:
        self._key, args = f"model.{key}", model[f"{key}_args"].to_dict()
        part, self._file = plugins.find(self._key, model[key], {}), plugins.split(model[key])[0]
        # A class loads its weights once, and its instance is called.
        make = plugins.build if inspect.isclass(part) else plugins.bind
        self._encode = make(part, f"{self._key}_args", args, **settings)
        self._made_by = ascii([storage.digest(self._file), plugins.split(model[key])[1], args])

    def _tokens(self, inputs: Any) -> np.ndarray:
        try:
            tokens = np.asarray(self._encode(inputs), np.float32)
        except Exception as error:
            raise plugins.failure_in(self._file, error) from error
        if tokens.ndim != 3 or len(tokens) != len(inputs):
            raise UserError(
                f"{self._key} gave {tokens.shape}, and not [{len(inputs)}, tokens, width]."
            )
        return tokens


class _OwnText(_Own):
    def __init__(self, model: ConfigDict, length: int) -> None:
        super().__init__(model, "text_encoder", length=length)
        self._length, empty = length, self._tokens([""])
        if not empty.any():
            raise UserError(f"{self._key} must give the empty text a token that isn't all zeros.")
        self.width, self.digest = empty.shape[-1], f"{self._made_by} {empty.tobytes().hex()}"

    def __call__(self, texts: Sequence[str]) -> Embeddings:
        tokens = self._tokens(list(texts))
        if tokens.shape[1] > self._length:
            raise UserError(f"{self._key} gave {tokens.shape[1]} tokens. Raise model.text_length.")
        tokens = np.pad(tokens, ((0, 0), (0, self._length - tokens.shape[1]), (0, 0)))
        return Embeddings(tokens, np.asarray(tokens.any(axis=-1)))

    def too_long(self, texts: Sequence[str]) -> list[str]:
        return []

    def fitting_length(self, texts: Sequence[str], most: int) -> int:
        return self._length


class _OwnImages(_Own):
    def __init__(self, model: ConfigDict, shape: tuple[int, ...]) -> None:
        super().__init__(model, "image_encoder")
        grey = self._tokens(np.full((1, *shape), 128, np.uint8))
        self.shape, self.digest = grey.shape[1:], f"{self._made_by} {grey.tobytes().hex()}"

    def __call__(self, pictures: np.ndarray) -> np.ndarray:
        return self._tokens(pictures)


def _check(model: ConfigDict, sample: ConfigDict) -> None:
    for kind in model.conditions:
        checked("model.conditions", Key("", "", choices=tuple(_FIELDS)), kind)
    if "class" in model.conditions and not model.classes:
        raise UserError("model.conditions has class, so set model.classes to their number.")
    if model.text_length in (1, 2):
        raise UserError("model.text_length must be at least 3, or 0 to fit the data's captions.")
    if sample.guidance != 1 and not (model.conditions and model.condition_drop):
        lack = "model.condition_drop is 0" if model.conditions else "model.conditions is empty"
        raise UserError(
            f"sample.guidance is {sample.guidance:g}, which needs a model trained both with "
            f"a condition and without. Here {lack}. Set sample.guidance to 1."
        )
    interval = sample.get("guidance_interval", (0, 1))
    if len(interval) != 2 or interval[0] > interval[1]:
        raise UserError(f"sample.guidance_interval must be two rising times, not {interval}.")


def _every_caption(split: Split) -> tuple[Lazy, np.ndarray | None]:
    """Returns the captions of each example in turn, and how many each has if some have several."""
    first = split.column("captions")
    if "other_captions" not in split.columns:
        return first, None
    others = split.column("other_captions")
    lists = (json.loads(text or "[]") for some in _in_pieces(others) for text in some)
    choices = np.array([1 + len(texts) for texts in lists])
    starts = np.cumsum(choices) - choices

    def fetch(numbers: np.ndarray) -> np.ndarray:
        rows = np.searchsorted(starts, numbers, "right") - 1
        found = zip(first[rows], others[rows], numbers - starts[rows], strict=True)
        return np.array([json.loads(rest)[i - 1] if i else own for own, rest, i in found], TEXT)

    return Lazy(fetch, np.arange(choices.sum())), choices


def _in_pieces(texts: Lazy) -> Iterator[list[str]]:
    for start in range(0, len(texts), _TEXTS_CHECKED_AT_ONCE):
        yield list(map(str, texts[start : start + _TEXTS_CHECKED_AT_ONCE]))


def configured_prompts(sample: ConfigDict) -> Path | str:
    if sample.prompt and sample.prompt_file:
        raise UserError("Set sample.prompt or sample.prompt_file, but not both.")
    return Path(sample.prompt_file) if sample.prompt_file else sample.prompt


def texts_of(prompts: Any) -> np.ndarray:
    """Returns an array of one prompt, of several, or of a file's lines that aren't blank."""
    if isinstance(prompts, Path):
        try:
            lines = prompts.read_text("utf-8-sig").split("\n")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"Can't read sample.prompt_file as UTF-8 text: {error}.") from error
        prompts = [line for line in lines if line.strip()]
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not texts:
        raise UserError("There is no prompt: the file or the list is empty.")
    return np.array(texts, TEXT)
