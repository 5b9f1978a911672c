"""What a report compares: settings over their seeds, arms with their baseline, and sets of images
by a model's likelihood."""

import collections
import csv
import dataclasses
import io
import itertools
import json
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from flax import traverse_util

from vdm.config.keys import Key
from vdm.config.schema import COMMON_KEYS
from vdm.errors import redacted
from vdm.evaluation import intervals
from vdm.evaluation.intervals import Interval, Measurement
from vdm.tasks import TASK_NAMES, find_task, keys_of
from vdm.tools.reports.reading import Arm, Figure, Run

_SEED = "training.seed"
_ENDINGS = ("", "_margin", "_spread")
_FACTS = ("stderr", "seeds", "figure", "state", "flops", "seconds")


@dataclasses.dataclass(frozen=True)
class SettingRow:
    """A row of a report's table.

    `number` is its setting's, which has several rows where its figures can't be pooled.

    `metrics` has each figure that all its runs have, the loss first. That is its `metric`, and
    `stderr` is the mean Monte Carlo error of one run's.
    """

    number: int
    setting: dict[str, str]
    runs: list[Run]
    metric: str
    metrics: dict[str, Interval]
    stderr: float | None
    seeds: int
    figure: str
    state: str
    flops: float | None
    seconds: float | None
    differences: dict[str, Interval] = dataclasses.field(default_factory=dict)  # by metric
    best_in: str = ""  # The metric in which this arm beats every other.

    @property
    def arm(self) -> Arm | None:
        return next((arm for run in self.runs for arm in run.arms), None)

    @property
    def is_baseline(self) -> bool:
        return bool(self.arm and self.arm.is_baseline)

    @property
    def others(self) -> dict[str, Interval]:
        return {name: x for name, x in self.metrics.items() if name != self.metric}

    @property
    def loss(self) -> tuple[float | None, float | None, float | None]:
        return _three(self.metrics.get(self.metric))


@dataclasses.dataclass(frozen=True)
class Comparison:
    keys: list[str]  # those that differ
    rows: list[SettingRow]

    @property
    def others(self) -> list[str]:
        """Each has a column, in which a row's own loss stands too if it is that figure."""
        return sorted({name for row in self.rows for name in row.others})

    @property
    def has_arms(self) -> bool:
        return any(row.arm for row in self.rows)

    @property
    def compared(self) -> list[str]:
        """The metrics in which arms have a difference from their baseline."""
        return list(dict.fromkeys(name for row in self.rows for name in row.differences))

    def header(self) -> list[str]:
        others = (f"{name}{ending}" for name in self.others for ending in _ENDINGS)
        ends = [
            f"{name}_difference{end}" for name in self.compared for end in ("", "_low", "_high")
        ]
        arms = ["arm", "is_best", *ends] if self.has_arms else []
        loss = ("metric", "mean", "margin", "spread")
        return ["setting", *self.keys, *loss, *_FACTS, *others, *arms, "runs"]

    def cells(self) -> list[list[Any]]:
        def of(row: SettingRow) -> list[Any]:
            values = [_as_number(row.setting[key]) for key in self.keys]
            figures = [row.metric, *row.loss, *(getattr(row, name) for name in _FACTS)]
            figures += [x for name in self.others for x in _three(row.metrics.get(name))]
            figures += [row.arm and row.arm.name, bool(row.best_in)] if self.has_arms else []
            for found in map(row.differences.get, self.compared):
                figures += [found.value, *found.ends] if found else [None] * 3
            return [row.number, *values, *figures, " ".join(run.name for run in row.runs)]

        return list(map(of, self.rows))


