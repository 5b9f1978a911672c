"""Each arm's difference from the baseline, and which arm is clearly the best."""

import dataclasses
from collections.abc import Sequence

from vdm.evaluation import intervals
from vdm.evaluation.intervals import Difference
from vdm.evaluation.settings import EXAMPLES
from vdm.reports.comparing import Comparison, SettingRow
from vdm.reports.reading import Run

# Evaluations that agree in these saw the same examples with the same noise.
_PAIRING = ("split", "examples", "seed", EXAMPLES, "training.eval_repeats", "eval.draws")
ONE_SEED = (
    "With one seed, the interval holds only the paired error of the evaluation. Other seeds would "
    "add to it."
)


def with_differences(table: Comparison) -> Comparison:
    """Returns the table with its arms first, and each baseline before its arms."""
    rows = [_compared(row, table.rows) if row.arm else row for row in table.rows]
    order = [(x.arm.sweep, x.arm.setting) for x in table.rows if x.arm]

    def place(row: SettingRow) -> tuple[int, bool, str]:
        if not (arm := row.arm):
            return len(order), False, ""
        return order.index((arm.sweep, arm.setting)), not arm.is_baseline, arm.name

    return dataclasses.replace(table, rows=sorted(rows, key=place))


def notes(rows: Sequence[SettingRow]) -> list[str]:
    """Returns what a reader must know of the differences."""
    seeds = {difference.seeds for row in rows for difference in row.differences.values()}
    arms = [row for row in rows if row.arm and not row.arm.is_baseline]
    sentences = {
        "Each difference from the baseline has a 95% interval over seeds, paired by seed and on "
        "the same examples and noise.": max(seeds, default=0) > 1,
        ONE_SEED: 1 in seeds,
        "An arm has no difference where the arms change what a figure measures, or where it wasn't "
        "evaluated as the baseline was.": any(x.metric not in x.differences for x in arms),
        "Some trials diverged, were stopped or haven't finished. They are left out, and no best is "
        "named beside them.": any(row.arm and row.arm.unfinished for row in rows),
        "A best needs an interval against each other arm that excludes 0.": bool(seeds),
    }
    return [sentence for sentence, holds in sentences.items() if holds]


def _compared(row: SettingRow, rows: Sequence[SettingRow]) -> SettingRow:
    arm = row.arm
    assert arm is not None
    peers = [x for x in rows if x.arm and (x.arm.sweep, x.arm.setting) == (arm.sweep, arm.setting)]
    others = [x for x in peers if x.arm and x.arm.name != arm.name]
    paired = [x for x in others if row.mean is not None and _pairing(x) == _pairing(row)]
    names = [name for name in row.metrics if arm.is_common or name != arm.metric]
    names = [name for name in names if name != "eval_loss" or arm.has_common_loss]

    differences = {}
    for baseline in sorted((x for x in paired if x.is_baseline), key=lambda x: x.seeds)[-1:]:
        found = {name: _difference(row, baseline, name) for name in names}
        differences = {
            name: x for name, x in found.items() if x and not name.startswith("baseline_")
        }
    judged = next((name for name in (arm.metric, "eval_bpd") if name in names), "")
    is_held_out = row.runs[0].evaluation.get("split") != "train"
    is_whole = not arm.unfinished and len(paired) == len(others) == arm.arms - 1
    is_best = bool(judged) and is_held_out and is_whole
    rivals, maximise = [_by_seed(x, judged) for x in paired], arm.maximise and judged == arm.metric
    is_best = is_best and intervals.is_best(_by_seed(row, judged), rivals, maximise)
    return dataclasses.replace(row, differences=differences, best_in=judged * is_best)


def _difference(row: SettingRow, baseline: SettingRow, name: str) -> Difference | None:
    found = intervals.over_seeds(_by_seed(row, name), _by_seed(baseline, name))
    if found is None or found.seeds > 1:
        return found
    runs = ((x, y) for x in row.runs for y in baseline.runs if _seed(x) == _seed(y))
    ours, theirs = (run.evaluation for run in next(runs))
    first, second = (x.get("deviations", {}).get(name) for x in (ours, theirs))
    if not (first and second and len(first) == len(second)) or None in (*first, *second):
        return found
    repeats = ours["settings"]["training.eval_repeats"]
    return found._replace(margin=intervals.of_evaluations(first, second, repeats))


def _by_seed(row: SettingRow, name: str) -> dict[int, float]:
    return {_seed(run): x for run in row.runs if (x := run.evaluation.get(name)) is not None}


def _seed(run: Run) -> int:
    return run.record.config["training"]["seed"]


def _pairing(row: SettingRow) -> list[str | None]:
    """An arm may name its own weights, but an evaluation with others stands apart."""
    run = row.runs[0]
    if run.figure is None:
        return []
    weights = run.evaluation["weights"]
    odd = weights if weights != run.record.config["weights"] else None
    return [odd, *map(run.figure.settings.get, _PAIRING)]
