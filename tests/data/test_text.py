"""Files of text, as people save them, against the strings that were written."""

import gzip
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, normalizers

import vdm
from tests.support import as_flags, text
from vdm.data import held_out, passages

DOCUMENTS = text.documents(80)


def dataset(path, changes=None):
    return vdm.Experiment(
        text.config(path, {"data.validation_share": 0.1} | (changes or {}))
    ).dataset


def stream(split):
    tokens = split[:]["tokens"].ravel()
    return tokens[tokens >= 0]


def documents_in(split):
    *documents, rest = stream(split).astype(np.uint8).tobytes().split(b"\xff")
    assert not rest
    return [document.decode() for document in documents]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return dataset(text.folder(tmp_path_factory.mktemp("clean"), DOCUMENTS))


def test_documents_are_packed_with_their_ends_and_held_out_whole(clean):
    found = {name: documents_in(split) for name, split in clean.splits.items()}
    assert sorted(x for own in found.values() for x in own) == sorted(DOCUMENTS)
    assert 6 <= len(found["test"]) <= 10 and 5 <= len(found["validation"]) <= 10
    for name, split in clean.splits.items():
        assert split[:]["bytes"].sum() == len("".join(found[name]).encode())


def test_training_draws_chunks_at_every_offset(clean):
    train, count = clean.splits["train"], len(clean.splits["train"])
    whole = np.append(stream(train), [-1] * 32)
    for offset in (0, 7, 15):
        batch = train.all_fields(np.arange(count), np.full(count, (offset + 0.5) / 16))
        expected = whole[offset : offset + 16 * (count - 1)].reshape(-1, 16)
        np.testing.assert_array_equal(batch["tokens"][:-1], expected)
        assert batch["tokens"][-1, 0] >= 0
        np.testing.assert_array_equal(batch["bytes"][:-1], (expected % 256 < 255).sum(axis=1))


def as_lines(**options):
    return "".join(json.dumps({"id": 1, "text": x}, **options) + "\r\n" for x in DOCUMENTS)


def each(encode, ending=".txt"):
    return {f"{i:03}{ending}": encode(x) for i, x in enumerate(DOCUMENTS)}


SAVED = {
    "windows": (each(lambda x: x.replace("\n", "\r\n").encode("utf-8-sig")), {}),
    "utf-16": (each(lambda x: x.encode("utf-16")), {"data.encoding": "utf-16"}),
    "gzip": (each(lambda x: gzip.compress(x.encode()), ".txt.gz"), {}),
    "with others": (each(str.encode) | {"a.png": b"\x89PNG", "b.txt": b"", ".DS_Store": b"\0"}, {}),
    "json lines": ({"all.jsonl": as_lines() + '\n{"text": null}'}, {}),
    "json lines, zipped": ({"a.json.gz": gzip.compress(as_lines(ensure_ascii=False).encode())}, {}),
    "parquet": ({"a.parquet": pd.DataFrame({"n": 1, "Content": DOCUMENTS}).to_parquet()}, {}),
    "a named column": (
        {"a.parquet": pd.DataFrame({"text": "no", "story": DOCUMENTS}).to_parquet()},
        {"data.text_column": "story"},
    ),
}


@pytest.mark.parametrize("how", SAVED)
def test_each_way_of_saving_gives_the_clean_files_data(how, clean, tmp_path, caplog):
    files, keys = SAVED[how]
    assert dataset(text.folder(tmp_path, files), keys).fingerprint == clean.fingerprint
    unused = {
        "with others": ["a.png: it is of the type", "b.txt: 1 of its"],
        "parquet": ["column n"],
    }
    assert all(words in caplog.text for words in unused.get(how, []))


