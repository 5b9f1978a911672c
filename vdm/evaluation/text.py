"""The perplexity of a model of text, and how varied, new and fluent its samples are."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from vdm.data import passages
from vdm.data.text import Corpus
from vdm.evaluation.base import Evaluation, Setup
from vdm.evaluation.sampling import joined, sample_steps
from vdm.pretrained.hub import Repository
from vdm.pretrained.judge import Judge
from vdm.tasks.protocols import Sampling
from vdm.tasks.task import Variables

_HELD_OUT_CHUNKS = 64


class TextFigures:
    """Samples are drawn only at the end of a run, since each token takes a call of the network."""

    settings = ("statistics.count", "sample.")

    def __init__(self, setup: Setup) -> None:
        assert isinstance(setup.task.source, Corpus)
        self._setup, self._corpus, config = setup, setup.task.source, setup.config
        self._sampler = functools.partial(setup.sampler.like, config.statistics.count)
        name = config.statistics.get("judge")
        self._judge = Judge(Repository(name, "statistics.judge")) if name else None

    def add_to(self, found: Evaluation, variables: Variables) -> None:
        config, task = self._setup.config, self._setup.task
        found.subject |= self._corpus.describe(self._setup.split)
        if "eval_bits_per_token" in found.scalars:
            found.add(
                {"perplexity": (mean := np.exp2(found.scalars["eval_bits_per_token"]).item())}
            )
            in_bits = found.deviations["eval_bits_per_token"]
            found.deviations["eval_perplexity"] = [mean * math.log(2) * x for x in in_bits]
        if not (found.train_flops and config.statistics.count and isinstance(task, Sampling)):
            return
        examples, steps = self._setup.examples, sample_steps(config, task)
        sampler = self._sampler(examples)
        texts = joined(sampler(variables, config.sample.seed)).tolist()
        held_out = examples.column("tokens")[:_HELD_OUT_CHUNKS]
        found.subject["samples"] = {"count": len(texts), "steps": steps}
        found.subject["samples"] |= task.describe_samples(steps, sampler.request)
        found.add(self._figures(texts))
        found.add(self._figures(list(map(self._corpus.vocabulary.decode, held_out))), "baseline")
        if len(hashes := np.concatenate([passages.of([text.encode()]) for text in texts])):
            is_copied = passages.occur_in(hashes, self._corpus.training_text())
            found.add({"copied_share": float(is_copied.mean())})
        found.files |= {f"sample-{i}.txt": text.encode() for i, text in enumerate(texts)}

    def _figures(self, texts: Sequence[str]) -> dict[str, float]:
        """A judge rewards repetition, which the entropy of each text's tokens shows."""
        each = [_entropy(self._corpus.vocabulary.encode(text)) for text in texts]
        judged = {"judge_perplexity": self._judge.perplexity(texts)} if self._judge else {}
        return {"sample_entropy": float(np.mean(each)), **judged}


def _entropy(tokens: Sequence[int]) -> float:
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return float(-shares @ np.log2(shares))
