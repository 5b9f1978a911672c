"""Tables as CSV and as LaTeX. Text stays text in both."""

import csv
import io
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_CAPITALS = "Gamma Delta Theta Xi Pi Sigma Phi Psi Omega".split()
_GREEK = [
    *map(str.lower, _CAPITALS),
    *"alpha beta epsilon zeta eta kappa mu nu rho tau chi".split(),
]
_SIGNS = {"−": "-", "λ": r"\lambda", "Λ": r"\Lambda", "≤": r"\le", "≥": r"\ge", "≠": r"\ne"}
_SIGNS |= {"≈": r"\approx", "∞": r"\infty", "√": r"\surd", "′": "'"}
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*-`'"}  # These would join with what comes before.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    | dict.fromkeys(map(chr, range(32)), " ")
    | {sign: f"${name}$" for sign, name in _SIGNS.items()}
    | {unicodedata.lookup(f"GREEK SMALL LETTER {x}"): f"$\\{x}$" for x in _GREEK}
    | {unicodedata.lookup(f"GREEK CAPITAL LETTER {x}"): f"$\\{x}$" for x in _CAPITALS}
)
# After a paper's own \begin{document}, \@nodocument is \relax.
_DOCUMENT = r"""\makeatletter
\ifx\@nodocument\relax \def\vdmbegin{} \def\vdmend{}
\else
  \def\vdmbegin{\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}}
  \def\vdmend{\end{document}}
\fi
\makeatother
\vdmbegin
\begin{table}[htbp]
\centering
\caption{%s}
\smallskip
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
\begin{tabular}{%s}
\toprule
%s
\midrule
%s
\bottomrule
\end{tabular}}
\end{table}
\vdmend
"""


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """Returns a CSV file, with an apostrophe before text that a spreadsheet would run."""

    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in (header, *rows))
    return text.getvalue().encode(errors="backslashreplace")


def latex_bytes(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    caption: str,
    bold: Collection[tuple[int, int]] = (),
) -> bytes:
    """Returns a booktabs table that compiles by itself, and that a paper can also `\\input`.

    `bold` has the row and the column of each such cell.
    """

    def line(number: int, cells: Sequence[str]) -> str:
        texts = (x.translate(_LATEX) for x in cells)
        marked = (rf"\textbf{{{x}}}" if (number, i) in bold else x for i, x in enumerate(texts))
        return " & ".join(marked) + r" \\"

    body = "\n".join(line(number, cells) for number, cells in enumerate(rows))
    parts = (caption.translate(_LATEX), "l" * len(header), line(-1, header), body)
    return (_DOCUMENT % parts).encode(errors="replace")
