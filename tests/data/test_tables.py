"""Untidy tables give the examples that a clean one does."""

import csv
import io
import unicodedata

import pytest

import vdm
from tests.support.data import (
    CAPTIONS,
    IMAGES,
    LABELS,
    NAMES,
    Loaded,
    encoded,
    json_lines,
    pictures,
    write_folder,
)


def table(header=("file_name", "text", "label"), name=str, extra=(), **dialect):
    text = io.StringIO()
    rows = [header, *zip(map(name, NAMES), CAPTIONS, LABELS, strict=True), *extra]
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


UNTIDY = {
    "clean": table(),
    "a BOM": "\ufeff" + table(),
    "CRLF": table().replace("\n", "\r\n"),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "another header": table(header=(" File Name", "CAPTION", "Class ")),
    "empty rows": "\n,,\n" + table().replace("tile 3,0\n", "tile 3,0\n\n,,\n"),
    "a title": "My images, 2024;;\nImage\n\n" + table(delimiter=";"),
    "Excel's hint": "sep=;\n" + table(delimiter=";"),
    "backslashes": table(name=lambda name: ".\\" + name.replace("/", "\\")),
    "other letter case": table(name=str.upper),
    "macOS's accents": table(name=lambda name: unicodedata.normalize("NFD", name)),
    "labels from pandas": table().replace(",1\n", ",1.0\n"),
    "a repeated header": table(extra=[("file_name", "text", "label")]),
    "JSON with a BOM and CRLF": "\ufeff" + json_lines().replace("\n", "\r\n\r\n"),
}


def assert_clean(loaded):
    assert loaded.by_name("captions") == dict(zip(NAMES, CAPTIONS, strict=True))
    assert loaded.by_name("labels") == dict(zip(NAMES, LABELS, strict=True))


@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_table_gives_the_same_examples(name, tmp_path):
    file = "metadata.jsonl" if "JSON" in name else "Metadata.CSV"
    loaded = Loaded(write_folder(tmp_path, pictures() | {file: UNTIDY[name]}))
    assert_clean(loaded)
    assert loaded.skipped == {}


def test_rows_and_files_without_each_other_are_reported_and_none_reaches_outside(tmp_path):
    secret = write_folder(tmp_path, {"secret.png": encoded(IMAGES[0] // 2)}) / "secret.png"
    rows = [(name, "x", 7) for name in ("gone.png", "../secret.png", secret, NAMES[0], "cut.png")]
    text = table(name=lambda name: tmp_path / "data" / name, extra=rows)
    files = {"metadata.csv": text, "stray.png": secret.read_bytes(), "cut.png": b""}
    loaded = Loaded(write_folder(tmp_path / "data", pictures() | files))
    assert_clean(loaded)
    reasons = {"gone.png": "no such image", "stray.png": "no row", NAMES[0]: "another row"}
    reasons |= {"../secret.png": "outside", str(secret): "outside", "cut.png": "empty"}
    assert len(loaded.facts["skipped"]) == len(reasons)
    assert all(words in loaded.skipped[name] for name, words in reasons.items())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (table().encode("cp1252"), 'UTF-8.*"CSV UTF-8"'),
        (table().encode("utf-16"), "UTF-8"),
        (table().replace("tile 3", "tile, 3"), "line 6, has 4 cells under 3 names"),
        (table().replace("tile 23", '"tile 23'), "misplaced quote"),
        (table(header=("id", "text", "label")), "data.image_column"),
        (table(name=lambda name: name[5:]), "no image that can be used(.|\n)*no such image"),
        ('{"file_name": "a.png"}\n{"file_name": \n', "line 2, isn't one JSON object"),
    ],
    ids=range(7),
)
def test_a_table_that_cannot_be_read_says_why(content, words, tmp_path):
    with pytest.raises(vdm.UserError, match=words):
        Loaded(write_folder(tmp_path, pictures() | {"metadata.csv": content}))


def test_columns_can_be_named(tmp_path):
    write_folder(tmp_path, pictures() | {"metadata.csv": table(header=("id", "says", "is"))})
    keys = {"image_column": "id", "caption_column": "Says"}
    assert_clean(Loaded(tmp_path, **keys, label_column="is"))
    with pytest.raises(vdm.UserError, match=r"label_column is kind, but .* has only id, says, is"):
        Loaded(tmp_path, **keys, label_column="kind")


def test_a_caption_file_that_is_not_utf8_is_named(tmp_path):
    files = {"pics/é 00.txt": "café".encode("cp1252"), "LICENSE.txt": b"\xff"}
    with pytest.raises(vdm.UserError, match=r"00\.txt isn't UTF-8"):
        Loaded(write_folder(tmp_path, pictures() | files))


def test_a_missing_label_renumbers_no_other_and_unlisted_damage_stops_nothing(tmp_path):
    files = {f"unlisted/{i}.png": b"" for i in range(20)}
    files["metadata.csv"] = table().replace("tile 1,1", "tile 1,NA").replace(",2\n", ",10\n")
    labels = Loaded(write_folder(tmp_path, pictures() | files)).by_name("labels")
    assert [labels[name] for name in NAMES[:5]] == [0, -1, 10, 0, 1]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (table().replace("tile 1,1", "tile 1,?"), "'?' is no class number"),
        ("file_name\n", "no rows"),
    ],
    ids=["a stray label", "an empty table"],
)
def test_a_table_that_changes_meaning_gets_a_warning(content, words, tmp_path, caplog):
    Loaded(write_folder(tmp_path, pictures() | {"metadata.csv": content}))
    assert words in caplog.text
