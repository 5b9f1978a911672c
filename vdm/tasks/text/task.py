"""Masked diffusion of text as a task: whole chunks, blocks, or one token after another."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.config.keys import Key, Setting
from vdm.data.columns import TEXT
from vdm.data.dataset import Split
from vdm.data.source import Columns, Source
from vdm.data.text import Corpus, Vocabulary
from vdm.diffusion import masking, ngrams, noise
from vdm.errors import UserError
from vdm.io.logs import log
from vdm.nets.text import TextTransformer
from vdm.tasks.common import conditions, modules, unmasking
from vdm.tasks.protocols import Sampling
from vdm.tasks.task import (
    Average,
    Batch,
    Context,
    Label,
    Loss,
    SampleFiles,
    SampleRequest,
    Task,
    Tree,
    Variables,
)
from vdm.tasks.text import prompts, sizing

_OF_NETWORK = {
    "model.width": Key(768, "The number of channels in the transformer.", at_least=2),
    "model.depth": Key(12, "The number of layers in the transformer.", at_least=0),
    "model.context_depth": Key(
        0,
        "With blocks, so many of those layers read the text before a block. 0 is a third of them, "
        "or all but one for blocks of one token.",
        at_least=0,
    ),
    "model.head_width": Key(
        64, "The channels of each head of attention. 0 is one head.", at_least=0
    ),
    "model.attention_every": Key(
        1, "The last layer and every so many before it have attention. 0 is none.", at_least=0
    ),
    "model.taps": Key(
        0, "Before each MLP, each channel is convolved over so many tokens.", at_least=0
    ),
    "model.expansion": Key(3, "An MLP is this many times as wide as the transformer.", at_least=1),
    "model.dropout": Key(0.0, "Dropout has this rate.", at_least=0, below=1),
}
KEYS = {
    **modules.keys("transformer", _OF_NETWORK),
    "model.block_length": Key(
        0,
        "So many tokens are denoised together, given those before. 0 is the whole chunk, and 1 is "
        "autoregression.",
        at_least=0,
    ),
    "model.ngrams": Key(
        0,
        "The network corrects the guess of so many [counted n-grams](text.md#counted-n-grams).",
        at_least=0,
    ),
    "model.ngram_sizes": Key(
        (),
        "How many of those have two tokens, three tokens, and so on. The text fills it in.",
        items=int,
        at_least=1,
        is_filled=True,
    ),
    "model.count_weights": Key(
        True,
        "Training weighs each masked token as the bound does. Otherwise all weigh the same, which "
        "steadies the gradient and has the same optimum. What is logged is always the bound.",
    ),
    **unmasking.keys("random"),
    "sample.prompt": Setting("", "Samples continue this text, or fill in each `…` that it has."),
    "sample.prompt_file": conditions.KEYS["sample.prompt_file"],
    "sample.length": Setting(
        0, "The tokens that are drawn after any prompt. 0 fills one chunk, or half.", at_least=0
    ),
    "sample.gap_length": Setting(16, "Each `…` in a prompt stands for so many tokens.", at_least=1),
    "statistics.judge": Setting(
        "", "The GPT-2 that gives the samples' perplexity: a hub's id, or a folder."
    ),
}
# The uses of an example's key.
_MASK, _DROPOUT = range(2)
_MOST_COUNTED, _COUNTED_FOR_A_SIZE, _RUNS_COUNTED = 2**24, 64, 256


class TextTask(Task, Sampling):
    """Its loss is a bound on −log p of the text, in bits for each byte."""

    keys = KEYS
    loss_name = "bits_per_byte"
    refitted_stats: ClassVar[tuple[str, ...]] = ("ngrams",)
    sizing = sizing
    source: Corpus

    def __init__(self, config: ConfigDict, source: Source) -> None:
        super().__init__(config, source)
        if not isinstance(source, Corpus):
            raise UserError("task=text is for data.dataset=text or text8, as in --config=text.")
        model, self._length, self._mask_id = config.model, source.image_shape[0], source.levels
        self._block = model.block_length or self._length
        if self._length % self._block:
            raise UserError(f"model.block_length must divide data.chunk_length, {self._length}.")
        if model.width % min(model.head_width or 1, model.width):
            raise UserError("model.width must be a multiple of model.head_width.")
        self._has_blocks = self._block < self._length
        if model.context_depth > (model.depth if self._has_blocks else 0):
            raise UserError("model.context_depth needs a model.block_length, and as many layers.")
        usual = max(model.depth - 1, 0) if self._block == 1 else (model.depth + 1) // 3
        settings = modules.settings(model, _OF_NETWORK) | {"choices": source.levels}
        settings["context_depth"] = model.context_depth or usual
        self._network = modules.network(model, "transformer", TextTransformer, **settings)
        # Until the text has been read, the n-grams are taken to be of one length.
        self._is_sized = sum(model.ngram_sizes) == model.ngrams
        self._sizes = tuple(model.ngram_sizes) if self._is_sized else (model.ngrams,)

    def fitted_keys(self, train: Split) -> dict[str, Any]:
        total = self.config.model.ngrams
        if self._is_sized:
            return {}
        if self.config.model.ngram_sizes:
            log.warning("model.ngram_sizes isn't used, since it doesn't add up to model.ngrams.")
        if not total:
            return {"model.ngram_sizes": ()}
        tokens = _spread_over(train, min(_COUNTED_FOR_A_SIZE * total, _MOST_COUNTED))
        return {"model.ngram_sizes": ngrams.best_sizes(tokens, self._mask_id, total)}

    def example_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            "tokens": jax.ShapeDtypeStruct((self._length,), np.int32),
            "bytes": jax.ShapeDtypeStruct((), np.int32),
        }

    def init(self, key: jax.Array) -> Variables:
        stats: Tree = {}
        blocks, guess = jnp.zeros((1, 1, self._block), int), None
        logits = (*blocks.shape, self._mask_id)
        if self.config.model.ngrams:
            stats["ngrams"] = _as_stats(ngrams.blank(self._mask_id, self._sizes))
            guess = jnp.ones(logits)
        if self.source.tokenizer_bytes:  # It goes wherever the weights go.
            stats["tokenizer"] = jnp.zeros(self.source.tokenizer_bytes, jnp.uint8)
        chunk = jnp.zeros((1, self._length), int) if self._has_blocks else None
        first_call = (self._network, key, blocks, jnp.zeros(1, int), chunk, guess, None)
        params = modules.initial_params(self.config.model.network, *first_call, shape=logits)
        return Variables({"network": params}, stats=stats)

    def prepare(self, variables: Variables, train: Any) -> Variables:
        stats, file = dict(variables.stats), self.source.vocabulary.file
        if file:
            if stats["tokenizer"].any() and _vocabulary(stats).file != file:
                raise UserError("data.tokenizer isn't the one that these weights were made for.")
            stats["tokenizer"] = np.frombuffer(file, np.uint8)
        if "ngrams" in stats:
            tokens = _spread_over(train, _MOST_COUNTED)
            log.info(f"Counting the n-grams of {len(tokens):,} tokens")
            stats["ngrams"] = _as_stats(ngrams.fit(tokens, self._mask_id, self._sizes))
        return variables.replace(stats=stats)

    def label(self, path: tuple[str, ...]) -> Label:
        return Label(decayed=path[-1] in ("kernel", "embedding"))

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        truth, keys = batch["tokens"], context.keys
        in_blocks = truth.reshape(len(truth), -1, self._block)
        weights = masking.mask_by_count(
            noise.fold_in(keys, _MASK), context.uniforms, truth, self._block
        ).reshape(in_blocks.shape)
        noisy = jnp.where((weights > 0) | (in_blocks < 0), self._mask_id, in_blocks)
        guess = jax.vmap(self._guesses, (None, 0, 0))(variables.stats, in_blocks, noisy)
        training = context.replace(keys=noise.fold_in(keys, _DROPOUT)) if context.training else None
        starts = jnp.arange(0, self._length, self._block)
        logits = self._logits(variables, noisy, starts, truth, guess, training)

        def bits(logits: jax.Array, weights: jax.Array = weights) -> jax.Array:
            return jnp.sum(weights * masking.surprise(logits, in_blocks), (1, 2)) / math.log(2)

        total, metrics = bits(logits), {}
        if context.training and not self.config.model.count_weights:
            even = bits(logits, (weights > 0) * 2 * self._block / (self._block + 1))
            total = even + jax.lax.stop_gradient(total - even)
        if not context.training:
            metrics["bits_per_token"] = Average(total, jnp.sum(truth >= 0, axis=1))
            if guess is not None:
                metrics["ngram_bits_per_byte"] = Average(bits(jnp.log(guess)), batch["bytes"])
        return Loss(total, batch["bytes"], metrics)

    def _guesses(self, stats: Tree, clean: jax.Array, noisy: jax.Array) -> jax.Array | None:
        """Returns the n-grams' distributions for one example's [blocks, length] tokens."""
        if not (levels := _levels(stats)):
            return None
        if not self._has_blocks:
            return ngrams.posterior(levels, ngrams.start(levels), noisy[0])[None]

        def of_block(state: ngrams.State, block: Any) -> tuple[ngrams.State, jax.Array]:
            return ngrams.after(levels, state, block[0]), ngrams.posterior(levels, state, block[1])

        return jax.lax.scan(of_block, ngrams.start(levels), (clean, noisy))[1]

    def _logits(
        self,
        variables: Variables,
        blocks: jax.Array,
        starts: jax.Array,
        chunk: jax.Array,
        guess: jax.Array | None,
        training: Context | None = None,
    ) -> jax.Array:
        before = jnp.where(chunk < 0, self._mask_id, chunk) if self._has_blocks else None
        own, keys = {"params": variables.params["network"]}, training and training.keys
        network = modules.for_context(self._network, training)
        return network.apply(own, blocks, starts, before, guess, keys)

    def default_sample_steps(self) -> int:
        return self._length

    def sample_brief(
        self, variables: Variables | None, examples: Split | None, **inputs: Any
    ) -> SampleRequest:
        sample, given = self.config.sample, inputs.pop("prompt", None)
        super().sample_brief(variables, examples, **inputs)
        given = conditions.configured_prompts(sample) if given is None else given
        texts = conditions.texts_of(given)
        if self._has_blocks and any(prompts.GAP in text for text in texts):
            log.warning("A model of blocks fills a gap without seeing the blocks that follow it.")
        vocabulary = _vocabulary(variables.stats) if variables else self.source.vocabulary
        tokens = prompts.to_fill(texts, vocabulary, sample, self._length, self._hop)
        return SampleRequest({"tokens": tokens}, {"prompt": texts} if any(texts) else {})

    @property
    def _hop(self) -> int:
        """A longer text is drawn a window at a time, of which about half is known already."""
        unit = self._block if self._has_blocks else 1
        return max(self._length // 2 // unit, 1) * unit

    def sample(self, variables: Variables, keys: jax.Array, steps: int, **asked: Any) -> jax.Array:
        def fill_window(number: jax.Array, tokens: jax.Array) -> jax.Array:
            window = jax.lax.dynamic_slice_in_dim(tokens, number * self._hop, self._length, axis=1)
            window = self._filled(variables, window, noise.fold_in(keys, number), steps)
            return jax.lax.dynamic_update_slice_in_dim(tokens, window, number * self._hop, axis=1)

        windows = 1 + (asked["tokens"].shape[1] - self._length) // self._hop
        return jax.lax.fori_loop(0, windows, fill_window, asked["tokens"])

    def _filled(
        self, variables: Variables, chunk: jax.Array, keys: jax.Array, steps: int
    ) -> jax.Array:
        """Draws the masked tokens block by block. A chunk's worth of them takes `steps`."""
        levels, steps = _levels(variables.stats), min(steps, self._length)
        posterior = jax.vmap(ngrams.posterior, (None, 0, 0))
        after = jax.vmap(ngrams.after, (None, 0, 0))

        def fill_block(number: jax.Array, known: Any) -> tuple[jax.Array, ngrams.State]:
            (chunk, state), start = known, number * self._block

            def logits_of(block: jax.Array, done: jax.Array) -> jax.Array:
                guess = posterior(levels, state, block)[:, None] if levels else None
                return self._logits(variables, block[:, None], start[None], chunk, guess)[:, 0]

            block = jax.lax.dynamic_slice_in_dim(chunk, start, self._block, axis=1)
            own_steps = -(-steps * jnp.sum(block == self._mask_id, axis=1) // self._length)
            how = (self._mask_id, noise.fold_in(keys, number), own_steps)
            block = masking.decode(logits_of, block, *how, **unmasking.choices(self.config.sample))
            chunk = jax.lax.dynamic_update_slice_in_dim(chunk, block, start, axis=1)
            return chunk, after(levels, state, block) if levels and self._has_blocks else state

        state = [jnp.tile(x, (len(chunk), 1)) for x in ngrams.start(levels)]
        return jax.lax.fori_loop(0, self._length // self._block, fill_block, (chunk, state))[0]

    def describe_samples(self, steps: int, request: SampleRequest) -> dict[str, Any]:
        sample, tokens = self.config.sample, request.fields["tokens"]
        is_masked = tokens == self._mask_id
        follows_a_gap = np.maximum.accumulate(is_masked, axis=1) & ~is_masked & (tokens >= 0)
        sees_all = tokens.shape[1] == self._length and not (
            self._has_blocks and follows_a_gap.any()
        )
        one_by_one = -(-steps * self._block // self._length) >= self._block
        is_plain = sample.temperature == 1 and (sample.order == "random" or self._block == 1)
        named = {"order": sample.order, "temperature": sample.temperature}
        return named | {"is_models_distribution": one_by_one and is_plain and sees_all}

    def in_units(self, stats: Tree, samples: Any, asked: Columns) -> np.ndarray:
        return np.array(list(map(_vocabulary(stats).decode, samples)), TEXT)

    def to_user(self, samples: Any) -> list[str]:
        return samples.tolist()

    def sample_files(self, samples: Any) -> list[SampleFiles]:
        return [SampleFiles({"{}.txt": text.encode()}, {}) for text in samples]

    def snapshot(self, samples: Any, asked: Columns) -> np.ndarray:
        return samples


def _spread_over(train: Split, most: int) -> np.ndarray:
    """Returns up to that many tokens, in runs that are evenly spread over the split."""
    tokens = train.column("tokens")
    each = -(-most // (tokens.row_shape[0] * _RUNS_COUNTED))
    runs = (run[:each] for run in np.array_split(np.arange(len(train)), _RUNS_COUNTED) if len(run))
    found = np.concatenate([tokens[run].ravel() for run in runs])
    return found[found >= 0]


def _as_stats(levels: list[ngrams.Level]) -> Tree:
    return {str(length): level._asdict() for length, level in enumerate(levels, 1)}


def _levels(stats: Tree) -> list[ngrams.Level]:
    stored = stats.get("ngrams", {})
    return [ngrams.Level(**stored[length]) for length in sorted(stored, key=int)]


def _vocabulary(stats: Tree) -> Vocabulary:
    return Vocabulary(np.asarray(stats.get("tokenizer", ()), np.uint8).tobytes())
