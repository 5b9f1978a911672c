"""Frozen text encoders: T5 (Raffel et al. 2020), BERT (Devlin et al. 2019) and CLIP's text tower
(Radford et al. 2021)."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from vdm.errors import UserError
from vdm.io.tokenizers import tokenizer_of
from vdm.pretrained import layers
from vdm.pretrained.hub import Repository
from vdm.pretrained.layers import Scope

Config = Mapping[str, Any]
_TEXTS_AT_ONCE = 32


class Embeddings(NamedTuple):
    tokens: np.ndarray  # [n, length, width], and zero at padding
    is_real: np.ndarray  # [n, length]


def _t5(config: Config, model: Scope, ids: jax.Array, is_real: jax.Array) -> jax.Array:
    epsilon, kind = config["layer_norm_epsilon"], config.get("feed_forward_proj", "relu")
    activate = layers.activation("gelu_new" if kind == "gated-gelu" else kind.split("-")[-1])
    table = model["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
    reach = config.get("relative_attention_max_distance", 128)
    bias = table[_distance_buckets(ids.shape[1], len(table), reach)].transpose(2, 0, 1)[None]
    options = {"bias": bias, "mask": is_real[:, None, None], "scale": 1.0}

    x = model["shared.weight"][ids]
    for i in range(config["num_layers"]):
        first, second = (model / f"encoder.block.{i}.layer.{half}" for half in (0, 1))
        attention, mlp = first / "SelfAttention", second / "DenseReluDense"
        h = first.rms_norm("layer_norm", x, epsilon)
        h = attention.attention(("q", "k", "v"), h, config["num_heads"], **options)
        x += attention.linear("o", h)
        h = second.rms_norm("layer_norm", x, epsilon)
        if kind.startswith("gated"):
            x += mlp.linear("wo", activate(mlp.linear("wi_0", h)) * mlp.linear("wi_1", h))
        else:
            x += mlp.linear("wo", activate(mlp.linear("wi", h)))
    return model.rms_norm("encoder.final_layer_norm", x, epsilon)


def _distance_buckets(length: int, buckets: int, reach: int) -> np.ndarray:
    """Returns T5's bucket of each relative position, as [query, key].

    Each direction has half of the buckets: half of those for single distances, and the rest spaced
    logarithmically up to `reach`.
    """
    offsets = np.arange(length) - np.arange(length)[:, None]
    half, exact, distance = buckets // 2, buckets // 4, np.abs(offsets)
    share = np.log(np.maximum(distance, exact) / exact) / math.log(reach / exact)
    far = np.minimum(exact + (share * (half - exact) + 1e-9).astype(int), half - 1)
    return half * (offsets > 0) + np.where(distance < exact, distance, far)


def _bert(config: Config, model: Scope, ids: jax.Array, is_real: jax.Array) -> jax.Array:
    epsilon, activate = config["layer_norm_eps"], layers.activation(config["hidden_act"])
    heads, tables = config["num_attention_heads"], model / "embeddings"
    x = tables["word_embeddings.weight"][ids] + tables["token_type_embeddings.weight"][0]
    x += tables["position_embeddings.weight"][: ids.shape[1]]
    x = tables.layer_norm("LayerNorm", x, epsilon)
    for i in range(config["num_hidden_layers"]):
        layer, names = model / f"encoder.layer.{i}", ("query", "key", "value")
        h = (layer / "attention.self").attention(names, x, heads, mask=is_real[:, None, None])
        x += layer.linear("attention.output.dense", h)
        x = layer.layer_norm("attention.output.LayerNorm", x, epsilon)
        x += layer.linear("output.dense", activate(layer.linear("intermediate.dense", x)))
        x = layer.layer_norm("output.LayerNorm", x, epsilon)
    return x


def causal_tower(config: Config, model: Scope, ids: jax.Array, is_real: Any) -> jax.Array:
    """CLIP's is causal, so no real token sees the padding."""
    epsilon, activate = config["layer_norm_eps"], layers.activation(config["hidden_act"])
    heads, names = config["num_attention_heads"], ("q_proj", "k_proj", "v_proj")
    x = model["embeddings.token_embedding.weight"][ids]
    x += model["embeddings.position_embedding.weight"][: ids.shape[1]]
    for i in range(config["num_hidden_layers"]):
        layer = model / f"encoder.layers.{i}"
        h = layer.layer_norm("layer_norm1", x, epsilon)
        h = (layer / "self_attn").attention(names, h, heads, is_causal=True)
        x += layer.linear("self_attn.out_proj", h)
        h = layer.linear("mlp.fc1", layer.layer_norm("layer_norm2", x, epsilon))
        x += layer.linear("mlp.fc2", activate(h))
    return model.layer_norm("final_layer_norm", x, epsilon)