def compare(runs: Sequence[Run]) -> Comparison:
    each = ((run, arms) for run in runs for arms in [[arm] for arm in run.arms] or [[]])
    runs = [dataclasses.replace(run, arms=arms) for run, arms in each]
    values = list(map(_values, runs))
    differing = _differing(values)
    by_setting = collections.defaultdict(list)
    for run, own in zip(runs, values, strict=True):
        sweep = "".join(arm.sweep for arm in run.arms)
        by_setting[(*(own.get(name, "") for name in differing), own["data"], sweep)].append(run)
    rows = []
    for number, setting in enumerate(sorted(by_setting, key=_natural), 1):
        named = dict(zip(differing, setting, strict=False))
        rows += [_row(number, named, some, runs) for some in _poolable(by_setting[setting])]
    return Comparison(differing, _with_differences(rows))


def differing_keys(runs: Sequence[Run]) -> list[dict[str, str]]:
    """Returns each run's values of the keys in which the runs differ, the seed among them."""
    values = [_values(run) | {_SEED: str(run.record.config["training"]["seed"])} for run in runs]
    names = [name for name in _differing(values) if name != "started from"]
    return [{name: own[name] for name in names if name in own} for own in values]


def _differing(values: list[dict[str, str]]) -> list[str]:
    """Between runs of one task, an argument that only some have differs too."""

    def differs(name: str) -> bool:
        tasks = {own["task"] for own in values if name in own}
        return len({own.get(name) for own in values if own["task"] in tasks}) > 1

    names = list(filter(differs, sorted({name for own in values for name in own})))
    # The data's fingerprint says less than its keys.
    return [x for x in names if x != "data" or not any(name.startswith("data.") for name in names)]


def schema_of(config: Mapping[str, Any]) -> Mapping[str, Key]:
    """Returns the keys of the config's task.

    A user's own task isn't run for a report, so only the common keys of it are known.
    """
    return keys_of(find_task(config["task"])) if config["task"] in TASK_NAMES else COMMON_KEYS


def _values(run: Run) -> dict[str, str]:
    """Returns every setting that may change the weights, apart from the seed."""
    config, schema = redacted(run.record.config), schema_of(run.record.config)
    defaults = {
        name: key.default for name, key in schema.items() if not isinstance(key.default, dict)
    }
    values = {}
    for name, value in (defaults | traverse_util.flatten_dict(dict(config), sep=".")).items():
        parts = name.split(".")
        owners = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
        key = next((schema[owner] for owner in owners if owner in schema), None)
        if name != _SEED and (key is None or key.changes_weights or key.selects_data):
            values[name] = value if isinstance(value, str) else json.dumps(value)
    for name, digest in run.record.code.items():
        if name in values:
            values[name] = f"{Path(values[name]).name} ({digest[:6]})"
    # These name runs that may move on.
    del values["ckpt_restore_dir"], values["training.init_from"]
    start = run.record.started_from or ""
    values |= {f"{part} from": x for part, x in run.record.facts.get("parts", {}).items()}
    return values | {"data": run.record.data_fingerprint, "started from": start}


def _poolable(runs: list[Run]) -> list[list[Run]]:
    """A second run of one seed is no further evidence, and gets a row of its own."""
    groups: dict[Any, list[Run]] = collections.defaultdict(list)
    seen = collections.Counter[Any]()
    for run in sorted(runs, key=lambda run: run.record.started, reverse=True):
        kind = run.figure and (
            run.figure.name,
            run.figure.label,
            *sorted(run.figure.settings.items()),
        )
        seen[key := (kind, run.record.config["training"]["seed"])] += 1
        groups[kind, seen[key]].insert(0, run)
    return sorted(groups.values(), key=lambda some: some[0].record.started)


def _row(
    number: int, setting: dict[str, str], runs: list[Run], every_run: Sequence[Run]
) -> SettingRow:
    figures = [run.figure for run in runs if run.figure]
    states = collections.Counter(run.status.state for run in runs)
    return SettingRow(
        number,
        setting,
        runs,
        metric=figures[0].name if figures else "",
        metrics=_metrics(runs),
        stderr=_mean([figure.stderr for figure in figures]),
        seeds=len(runs),
        figure=_label(figures[0], every_run) if figures else _why_none(runs),
        state=", ".join(f"{n} {name}" if len(states) > 1 else name for name, n in states.items()),
        flops=_mean([run.flops(run.evaluation.get("step", run.step)) for run in runs]),
        seconds=_mean([run.seconds(run.evaluation.get("step", run.step)) for run in runs]),
    )


