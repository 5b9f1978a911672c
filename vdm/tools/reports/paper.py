"""What goes into a paper: the table in LaTeX, and each chart as a PDF with its data."""

import collections
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np

from vdm.evaluation import intervals
from vdm.io import images, tables
from vdm.tools.reports import charts, comparing, page
from vdm.tools.reports.charts import Chart, Line
from vdm.tools.reports.comparing import Comparison, SettingRow

_WIDTH, _HEIGHT = 3.25, 2.3  # One column of a paper, in inches.
_MOST_IN_A_LEGEND = 10
# Publishers refuse Type 3 fonts, and a user's text must not be read as mathematics.
_STYLE: Any = {"pdf.fonttype": 42, "font.size": 8, "legend.fontsize": 7, "text.parse_math": False}
_NAMES = {"eval_bpd": "bits/dim", "eval_bits_per_byte": "bits/byte"}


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
        columns[_title(name)] = [page.with_margin(row.metrics.get(name)) for row in rows]
        if differences := [row.differences[name] for row in rows if name in row.differences]:
            has_seeds = any(found.seeds > 1 for found in differences)
            held = "95% interval" if has_seeds else "evaluation's noise alone, 95%"
            cells = [page.with_interval(row.differences.get(name)) for row in rows]
            columns[f"Δ {_title(name)} [{held}]"] = cells

    caption = []
    if len({row.figure for row in rows}) == 1:
        source, _, label = rows[0].figure.partition(", ")
        dataset = rows[0].runs[0].evaluation.get("dataset", "the data")
        if label:
            when = "" if source == "full" else ", in training"
            caption.append(f"Evaluated on {dataset}: {label}{when}.")
    else:
        columns["evaluation"] = [row.figure for row in rows]
    if len(seeds := {row.seeds for row in rows}) > 1:
        columns["seeds"] = [str(row.seeds) for row in rows]
    over = f"{rows[0].seeds} seeds" if len(seeds) == 1 else "seeds"
    caption.append(
        f"Each figure is {f'the mean over {over}' if max(seeds) > 1 else 'of one seed'}."
    )
    for name in dict.fromkeys(row.arm.name for row in rows if row.arm and row.is_baseline):
        caption.append(f"The baseline is {name}.")
    caption += comparing.notes(rows)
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
        if lines := [line for line in chart.lines if line.number in names]:
            stem = _file_name(f"{chart.y_label} by {chart.x_label}")
            used[stem] += 1
            if used[stem] > 1:
                stem += f"_{used[stem]}"
            points = (
                [
                    names[line.number],
                    i,
                    float(x),
                    float(y),
                    None if np.isnan(error) else float(error),
                ]
                for i, line in enumerate(lines)
                for x, y, error in np.broadcast(line.x, line.y, line.stderr)
            )
            header = ["setting", "line", chart.x_label, chart.y_label, "stderr"]
            yield f"{stem}.csv", tables.csv_bytes(header, points)
            yield f"{stem}.pdf", _pdf(_draw_lines, chart._replace(lines=lines), names)
    for metric in dict.fromkeys(name for row in rows for name in row.differences):
        each = ((_name(row, keys), row.differences.get(metric)) for row in rows)
        found = [(name, x.value, x.margin, x.seeds) for name, x in each if x]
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
    """Seeds with the same x and a known Monte Carlo error are their mean, in its 95% interval."""
    handles, bands = {}, []
    for number, name in names.items():
        own, colour = [line for line in chart.lines if line.number == number], charts.colour(number)
        if pooled := mean_and_margin(own):
            mean, margin = pooled
            bands.append((own[0].x, mean - margin, mean + margin, colour))
            own = [own[0]._replace(y=mean)]
        for line in own:
            style = {"color": colour, "marker": charts.marker(line.x), "linewidth": 1}
            (handles[name],) = axes.plot(line.x, line.y, **style)
    axes.set(xlabel=chart.x_label, ylabel=_title(chart.y_label))
    for *band, colour in bands:
        axes.fill_between(*band, color=colour, alpha=0.2, linewidth=0)
    charts.set_scales(axes, chart)
    if 1 < len(handles) <= _MOST_IN_A_LEGEND:
        axes.legend(handles.values(), handles, frameon=False).set_in_layout(False)


def mean_and_margin(seeds: Sequence[Line]) -> tuple[np.ndarray, np.ndarray] | None:
    """The curves don't say how much of their Monte Carlo error they share, so all of it counts."""
    if len(seeds) < 2 or not all(np.array_equal(line.x, seeds[0].x) for line in seeds):
        return None
    each, count = np.array([line.y for line in seeds]), len(seeds)
    shared = np.mean([np.broadcast_to(line.stderr, line.y.shape) for line in seeds], axis=0) ** 2
    if np.isnan(shared).all():
        return None
    seen, repeats = each.var(axis=0, ddof=1) / count, min(line.repeats for line in seeds)
    return each.mean(axis=0), intervals.margin(seen, count, shared, repeats)


def _draw_differences(axes: Any, found: Sequence[Any], metric: str) -> None:
    names, values, margins, _ = zip(*found, strict=True)
    axes.figure.set_figheight(0.6 + 0.2 * len(names))
    errors = np.array(margins, float)  # An unknown one has no bar.
    axes.errorbar(values, range(len(names)), xerr=errors, fmt="o", markersize=3)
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