class _Family(NamedTuple):
    encode: Callable[..., jax.Array]
    prefix: str  # of its weights, where they are part of a larger model's
    unused: tuple[str, ...]
    defaults: Config  # for what a stored config may leave out


_CLIP_DEFAULTS = {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_hidden_layers": 12,
    "max_position_embeddings": 77,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
}
_CLIP = _Family(causal_tower, "text_model.", ("vision_model.",), _CLIP_DEFAULTS)
_FAMILIES = {
    "t5": _Family(_t5, "", ("decoder.", "lm_head."), {}),
    "bert": _Family(_bert, "bert.", ("cls.",), {}),
    "clip": _CLIP,
    "clip_text_model": _CLIP,
}


class TextEncoder:
    """Reads its config when it is made, and its weights when they are first needed."""

    def __init__(self, repository: Repository, length: int) -> None:
        self.repository, self._length = repository, length
        config = repository.json("config.json")
        if (kind := config.get("model_type")) not in _FAMILIES:
            raise UserError(
                f"{repository.key} is {repository.name}, a model of the type {kind}. It must be "
                "T5, BERT or CLIP."
            )
        self._family = _FAMILIES[kind]
        self._config = config = {**self._family.defaults, **config.get("text_config", config)}
        if config.get("position_embedding_type", "absolute") != "absolute":
            raise UserError(f"{repository.name} has relative positions, which only T5 may have.")
        self.most_tokens = config.get("max_position_embeddings", math.inf)
        self.width: int = config.get("hidden_size") or config["d_model"]
        self._encode = layers.compiled(functools.partial(self._family.encode, config))

    def __call__(self, texts: Sequence[str]) -> Embeddings:
        """A text that is too long loses its end. Batches have one size, so that a text's bits don't
        depend on the others."""
        if self._length > self.most_tokens:
            raise UserError(
                f"model.text_length is {self._length}, but {self.repository.name} takes "
                f"{self.most_tokens}."
            )
        ids = np.zeros((len(texts) + -len(texts) % _TEXTS_AT_ONCE, self._length), np.int32)
        counts = np.ones(len(ids), int)
        for row, encoding in enumerate(self._tokenizer.encode_batch(list(texts))):
            counts[row] = len(encoding.ids)
            ids[row, : counts[row]] = encoding.ids
        if not counts.all():
            raise UserError(f"The tokenizer of {self.repository.name} adds no token to a text.")
        is_real = np.arange(self._length) < counts[:, None]
        batches = (np.split(x, len(ids) // _TEXTS_AT_ONCE) for x in (ids, is_real))
        tokens = np.concatenate(
            [self._encode(self._weights, *x) for x in zip(*batches, strict=True)]
        )
        return Embeddings((tokens * is_real[..., None])[: len(texts)], is_real[: len(texts)])

    @property
    def digest(self) -> str:
        return self.repository.digest

    def too_long(self, texts: Sequence[str]) -> list[str]:
        encodings = self._tokenizer.encode_batch(list(texts))
        return [text for text, found in zip(texts, encodings, strict=True) if found.overflowing]

    def fitting_length(self, texts: Sequence[str], most: int) -> int:
        """Returns a multiple of 8 that holds each text, as far as `most` and the model allow."""
        encodings = self._tokenizer.encode_batch(list(texts))
        # Each piece beyond the first has the special tokens again, so this errs on the long side.
        longest = max(sum(len(x.ids) for x in (found, *found.overflowing)) for found in encodings)
        return min(max(16, longest + -longest % 8), most, self.most_tokens)

    @functools.cached_property
    def _weights(self) -> Any:
        family = self._family
        return jax.device_put(
            {
                name.removeprefix(family.prefix)
                .replace("LayerNorm.gamma", "LayerNorm.weight")  # The first BERTs have that name.
                .replace("LayerNorm.beta", "LayerNorm.bias"): x
                for name, x in self.repository.weights().items()
                if not name.startswith(family.unused)
            }
        )

    @functools.cached_property
    def _tokenizer(self) -> Any:
        tokenizer = read_tokenizer(self.repository)
        tokenizer.enable_truncation(self._length)
        return tokenizer


def read_tokenizer(repository: Repository) -> Any:
    return tokenizer_of((path := repository.file("tokenizer.json")).read_bytes(), str(path))