def _label(figure: Figure, runs: Sequence[Run]) -> str:
    """Returns the figure's label, with the settings that tell it from others of that label."""
    others = [
        run.figure.settings for run in runs if run.figure and run.figure.label == figure.label
    ]
    odd = [f"{n}={x}" for n, x in figure.settings.items() if any(o.get(n, x) != x for o in others)]
    return ", ".join([figure.label, *odd])


def _why_none(runs: Sequence[Run]) -> str:
    return "none that is sound" if any(run.problems for run in runs) else "none yet"


def _metrics(runs: list[Run]) -> dict[str, Interval]:
    if (figure := runs[0].figure) is None:
        return {}
    names = [figure.name, *sorted(set.intersection(*(set(run.other_metrics) for run in runs)))]
    return {name: intervals.of_mean([run.measured(name) for run in runs]) for name in names}


def _three(found: Interval | None) -> tuple[float | None, float | None, float | None]:
    """Returns the mean, the margin and the spread."""
    return (found.value, found.whole_margin, found.spread) if found else (None, None, None)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [x for x in values if x is not None and x == x]
    return statistics.fmean(known) if known and len(known) == len(values) else None


def _as_number(text: str) -> Any:
    """Returns the number that the text is, so that a negative one isn't taken for a formula."""
    is_number = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]\d+)?", text)
    return json.loads(text) if is_number and json.dumps(json.loads(text)) == text else text


def _natural(setting: tuple[str, ...]) -> list[tuple[bool, Any]]:
    return [(isinstance(x, str), x) for x in map(_as_number, setting)]


def _with_differences(rows: list[SettingRow]) -> list[SettingRow]:
    """Returns the arms first, each with its differences and after its baseline."""
    rows = [_compared(row, rows) if row.arm else row for row in rows]
    order = [(x.arm.sweep, x.arm.setting) for x in rows if x.arm]

    def place(row: SettingRow) -> tuple[int, bool, str]:
        if not (arm := row.arm):
            return len(order), False, ""
        return order.index((arm.sweep, arm.setting)), not arm.is_baseline, arm.name

    return sorted(rows, key=place)


def notes(rows: Sequence[SettingRow]) -> list[str]:
    """Returns what a reader must know of the means and the differences."""
    means = [x for row in rows for name, x in row.metrics.items() if name.startswith("eval_")]
    differences = [x for row in rows for x in row.differences.values()]
    arms = [row for row in rows if row.arm and not row.arm.is_baseline]
    sentences = {
        "Each ± and interval is at 95%, and holds both the spread between seeds and the "
        "evaluation's Monte Carlo error.": any(x.whole_margin is not None for x in means),
        "A mean has none where its Monte Carlo error isn't known, as when all seeds drew their "
        "samples with one sample.seed.": any(x.seeds > 1 and x.margin is None for x in means),
        "Differences from the baseline are paired by seed, on the same examples and noise.": bool(
            differences
        ),
        "With one seed, a difference's interval holds only the paired error of the evaluation. "
        "Other seeds would add to it.": any(x.seeds == 1 for x in differences),
        "An arm has no difference where it changes what a figure measures, or where it wasn't "
        "evaluated as the baseline was.": any(x.metric not in x.differences for x in arms),
        "Some trials diverged, were stopped or haven't finished. They are left out, and no best is "
        "named beside them.": any(row.arm and row.arm.unfinished for row in rows),
        "A best needs an interval against each other arm that excludes 0.": bool(differences),
    }
    return [sentence for sentence, holds in sentences.items() if holds]


