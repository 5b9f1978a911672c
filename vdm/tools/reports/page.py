"""The report as one HTML page, which loads nothing from elsewhere."""

import base64
import functools
import json
import math
import shlex
import time
from typing import Any

import jinja2
import numpy as np

from vdm.config.files import is_recipe
from vdm.config.keys import flatten
from vdm.errors import redacted
from vdm.evaluation.intervals import Interval
from vdm.io.logs import duration
from vdm.io.storage import AnyPath
from vdm.plan.configs import read_config
from vdm.runs.identity import STARTING_POINTS
from vdm.runs.record import Record
from vdm.tools.reports import charts
from vdm.tools.reports.comparing import Comparison, Separation, schema_of
from vdm.tools.reports.reading import Run

MARK = '<meta name="generator" content="vdm report">'
_MOST_PICTURES, _MOST_PICTURES_OF_A_RUN = 400, 6


def html(
    title: str,
    table: Comparison,
    drawn: dict[str, list[charts.Chart]],
    notes: list[str],
    separations: list[Separation],
    problems: list[str],
) -> bytes:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("vdm.tools.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    count = sum(len(row.runs) for row in table.rows)
    each = np.clip(_MOST_PICTURES // count, 1, _MOST_PICTURES_OF_A_RUN)
    text = pages.get_template("page.html").render(
        mark=MARK,
        title=title,
        made=time.strftime("%Y-%m-%d %H:%M"),
        count=count,
        table=table,
        problems=problems,
        drawn=drawn,
        notes=notes,
        separations=separations,
        svg=charts.svg,
        with_interval=with_interval,
        colour=charts.colour,
        duration=duration,
        number=number,
        with_margin=with_margin,
        reproducing=_reproducing,
        snapshots=lambda run: _snapshots(run, each),
    )
    return text.encode(errors="backslashreplace")


def number(value: float | None, digits: int = 4) -> str:
    return "" if value is None else f"{value:#.{digits}g}".removesuffix(".")


def with_margin(mean: Interval | None) -> str:
    if mean is None:
        return ""
    if mean.whole_margin is None:
        return number(mean.value)
    return f"{number(mean.value)} ± {number(mean.whole_margin, 2)}"


def with_interval(difference: Interval | None) -> str:
    """Shows the decimals that give the interval's half-width two digits."""
    if difference is None:
        return ""
    size = difference.margin or abs(difference.value) or 1
    decimals = max(0, 1 - math.floor(math.log10(size)))
    value, *ends = (
        f"{x:+.{decimals}f}" for x in (difference.value, *difference.ends) if x is not None
    )
    return (f"{value} [{ends[0]}, {ends[1]}]" if ends else value).replace("-", "−")


def _snapshots(run: Run, most: int) -> list[dict[str, Any]]:
    """Evenly spaced, and always the last."""
    last = len(run.snapshots) - 1
    places = np.unique(np.linspace(last, 0, min(most, last + 1)).round().astype(int))
    return [_snapshot(run.snapshots[place]) for place in places]


def _snapshot(file: AnyPath) -> dict[str, Any]:
    (step, kind), data = file.name.split("."), file.read_bytes()
    shown = data.decode(errors="replace") if kind == "txt" else base64.b64encode(data).decode()
    return {"step": int(step), "is_text": kind == "txt", "content": shown}


def _reproducing(run: Record) -> str:
    """Returns the command that trains the run again.

    That names its recipe and what differs from the recipe today, or else its stored config.
    """
    recipe, flags = run.run_dir.parent.name, [f"--config={run.run_dir / 'config.json'}"]
    schema = schema_of(run.config)
    own = {name: key.default for name, key in schema.items()}
    own |= flatten(redacted(run.config), schema, skip_unknown=True)
    # The very checkpoints, since a recipe's name may come to mean another run.
    pinned = {f"model.{part}": x for part, x in run.facts.get("parts", {}).items()}
    if is_recipe(recipe) and (base := _values_of(recipe))["task"] == run.config["task"]:
        flags = [f"--config={recipe}"] + [
            f"--config.{name}={value}"
            for name, value in sorted(own.items())
            if _as_stored(value) != base[name]
            and not (
                name.startswith(("sweep.", "note"))
                or schema[name].is_filled
                or name in STARTING_POINTS
            )
        ]
    elif ".py:" in json.dumps(run.config):
        flags.append("--trust_code")
    flags += [f"--config.{name}={x}" for name, x in pinned.items() if is_recipe(own[name])]
    if run.origin:  # The step is named, since a run moves on.
        flag = f"--config.{run.origin.how}" if run.origin.how in STARTING_POINTS else run.origin.how
        flags.append(f"{flag}={run.started_from or run.origin.name}")
    named = (name for name, key in schema.items() if key.is_checkpoint and name not in pinned)
    if any(is_recipe(own[name]) for name in named):
        # That recipe's run is in this workdir.
        flags += [f"--workdir={run.run_dir.parent.parent}", "--fresh"]
    if run.config["task"].startswith("<"):
        flags.append(f"--config.task=YOUR_FILE.py:{run.config['task'].strip('<>')}")
    return shlex.join(["vdm", *flags])


@functools.cache
def _values_of(recipe: str) -> dict[str, Any]:
    config = read_config(recipe).to_dict()
    return _as_stored(flatten(config, schema_of(config)))


def _as_stored(value: Any) -> Any:
    return json.loads(json.dumps(value))
