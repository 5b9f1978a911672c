"""The bound and the sampler against enumeration and known entropy, and text from end to end."""

import functools
import itertools
import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vdm
from tests.support import as_flags, text, train
from vdm.diffusion import ngrams

LENGTH = 4
CHOICES = MASK = 3  # a, b and the end
EVERY = np.array(list(itertools.product(range(CHOICES), repeat=LENGTH)))
DRAWS = 20_000


@pytest.fixture(scope="module", params=[0, 2, 1], ids="blocks of {}".format)
def tiny(request, tmp_path_factory):
    """A model with random weights, and −log p of each text for each order of drawing each block."""
    folder, block = tmp_path_factory.mktemp("tiny"), request.param or LENGTH
    words = np.random.default_rng(0).choice(["ab", "aab", "b", "baba"], 60)
    keys = {"data.chunk_length": LENGTH, "model.block_length": request.param, "model.ngrams": 8}
    keys |= {"data.tokenizer": text.letters(folder / "tokenizer.json", "ab"), "model.depth": 3}
    keys |= {"model.ngram_sizes": (5, 3), "model.context_depth": 2 * bool(request.param)}
    experiment = vdm.Experiment(text.config(text.folder(folder / "text", list(words)), keys))
    task, random = experiment.task, np.random.default_rng(1)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    variables = task.prepare(variables, experiment.dataset.splits["train"])
    params = jax.tree.map(lambda x: 0.8 * random.standard_normal(x.shape, "f"), shapes.params)
    # Biases would drown what the layers pass on from other tokens.
    params = jax.tree_util.tree_map_with_path(lambda path, x: x * (path[-1].key != "bias"), params)
    params["network"]["trust"] = jax.tree.map(lambda x: x / 8, params["network"]["trust"])
    variables = jax.device_put(variables.replace(params=params))
    levels = [ngrams.Level(**level) for _, level in sorted(variables.stats["ngrams"].items())]

    @functools.partial(jax.jit, static_argnums=1)
    def log_chances(seen, start):
        """The network gets nothing but what a sampler has by then."""
        own = seen[:, start : start + block]
        states = jax.vmap(lambda x: ngrams.after(levels, ngrams.start(levels), x))(seen[:, :start])
        guess = jax.vmap(functools.partial(ngrams.posterior, levels))(states, own)[:, None]
        chunk = seen.at[:, start:].set(MASK) if request.param else None
        inputs = (own[:, None], jnp.array([start]), chunk, guess, None)
        return jax.nn.log_softmax(task._network.apply({"params": params["network"]}, *inputs))[:, 0]

    nats = np.zeros((LENGTH // block, math.factorial(block), len(EVERY)))
    for number, start in enumerate(range(0, LENGTH, block)):
        for i, order in enumerate(itertools.permutations(range(start, start + block))):
            seen = np.where(np.arange(LENGTH) < start, EVERY, MASK)
            for place in order:
                chances = np.asarray(log_chances(seen, start))[:, place - start]
                nats[number, i] -= chances[np.arange(len(EVERY)), EVERY[:, place]]
                seen[:, place] = EVERY[:, place]
    exact = -(special.logsumexp(-nats, axis=1) - math.log(nats.shape[1])).sum(axis=0)
    return task, variables, nats.mean(axis=1).sum(axis=0), exact


def test_the_estimates_mean_is_the_enumerated_bound_which_is_never_under_the_truth(tiny):
    task, variables, bound, exact = tiny
    assert np.exp(-exact).sum() == pytest.approx(1, abs=1e-5)
    assert (bound > exact - 1e-6).all()
    gap = (bound - exact).max()
    assert gap < 1e-6 if task.config.model.block_length == 1 else gap > 0.1

    each = 800
    batch = {"tokens": np.repeat(EVERY, each, axis=0), "bytes": np.ones(len(EVERY) * each, int)}
    uniforms = np.tile((np.arange(each) + 0.5) / each, len(EVERY))
    context = vdm.Context(jax.random.split(jax.random.key(0), len(uniforms)), uniforms)
    bits = np.array(jax.jit(task.loss)(variables, batch, context).total, float)
    nats = bits.reshape(-1, each) * math.log(2)
    errors = nats.std(axis=1) / each**0.5 + 1e-5
    assert np.abs((nats.mean(axis=1) - bound) / errors).max() < 4
    assert nats.mean() == pytest.approx(bound.mean(), abs=4 * np.linalg.norm(errors) / len(errors))


def test_the_samplers_frequencies_are_the_enumerated_distribution(tiny):
    task, variables, _, exact = tiny
    keys, masked = jax.random.split(jax.random.key(0), DRAWS), jnp.full((DRAWS, LENGTH), MASK)
    drawn = jax.jit(task.sample, static_argnums=2)(variables, keys, LENGTH, tokens=masked)
    counts = np.bincount(np.ravel_multi_index(drawn.T, [CHOICES] * LENGTH), minlength=len(EVERY))
    expected = DRAWS * special.softmax(-exact)
    cells = np.where(expected < 5, expected.argmax(), np.arange(len(EVERY)))  # χ² needs a few.
    pooled = [np.bincount(cells, x)[np.unique(cells)] for x in (counts, expected)]
    assert len(pooled[0]) > 20 and stats.chisquare(*pooled).pvalue > 0.001

    def is_exact(steps, *tokens):
        request = vdm.SampleRequest({"tokens": np.array([tokens])})
        return task.describe_samples(steps, request)["is_models_distribution"]

    block = task.config.model.block_length or LENGTH
    assert is_exact(LENGTH, *[MASK] * LENGTH) and is_exact(LENGTH, 0, MASK, MASK, -1)
    assert is_exact(1, *[MASK] * LENGTH) == (block == 1)
    assert is_exact(LENGTH, 0, MASK, MASK, 0) == (block == LENGTH)
    assert not is_exact(LENGTH, *[MASK] * 2 * LENGTH)


def markov_corpus(folder):
    """Returns it with the true chain's bits for each letter of the test file, in chunks of 16."""
    random, moves = np.random.default_rng(0), np.array([[5, 4, 1], [1, 2, 7], [6, 1, 3]]) / 10
    usual, tokens = np.linalg.matrix_power(moves, 100)[0], [0]
    for u in random.random(63_999):
        tokens.append(int(moves[tokens[-1]].cumsum().searchsorted(u)))
    letters, test = "".join("abc"[x] for x in tokens), np.reshape(tokens[-16_000:], (-1, 16))
    bits = -np.log2(usual[test[:, 0]]).sum() - np.log2(moves[test[:, :-1], test[:, 1:]]).sum()
    splits = {"train.txt": letters[:-16_000], "test.txt": letters[-16_000:]}
    return text.folder(folder, splits), bits / test.size


@pytest.mark.parametrize(
    ("block", "counted", "slack"),
    [
        (0, 12, 0.03),
        (4, 0, 0.06),
        pytest.param(0, 0, 0.1, marks=pytest.mark.slow),
        pytest.param(1, 0, 0.04, marks=pytest.mark.slow),
        pytest.param(4, 12, 0.03, marks=pytest.mark.slow),
    ],
)
def test_a_markov_chain_scores_near_its_entropy_and_never_under(block, counted, slack, tmp_path):
    path, truth = markov_corpus(tmp_path / "chain")
    keys = {"model.block_length": block, "model.ngrams": counted, "model.width": 16}
    keys |= {"data.tokenizer": text.letters(tmp_path / "tokenizer.json", "abc"), "weights": "raw"}
    keys |= {"training.num_steps_train": 20 if counted else 500, "training.batch_size_train": 16}
    keys |= {"training.batch_size_eval": 250, "training.eval_repeats": 16}
    keys |= {"optimizer.lr_schedule": "linear", "model.count_weights": False}
    result = train(text.config(path, keys), tmp_path / "run")
    bits, error = result["eval_bits_per_byte"], result["eval_bits_per_byte_stderr"]
    assert 0 < error < 0.02 or block == 1
    assert truth - 3 * error < bits < truth + slack + 3 * error
    assert result["eval_perplexity"] == pytest.approx(2**bits, rel=1e-3)
    assert result["bytes_left_out"] == 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It has a tokeniser, whose file is gone."""
    folder, documents = tmp_path_factory.mktemp("text"), text.documents(60)
    keys = {"data.tokenizer": text.byte_pairs(folder / "tokenizer.json", documents)}
    keys |= {"model.ngrams": 64, "sample.count": 4, "statistics.count": 4, "sample.prompt": "<b>"}
    keys |= {"sample.length": 60}
    result = train(text.config(text.folder(folder / "text", documents), keys), folder / "run")
    (folder / "tokenizer.json").rename(folder / "moved.json")
    return result


def test_a_run_shows_its_samples_as_text_and_gives_their_figures(trained, main, tmp_path):
    run = Path(trained["workdir"])
    shown = (run / "samples/00000004.txt").read_text()
    assert shown.count("] <b>") == 4 and " cat" in shown
    events = EventAccumulator(str(run)).Reload()
    assert b"    [3] <b>" in events.Tensors("samples")[0].tensor_proto.string_val[0]
    assert not trained["samples"]["is_models_distribution"]  # They are longer than a chunk.
    assert trained["eval_copied_share"] == 0
    assert 2 < trained["baseline_sample_entropy"] < trained["eval_sample_entropy"] < 6
    assert trained["eval_bits_per_token"] > 2 * trained["eval_bits_per_byte"]

    report = main("--mode=report", f"--workdir={run.parent}", f"--output={tmp_path}/r.html").result
    page = Path(report["output"]).read_text()
    assert "[0] &lt;b&gt;" in page and "eval_bits_per_byte" in page


def test_an_export_continues_prompts_and_fills_gaps_without_any_other_file(trained, main, tmp_path):
    main("--mode=export", f"--checkpoint={trained['workdir']}", f"--output={tmp_path}/export")
    model, long = vdm.load(tmp_path / "export"), " ".join(["a café"] * 20)
    prompts = ["the…mat…", long]
    filled, continued = model.sample(2, prompt=prompts, length=0, gap_length=3)
    assert filled.startswith("the") and "mat" in filled and "…" not in filled
    assert len("themat") + 6 <= len(filled) < 50
    assert continued.startswith(long) and len(continued) >= len(long) + 8
    # A sample depends on no other prompt, though that one needs more windows.
    assert model.sample(1, prompt=prompts[0], length=0, gap_length=3) == [filled]

    (tmp_path / "prompts.txt").write_text(f"{prompts[0]}\n")
    keys = {"prompt": "", "prompt_file": tmp_path / "prompts.txt", "length": 0, "gap_length": 3}
    flags = [f"--config.sample.{name}={x}" for name, x in (keys | {"count": 1}).items()]
    flags += ["--mode=sample", f"--checkpoint={tmp_path}/export"]
    assert main(*flags, f"--output={tmp_path}/exact").result["is_models_distribution"]
    assert (tmp_path / "exact/00000.txt").read_bytes().decode() == filled
    other = main(*flags, f"--output={tmp_path}/sure", "--config.sample.order=confidence").result
    line = json.loads((tmp_path / "sure/samples.jsonl").read_text())
    assert line["order"] == "confidence" and not other["is_models_distribution"]


def test_evaluation_needs_the_models_own_tokeniser(trained, main, tmp_path):
    flags = ("--mode=eval", f"--checkpoint={trained['workdir']}", "--config.statistics.count=0")
    assert "tokenizer.json, which doesn't exist" in main(*flags).stderr
    other = text.letters(tmp_path / "other.json", "abc")
    assert "isn't the one" in main(*flags, f"--config.data.tokenizer={other}").stderr
    moved = Path(trained["workdir"]).with_name("moved.json")
    result = main(*flags, f"--config.data.tokenizer={moved}").result
    assert result["eval_bits_per_byte"] == pytest.approx(trained["eval_bits_per_byte"])


def test_fine_tuning_counts_the_new_text_and_leaves_out_what_the_weights_saw(trained, tmp_path):
    run = Path(trained["workdir"])
    path = text.folder(tmp_path / "text", {"train.txt": "zebra " * 99})
    keys = {"training.init_from": str(run), "data.tokenizer": str(run.with_name("moved.json"))}
    keys |= {"model.ngrams": 32, "data.eval_path": str(run.with_name("text"))}
    result = train(text.config(path, keys), tmp_path / "run")
    assert result["excluded"] > 4 * result["examples"] > 0
    (sample,) = vdm.load(tmp_path / "run").sample(1, length=60)
    assert "zebra" in sample and "cat" not in sample

    # This one has the same shapes, but x and y have changed places.
    content = run.with_name("moved.json").read_text()
    swapped = content.replace('"x":', "\0").replace('"y":', '"x":').replace("\0", '"y":')
    (tmp_path / "other.json").write_text(swapped)
    with pytest.raises(vdm.UserError, match="isn't the one that these weights"):
        train(
            text.config(path, keys | {"data.tokenizer": str(tmp_path / "other.json")}),
            tmp_path / "b",
        )


def test_a_model_that_has_learnt_its_text_by_heart_has_its_samples_called_copies(tmp_path):
    path = text.folder(tmp_path / "text", ["abcdefghijklmnopqrstuvwxyz" * 50_000])
    keys = {"model.ngrams": 64, "statistics.count": 2, "sample.length": 100, "model.depth": 0}
    keys |= {"model.block_length": 2, "optimizer.learning_rate": 1e-6}
    result = train(text.config(path, keys), tmp_path / "run")
    assert result["eval_copied_share"] == 1 and result["split"] == "train"
    assert result["eval_sample_entropy"] == pytest.approx(math.log2(26), abs=0.02)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model.block_length": 5}, "must divide data.chunk_length, 16"),
        ({"model.context_depth": 1}, "needs a model.block_length"),
        ({"data.dataset": "digits", "data.path": "", "data.chunk_length": 256}, "--config=text"),
    ],
)
def test_keys_that_do_not_fit_are_refused(keys, words, main):
    assert words in main(*as_flags(text.config("text.txt", keys)), "--dry_run").stderr


def test_another_task_is_sent_to_the_recipe_for_text(main):
    keys = {"task": "masked", "data": {"dataset": "text", "path": "text.txt"}}
    assert "Use --config=text." in main(*as_flags(keys), "--dry_run").stderr