def draws_needed(rows: Sequence[SettingRow]) -> int | None:
    """Returns the `eval.draws` for the loss's and the bound's differences, or else their means."""
    has_differences = any(row.differences for row in rows)
    return intervals.most_draws_needed(
        (row.differences if has_differences else row.metrics).get(name)
        for row in rows
        for name in (row.metric, "eval_bpd")
    )


def _compared(row: SettingRow, rows: Sequence[SettingRow]) -> SettingRow:
    arm = row.arm
    assert arm is not None
    peers = [x for x in rows if x.arm and (x.arm.sweep, x.arm.setting) == (arm.sweep, arm.setting)]
    others = [x for x in peers if x.arm and x.arm.name != arm.name]
    paired = [x for x in others if row.metrics and _pairing(x) == _pairing(row)]
    names = [name for name in row.metrics if name.startswith("eval_") and name not in arm.uncommon]

    differences = {}
    if baseline := max((x for x in paired if x.is_baseline), key=lambda x: x.seeds, default=None):
        for name in names:
            if found := intervals.of_difference(_by_seed(row, name), _by_seed(baseline, name)):
                differences[name] = found

    uncommon = {name for peer in peers if peer.arm for name in peer.arm.uncommon}
    judged = next((x for x in (arm.metric, "eval_bpd") if x in names and x not in uncommon), "")
    is_held_out = row.runs[0].evaluation.get("split") != "train"
    is_whole = not arm.unfinished and len(paired) == len(others) == arm.arms - 1
    is_best = bool(judged) and is_held_out and is_whole
    rivals, maximise = [_by_seed(x, judged) for x in paired], arm.maximise and judged == arm.metric
    is_best = is_best and intervals.is_best(_by_seed(row, judged), rivals, maximise)
    return dataclasses.replace(row, differences=differences, best_in=judged if is_best else "")


def _by_seed(row: SettingRow, name: str) -> dict[int, Measurement]:
    runs = (run for run in row.runs if run.evaluation.get(name) is not None)
    return {run.record.config["training"]["seed"]: run.measured(name) for run in runs}


def _pairing(row: SettingRow) -> list[str | None]:
    """An arm may name its own weights, but an evaluation with others stands apart."""
    run = row.runs[0]
    if run.figure is None:
        return []
    weights = run.evaluation["weights"]
    odd = weights if weights != run.record.config["weights"] else None
    return [odd, *map(run.figure.settings.get, intervals.PAIRING)]


class Separation(NamedTuple):
    """How well a model's likelihood tells two sets of images apart.

    `auroc` is the chance that an image of `second` takes more bits/dim than one of `first`.
    """

    run: str
    step: int
    first: str
    second: str
    auroc: float


def separations(run: Run) -> Iterator[Separation]:
    """Compares the sets that the same weights have scored, with the model's own data first."""
    scored = {}
    for result in sorted(run.later, key=lambda x: ("input" in x, x["file"])):
        if result["scores"]:
            own = f"{result.get('dataset')} ({result['split']})"
            scored[result["step"], result["weights"], result.get("input", own)] = result["scores"]
    for first, second in itertools.combinations(scored, 2):
        if first[:2] == second[:2]:
            yield Separation(
                run.name, first[0], first[2], second[2], _auroc(scored[first], scored[second])
            )


def _unseen_bits(rows: list[dict[str, str]]) -> list[float]:
    """Leaves out what was trained on, unless the whole set was, as the training split is."""
    unseen = [row for row in rows if row.get("trained_on") != "True"]
    return [float(row["bpd"]) for row in unseen or rows]


def _auroc(*files: bytes) -> float:
    from scipy import stats

    tables = (csv.DictReader(io.StringIO(file.decode())) for file in files)
    first, second = (_unseen_bits(list(table)) for table in tables)
    return float(stats.mannwhitneyu(second, first).statistic / (len(first) * len(second)))
