"""Small corpora, and a model of text that trains in seconds."""

import numpy as np
from flax import traverse_util
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

_KEYS = {
    "task": "text",
    "data.dataset": "text",
    "data.chunk_length": 16,
    "model.width": 8,
    "model.depth": 2,
    "model.head_width": 4,
    "model.attention_every": 2,
    "model.taps": 3,
    "model.expansion": 1,
    "training.num_steps_train": 4,
    "training.num_steps_lr_warmup": 0,
    "training.batch_size_train": 8,
    "training.batch_size_eval": 8,
    "training.eval_repeats": 2,
    "optimizer.learning_rate": 0.01,
    "sample.count": 0,
    "statistics.count": 0,
}


def config(path, changes=None):
    return traverse_util.unflatten_dict(_KEYS | {"data.path": str(path)} | (changes or {}), sep=".")


def documents(count, seed=0, words=40):
    """No two share a long passage. Some characters take two bytes, and some four."""
    random = np.random.default_rng(seed)
    known = np.array("the a cat dog naïve café sat ran on mat 🙂 Zoë\n far and near".split(" "))
    return [" ".join(random.choice(known, words + random.integers(words))) for _ in range(count)]


def folder(path, texts):
    """`texts` is a list, or a dict by the files' names."""
    named = texts if isinstance(texts, dict) else {f"{i:03}.txt": x for i, x in enumerate(texts)}
    for name, text in named.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def byte_pairs(path, texts, size=290):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    how = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, how)
    tokenizer.save(str(path))
    return str(path)


def letters(path, alphabet):
    """Each of those letters is a token, and no other is."""
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(path))
    return str(path)
