"""What goes into a paper: the table in LaTeX, and each chart as a PDF with its data."""

import collections
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np

from vdm.io import images, tables
from vdm.reports import ablation, charts, page
from vdm.reports.charts import Chart
from vdm.reports.comparing import Comparison, SettingRow

_WIDTH, _HEIGHT = 3.25, 2.3  # One column of a paper, in inches.
_MOST_IN_A_LEGEND = 10
# Publishers refuse Type 3 fonts, and a user's text must not be read as mathematics.
_STYLE: Any = {"pdf.fonttype": 42, "font.size": 8, "legend.fontsize": 7, "text.parse_math": False}
_NAMES = {"eval_bpd": "bits/dim"}


def table(comparison: Comparison) -> bytes:
    """Has only the arms, if there are any. What all rows share goes into the caption."""
    rows = _shown(comparison)
    keys = _keys(comparison, rows)
    columns = {"arm": [row.arm.name for row in rows if row.arm]} if rows[0].arm else {}
    sweeps = [row.arm.sweep.rpartition("/")[2] for row in rows if row.arm]
    columns = {"ablation": sweeps} | columns if len(set(sweeps)) > 1 else columns
    columns |= {key: [row.setting[key] for row in rows] for key in keys}
    bold = []
    for name in dict.fromkeys(name for row in rows for name in row.metrics):
        bold += [(i, len(columns)) for i, row in enumerate(rows) if row.best_in == name]
        figures = (row.metrics.get(name, (None, None)) for row in rows)
        columns[_title(name)] = [page.with_spread(*pair) for pair in figures]
        if any(name in row.differences for row in rows):
            cells = [page.with_interval(row.differences.get(name)) for row in rows]
            columns[f"Δ {_title(name)} [95% interval]"] = cells

    caption = []
    if len({row.figure for row in rows}) == 1:
        source, _, label = rows[0].figure.partition(", ")
        dataset = rows[0].runs[0].evaluation.get("dataset", "the data")
        caption += [
            f"Evaluated on {dataset}: {label}{', in training' * (source != 'full')}."
        ] * bool(label)
    else:
        columns["evaluation"] = [row.figure for row in rows]
    if len(seeds := {row.seeds for row in rows}) > 1:
        columns["seeds"] = [str(row.seeds) for row in rows]
    over = f"{rows[0].seeds} seeds" if len(seeds) == 1 else "seeds"
    spread = f"Each figure is the mean ± the standard deviation over {over}."
    caption.append(spread if max(seeds) > 1 else "Each figure is of one seed.")
    for name in dict.fromkeys(row.arm.name for row in rows if row.arm and row.is_baseline):
        caption.append(f"The baseline is {name}.")
    caption += ablation.notes(rows)
    if any(row.differences for row in rows):
        caption.append("It is in bold." if bold else "Here there is none.")
    cells_by_row = zip(*columns.values(), strict=True)
    return tables.latex_bytes(list(columns), cells_by_row, " ".join(caption), bold)


def figures(comparison: Comparison, drawn: Iterable[Chart]) -> Iterator[tuple[str, bytes]]:
    """Yields the name and the content of each file."""
    rows, used = _shown(comparison), collections.Counter[str]()
    keys = _keys(comparison, rows)
    names = {row.number: _name(row, keys) for row in rows}
    for chart in drawn:
        if lines := [line for line in chart.lines if line[0] in names]:
            stem = _file_name(f"{chart.y_label} by {chart.x_label}")
            used[stem] += 1
            stem += f"_{used[stem]}" * (used[stem] > 1)
            points = (
                [names[number], line, *map(float, point)]
                for line, (number, *xy) in enumerate(lines)
                for point in zip(*xy, strict=True)
            )
            header = ["setting", "line", chart.x_label, chart.y_label]
            yield f"{stem}.csv", tables.csv_bytes(header, points)
            yield f"{stem}.pdf", _pdf(_draw_lines, chart._replace(lines=lines), names)
    for metric in dict.fromkeys(name for row in rows for name in row.differences):
        found = [(_name(x, keys), *x.differences[metric]) for x in rows if metric in x.differences]
        stem = _file_name(f"{metric} differences")
        yield f"{stem}.csv", tables.csv_bytes(["arm", "difference", "margin", "seeds"], found)
        yield f"{stem}.pdf", _pdf(_draw_differences, found, metric)


def _pdf(draw: Any, *arguments: Any) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, file = images.figure(_WIDTH, _HEIGHT), io.BytesIO()
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, *arguments)
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return file.getvalue()


def _draw_lines(axes: Any, chart: Chart, names: dict[int, str]) -> None:
    """Seeds with the same x are their mean, in a band from the least to the most."""
    handles = {}
    for number, name in names.items():
        own, colour = [line[1:] for line in chart.lines if line[0] == number], charts.colour(number)
        if len(own) > 1 and all(np.array_equal(x, own[0][0]) for x, _ in own):
            x, each = own[0][0], np.array([y for _, y in own])
            axes.fill_between(x, each.min(0), each.max(0), color=colour, alpha=0.2, linewidth=0)
            own = [(x, each.mean(axis=0))]
        for x, y in own:
            (handles[name],) = axes.plot(x, y, color=colour, marker=charts.marker(x), linewidth=1)
    axes.set(xlabel=chart.x_label, ylabel=_title(chart.y_label))
    charts.set_scales(axes, chart)
    if 1 < len(handles) <= _MOST_IN_A_LEGEND:
        axes.legend(handles.values(), handles, frameon=False).set_in_layout(False)


def _draw_differences(axes: Any, found: Sequence[Any], metric: str) -> None:
    names, values, margins, _ = zip(*found, strict=True)
    axes.figure.set_figheight(0.6 + 0.2 * len(names))
    axes.errorbar(values, range(len(names)), xerr=[x or 0 for x in margins], fmt="o", markersize=3)
    axes.axvline(0, color="0.5", linewidth=0.6)
    axes.set_yticks(range(len(names)), [name[:28] for name in names])
    axes.set(xlabel=f"difference in {_title(metric)}", ylim=(len(names) - 0.5, -0.5))


def _shown(comparison: Comparison) -> list[SettingRow]:
    return [row for row in comparison.rows if row.arm] or comparison.rows


def _keys(comparison: Comparison, rows: Sequence[SettingRow]) -> list[str]:
    """An arm's name stands for its own keys, so only those of the grid are left."""
    swept = {name for row in rows if row.arm for name, _ in row.arm.setting}
    return [key for key in comparison.keys if key in swept or not rows[0].arm]


def _name(row: SettingRow, keys: Sequence[str]) -> str:
    values = [f"{key.rpartition('.')[2]}={row.setting[key]}" for key in keys]
    return ", ".join([row.arm.name, *values] if row.arm else values) or str(row.number)


def _file_name(words: str) -> str:
    return re.sub(r"\W+", "_", words.replace("γ", "gamma"), flags=re.ASCII).strip("_")[:100]


def _title(metric: str) -> str:
    return _NAMES.get(metric, metric.removeprefix("eval_"))
