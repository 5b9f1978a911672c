"""Tables of files or URLs, as JSON Lines or as CSV in its usual dialects."""

import csv
import io
import itertools
import json
from collections.abc import Iterator
from typing import IO, NamedTuple, TypeAlias

from vdm.data.ingest.entries import Facts, Reading, facts_in
from vdm.errors import UserError

_DELIMITERS = ",;\t|"
_MOST_LINES_BEFORE_HEADER = 50


class TableRecord(NamedTuple):
    image: str
    facts: Facts
    line: int


TableRecords: TypeAlias = Iterator[TableRecord]


def records(file: IO[bytes], name: str, reading: Reading) -> TableRecords:
    try:
        with io.TextIOWrapper(file, encoding="utf-8-sig", newline="") as text:
            head = list(itertools.islice(text, _MOST_LINES_BEFORE_HEADER))
            lines = itertools.chain(head, text)
            if "".join(head).lstrip().startswith("{") or name.lower().endswith(".jsonl"):
                yield from _json_lines(lines, name, reading)
            else:
                yield from _delimited(head, lines, name, reading)
    except UnicodeDecodeError as error:
        raise not_utf8(name) from error


def not_utf8(name: str) -> UserError:
    return UserError(
        f'{name} isn\'t UTF-8 text. Save it again as UTF-8, which Excel calls "CSV UTF-8".'
    )


def is_url(text: str) -> bool:
    return text.strip().lower().startswith(("http://", "https://"))


def _json_lines(lines: Iterator[str], name: str, reading: Reading) -> TableRecords:
    is_first = True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            roles = reading.columns(record.keys(), name if is_first else "")
        except UserError:
            raise
        except (ValueError, AttributeError) as error:
            raise UserError(
                f"{name}, line {number}, isn't one JSON object: {line[:80]!r}"
            ) from error
        if is_first and "image" not in roles:
            raise _no_image_column(name)
        is_first = False
        image = record.get(roles.get("image")) or ""
        yield TableRecord(str(image).strip(), facts_in(record, roles), number)


def _delimited(head: list[str], lines: Iterator[str], name: str, reading: Reading) -> TableRecords:
    first, delimiter, header = _header(head, name, reading)
    roles = reading.columns(header, name)
    # Lists without a header, such as Conceptual Captions', don't quote.
    quoting = csv.QUOTE_NONE if first == 0 and delimiter == "\t" else csv.QUOTE_MINIMAL
    rows = csv.reader(
        itertools.islice(lines, first, None),
        delimiter=delimiter,
        quoting=quoting,  # type: ignore[arg-type]
        skipinitialspace=True,
        strict=True,
    )
    try:
        for cells in rows:
            line = first + rows.line_num
            if not "".join(cells).strip() or cells == header:
                continue
            if "".join(cells[len(header) :]).strip():
                raise UserError(
                    f"{name}, line {line}, has {len(cells)} cells under {len(header)} names. Put "
                    f"text that holds {delimiter!r} in double quotes."
                )
            record = dict(zip(header, cells, strict=False))
            yield TableRecord(record.get(roles["image"], "").strip(), facts_in(record, roles), line)
    except csv.Error as error:
        raise UserError(
            f"{name} has a misplaced quote by line {first + rows.line_num} ({error}). Inside "
            "quoted text, write each quote twice."
        ) from error


def _header(head: list[str], name: str, reading: Reading) -> tuple[int, str, list[str]]:
    """How many lines come before the rows, the delimiter, and the columns' names."""
    lone = None
    for number, line in enumerate(head):
        readings = {
            d: next(csv.reader([line], delimiter=d, skipinitialspace=True), []) for d in _DELIMITERS
        }
        for delimiter, cells in sorted(readings.items(), key=lambda pair: -len(pair[1])):
            if "image" in reading.columns(cells):
                if sum(map(bool, cells)) > 1:
                    return number + 1, delimiter, cells
                lone = lone or (number + 1, delimiter, cells)  # or a title, such as "Image"
        if not lone and (first_row := _columns_by_content(line)):
            return 0, *first_row
    if lone:
        return lone
    raise not_utf8(name) if "\0" in "".join(head) else _no_image_column(name)


def _columns_by_content(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the columns, if the line is a URL, alone or with a caption."""
    if is_url(line) and len(line.split()) == 1:  # a comma may be part of it
        return "\t", ["url"]
    delimiter = "\t" if "\t" in line else ","
    cells = next(csv.reader([line], delimiter=delimiter), [])
    names = ["url" if is_url(cell) else "caption" for cell in cells]
    return (delimiter, names) if sorted(names) == ["caption", "url"] else None


def _no_image_column(name: str) -> UserError:
    return UserError(
        f"{name} has no column that names the images. Call it file_name or url, or give its name "
        "as data.image_column."
    )