@pytest.mark.parametrize(
    ("files", "keys", "words"),
    [
        ({"a.txt": "café".encode("cp1252")}, {}, r"a\.txt isn't utf-8 .*data\.encoding=cp1252"),
        ({"a.txt": "cafe".encode("utf-16")}, {}, r"a\.txt isn't utf-8"),
        ({"a.txt": "cafe".encode("utf-16-le")}, {}, r"a\.txt has zero bytes"),
        ({"a.txt": "x"}, {"data.encoding": "klingon"}, "klingon, which is unknown"),
        ({"a.txt": ""}, {}, "holds no text to train on. a.txt: 1 of its documents are empty"),
        ({"a.pdf": "%PDF"}, {}, "holds no text to train on. a.pdf: it is of the type"),
        ({"a.txt.gz": gzip.compress(b"abc" * 99)[:-9]}, {}, r"Can't read .*a\.txt\.gz"),
        ({"a.jsonl": '{"text": "a"}\n{"text": "b'}, {}, r"Line 2 of .*a\.jsonl isn't JSON"),
        ({"a.json": '[{"text": "a"}]'}, {}, "Line 1 of .* must be one record"),
        ({"a.jsonl": '{"text": ["a"]}'}, {}, "has a list as its text"),
        ({"a.jsonl": '{"q": "a", "a": "b"}'}, {}, "has q, a, and no text. .*data.text_column"),
        ({"training.txt": "An essay.", "b.txt": "Another."}, {}, "9 bytes are in a train split"),
        ({"a.parquet": "PAR1"}, {}, "as Parquet"),
        ({"a.txt": "x"}, {"data.text_column": "text"}, "no file is JSON lines or Parquet"),
        ({"a.txt": "x" * 99}, {"data.validation_size": 5}, "over half of the text"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(files, keys, words, tmp_path):
    with pytest.raises(vdm.UserError, match=words):
        dataset(text.folder(tmp_path, files), keys)


def test_one_enormous_line_is_cut_at_characters_and_loses_nothing(tmp_path):
    line = "".join(np.random.default_rng(0).choice(list("aé語🙂"), 1_000_000))
    path = text.folder(tmp_path, [line]) / "000.txt"
    splits = dataset(path, {"data.chunk_length": 1024}).splits
    parts = [documents_in(splits[name])[0] for name in ("train", "validation", "test")]
    assert "".join(parts) == line and len(parts[2]) == pytest.approx(100_000, rel=0.01)

    # Under another share, part of what was trained on would be held out.
    record = held_out.record_of(dataset(path, {"data.validation_share": 0}))
    for share, is_seen in ((0.05, False), (0.2, True)):
        other = dataset(path, {"data.test_share": share, "data.validation_share": 0})
        assert held_out.seen(other, record)["test"].any() == is_seen


def test_files_named_for_splits_are_those_and_lose_what_training_has(tmp_path, main):
    train, validation, test = (" ".join(text.documents(5, seed)) for seed in range(3))
    copied, leaked = train[300:500], test[:150]
    files = {"wiki.train.txt": train, "wiki.test.txt": test[:700] + copied + test[700:]}
    files |= {"wiki.valid.txt": validation + leaked, "README.md": "About"}
    splits = dataset(text.folder(tmp_path / "text", files)).splits
    assert documents_in(splits["train"]) == [train]
    (kept,) = documents_in(splits["test"])
    assert kept.startswith(test[:650]) and kept.endswith(test[750:])
    assert len(test) - 32 <= len(kept) <= len(test)
    assert validation.encode().startswith(bytes(stream(splits["validation"])[:-18].tolist()))

    flags = as_flags(text.config(tmp_path / "text"))
    result = main("--mode=data", *flags, f"--workdir={tmp_path}").result
    assert result["bytes"]["test"] == len(kept.encode()) and "README.md" in result["ignored"]
    assert result["bytes_left_out"]["test"] == len(files["wiki.test.txt"].encode()) - len(
        kept.encode()
    )


@pytest.mark.parametrize("seed", range(5))
def test_passages_are_found_as_a_plain_search_finds_them(seed):
    random = np.random.default_rng(seed)
    whole = random.integers(2, size=70_000, dtype=np.uint8).tobytes()
    cuts = [(random.integers(69_000), random.integers(50, 120)) for _ in range(60)]
    wanted = b"".join(whole[start : start + length] for start, length in cuts)

    def in_pieces(data):
        edges = np.sort(random.integers(len(data), size=200))
        return [piece.tobytes() for piece in np.split(np.frombuffer(data, np.uint8), edges)]

    expected = [wanted[i : i + 64] in whole for i in range(0, len(wanted) - 63, 16)]
    found = passages.occur_in(passages.of(in_pieces(wanted)), in_pieces(whole))
    assert found.tolist() == expected and 0.1 < found.mean() < 0.9


def test_a_tokenisers_tokens_stand_for_the_same_text_and_bytes(clean, tmp_path):
    file = text.byte_pairs(tmp_path / "tokenizer.json", DOCUMENTS)
    path, theirs = text.folder(tmp_path / "text", DOCUMENTS), Tokenizer.from_file(file)
    for name, split in dataset(path, {"data.tokenizer": str(tmp_path)}).splits.items():
        documents, end = documents_in(clean.splits[name]), theirs.get_vocab_size()
        assert stream(split).tolist() == [
            i for x in documents for i in (*theirs.encode(x).ids, end)
        ]
        assert split[:]["bytes"].sum() == len("".join(documents).encode())


def test_a_tokeniser_that_loses_text_is_refused(tmp_path):
    tokenizer = Tokenizer.from_file(text.byte_pairs(tmp_path / "tokenizer.json", DOCUMENTS))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = text.config(
        text.folder(tmp_path / "text", DOCUMENTS), {"data.tokenizer": str(tmp_path)}
    )
    with pytest.raises(vdm.UserError, match="bits per byte would be no bound"):
        _ = vdm.Experiment(config).dataset


def test_a_short_copy_of_a_training_document_is_left_out(tmp_path):
    short = [f"Line number {i}." for i in range(400)]
    files = {"train.jsonl": short[:300], "test.jsonl": short[250:350], "valid.jsonl": short[290:]}
    files = {n: "\n".join(json.dumps({"text": x}) for x in own[::-1]) for n, own in files.items()}
    splits = dataset(text.folder(tmp_path / "text", files), {"data.chunk_length": 64}).splits
    assert documents_in(splits["test"]) == short[300:350][::-1]
    assert documents_in(splits["validation"]) == short[350:][::-1]


def test_text8_has_the_papers_splits_and_keeps_its_test_split_whole(tmp_path, caplog):
    content = "abcdefghijklmnopqrstuvwxyz " * 400
    with zipfile.ZipFile(tmp_path / "text8.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("text8", content)
    splits = dataset(tmp_path / "text8.zip", {"data.dataset": "text8"}).splits
    found = [documents_in(splits[name]) for name in ("train", "validation", "test")]
    assert found == [[content[:9720]], [content[9720:10260]], [content[10260:]]]
    assert "results aren't comparable" in caplog.text
