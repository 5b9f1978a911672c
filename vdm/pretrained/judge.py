"""GPT-2 (Radford et al. 2019) as a judge of text. It is CLIP's text tower under other names."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from vdm.errors import UserError
from vdm.pretrained import layers, text
from vdm.pretrained.hub import Repository, Weights

_TOKENS_AT_ONCE = 256
_AS_IN_CLIP = {
    "ln_1": ["layer_norm1"],
    "ln_2": ["layer_norm2"],
    "attn.c_attn": [f"self_attn.{x}_proj" for x in "qkv"],
    "attn.c_proj": ["self_attn.out_proj"],
    "mlp.c_fc": ["mlp.fc1"],
    "mlp.c_proj": ["mlp.fc2"],
}
_TABLE = "embeddings.token_embedding.weight"


class Judge:
    """Reads its config when it is made, and its weights when they are first needed."""

    def __init__(self, repository: Repository) -> None:
        self._repository, self._config = repository, repository.json("config.json")
        if (kind := self._config.get("model_type")) != "gpt2":
            raise UserError(
                f"{repository.key} is {repository.name}, a model of the type {kind}. It must be a "
                "GPT-2, such as openai-community/gpt2-large."
            )
        self._length = min(_TOKENS_AT_ONCE, self._config["n_positions"])
        self._surprise = layers.compiled(self._surprise_of)

    def perplexity(self, texts: Sequence[str]) -> float:
        """Returns it for each of its own tokens. A long text is judged in parts, each by itself."""
        nats, tokenizer = [], text.read_tokenizer(self._repository)
        for encoding in tokenizer.encode_batch(list(texts), add_special_tokens=False):
            for start in range(0, len(encoding.ids), self._length):
                own = encoding.ids[start : start + self._length]
                ids = np.pad([self._config["bos_token_id"], *own], (0, self._length - len(own)))
                nats += np.asarray(self._surprise(self._weights, ids))[: len(own)].tolist()
        return math.exp(np.mean(nats))

    def _surprise_of(self, model: layers.Scope, ids: jax.Array) -> jax.Array:
        config = {
            "layer_norm_eps": self._config["layer_norm_epsilon"],
            "hidden_act": self._config["activation_function"],
            "num_attention_heads": self._config["n_head"],
            "num_hidden_layers": self._config["n_layer"],
        }
        (hidden,) = text.causal_tower(config, model, ids[None, :-1], None)
        every = jax.nn.log_softmax(hidden @ model[_TABLE].T)
        return -jnp.take_along_axis(every, ids[1:, None], axis=1)[:, 0]

    @functools.cached_property
    def _weights(self) -> Weights:
        own = {n.removeprefix("transformer."): x for n, x in self._repository.weights().items()}
        found = {
            _TABLE: own["wte.weight"],
            "embeddings.position_embedding.weight": own["wpe.weight"],
        }
        for kind in ("weight", "bias"):
            found[f"final_layer_norm.{kind}"] = own[f"ln_f.{kind}"]
            for i in range(self._config["n_layer"]):
                for name, names in _AS_IN_CLIP.items():
                    # GPT-2 stores its matrices transposed, and q, k and v as one.
                    parts = np.split(own[f"h.{i}.{name}.{kind}"].T, len(names))
                    for other, part in zip(names, parts, strict=True):
                        found[f"encoder.layers.{i}.{other}.{kind}"] = part
        return jax.device_put(found)
