"""Tables as CSV and as LaTeX. Text stays text in both."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*-`'"}  # which would join with what comes before
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    | dict.fromkeys(map(chr, range(32)), " ")
)


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """An apostrophe goes before text that a spreadsheet would run as a formula."""

    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in (header, *rows))
    return text.getvalue().encode(errors="backslashreplace")


def latex_bytes(header: Sequence[str], rows: Iterable[Sequence[str]]) -> bytes:
    """A `tabular` that needs no package."""
    top, *body = (" & ".join(x.translate(_LATEX) for x in row) + r" \\" for row in (header, *rows))
    begin = rf"\begin{{tabular}}{{{'l' * len(header)}}}"
    lines = [begin, r"\hline", top, r"\hline", *body, r"\hline", r"\end{tabular}", ""]
    return "\n".join(lines).encode(errors="replace")
