"""What a report shows of one run, which may be live."""

import collections
import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vdm.errors import UserError
from vdm.evaluation import intervals
from vdm.evaluation.intervals import Measurement
from vdm.io import storage
from vdm.io.logs import log
from vdm.io.storage import DEFAULT_WORKDIR, AnyPath
from vdm.legacy import results as legacy
from vdm.runs import result_files
from vdm.runs.record import Record, Status, runs_in, status_of
from vdm.runs.result_files import Result
from vdm.tools.sweeps.trial_store import TrialStore

_SPLITS = ("train", "validation", "test")  # The last is preferred.
_NO_SETTINGS = (
    "checkpoint",
    "output",
    "file",
    "changes",
    "curves",
    "likelihoods",
    "on_validation",
    "deviations",
    "scores",
    "settings",
    "format_version",
    "files",
)

# Without errors, counts, the parts of the bound, and bins.
METRIC = re.compile(
    r"(eval|baseline)_(?!var0?$|copy_samples$|bpd_(recon|latent|diff)$|.*_stderr$)[^/]*"
)


class Figure(NamedTuple):
    """One measured number of a run.

    `label` says what it is of. Only those with the same name, label and settings are pooled.
    """

    name: str
    value: float
    stderr: float | None
    label: str
    settings: dict[str, str]


class Arm(NamedTuple):
    """A run's place in an ablation of that many `arms`, which are judged by `metric`.

    `setting` has the values of the sweep's grid. At that point, `unfinished` trials have no result.
    Its `uncommon` figures measure another thing than the baseline's.
    """

    name: str
    sweep: str
    setting: tuple[tuple[str, str], ...]
    is_baseline: bool
    arms: int
    unfinished: int
    metric: str
    maximise: bool
    uncommon: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Run:
    """What a report has read of one run.

    `later` has the results of `--mode=eval`, each with the `scores` of its images or None, and
    `problems` say what couldn't be read.
    """

    record: Record
    name: str
    status: Status
    rows: list[dict[str, Any]]
    evaluation: dict[str, Any]
    split_in_training: str
    figure: Figure | None
    snapshots: list[AnyPath]
    problems: list[str]
    later: list[dict[str, Any]]
    arms: Sequence[Arm]  # A baseline may serve several ablations.

    @property
    def step(self) -> int:
        return max((row["step"] for row in self.rows), default=0)

    @property
    def other_metrics(self) -> dict[str, float]:
        """The other metrics of the same evaluation as `figure`, such as the user's own."""
        return {
            name: value
            for name, value in self.evaluation.items()
            if METRIC.fullmatch(name)
            and value is not None
            and self.figure
            and name != self.figure.name
        }

    @property
    def caveat(self) -> str:
        """What a reader should know of its figure's source, or ''."""
        return legacy.caveat(self.evaluation)

    def measured(self, name: str) -> Measurement:
        """Returns a figure of the same evaluation as `figure`."""
        repeats = self.record.config["training"]["eval_repeats"]
        return intervals.measurement(self.evaluation, name, repeats)

    def series(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the steps that have that metric, and its values."""
        pairs = [(row["step"], row[name]) for row in self.rows if name in row]
        steps, values = np.array(pairs, float).reshape(-1, 2).T
        return steps, values

    def flops(self, steps: Any) -> Any:
        return steps * self.record.facts.get("flops_per_step", np.nan)

    def seconds(self, steps: Any) -> Any:
        """Returns the time up to these steps, without the pauses between attempts."""
        logged, rates = self.series("steps_per_sec")
        if not len(logged):
            return steps * np.nan
        ends = np.append(0, logged)
        return np.interp(steps, ends, np.append(0, np.cumsum(np.diff(ends) / rates)))


def workdir(name: str | None) -> tuple[AnyPath, list[Run], list[str]]:
    """Returns the folder, the runs in it and in the workdirs within it, and their problems."""
    folder = storage.as_path(name or DEFAULT_WORKDIR)
    problems, runs = TrialStore(folder).failures(), []
    records, arms = runs_in(folder, problems.append), _arms(folder)
    searched = {str(x) for run in records for x in (run.run_dir, run.run_dir.parent)}
    for inner in (folder / name for name in storage.names_in(folder)):
        if str(inner) not in searched and inner.is_dir():
            records += runs_in(inner, problems.append)
            arms |= _arms(inner)
    if not records:
        why = problems[0] if problems else "Name a run or a workdir with --workdir."
        raise UserError(f"There is no run in {folder}. {why}")
    for record in records:
        own = str(record.run_dir).removeprefix(str(folder)).strip("/") or folder.name
        try:
            runs.append(found := read(record, own, arms.get(str(record.run_dir), ())))
            problems += [f"{own}: {problem}" for problem in dict.fromkeys(found.problems)]
        except OSError as error:
            problems.append(f"{own} couldn't be read: {storage.reason(error)}.")
    if not runs:
        raise UserError(problems[-1])
    if 0 < (count := sum(not run.arms for run in runs)) < len(runs):
        problems.append(f"The paper's table has only arms, and leaves out {count} other runs.")
    for problem in (problems := list(dict.fromkeys(problems))):
        log.warning(problem)
    return folder, runs, problems


def _arms(folder: AnyPath) -> dict[str, list[Arm]]:
    """Returns them by their runs' folders, which may have moved with the workdir."""
    found = collections.defaultdict(list)
    for name, sweep in TrialStore(folder).arms():
        trials = sweep["trials"]
        count = len({trial["arm"] for trial in trials})
        left = [x["setting"] for x in trials if x["entry"]["state"] != "finished"]
        for trial in (trial for trial in trials if "result" in trial["entry"]):
            config, run = trial["entry"]["result"]["workdir"].split("/")[-2:]
            place = (trial["arm"], f"{folder}/{name}", tuple(trial["setting"].items()))
            rest = (trial["arm"] == sweep["baseline"], count, left.count(trial["setting"]))
            uncommon = tuple(sweep["uncommon"].get(trial["arm"], ()))
            judged = (sweep["metric"], sweep["maximise"], uncommon)
            found[str(folder / config / run)].append(Arm(*place, *rest, *judged))
    return dict(found)


def read(record: Record, name: str, arms: Sequence[Arm] = ()) -> Run:
    folder, problems = record.run_dir, list[str]()

    def sound(read: Callable[..., Any], *arguments: Any) -> Any:
        """Returns None for a file that is damaged, and notes its name."""
        try:
            return read(folder, *arguments)
        except UserError as error:
            problems.append(str(error))
            return None

    def content(result: Result, file: str, read: Any = result_files.read_content) -> Any:
        return sound(read, f"evals/{result['file'].removesuffix('.json')}/{file}", result)

    problems += [
        f"{file} is missing, damaged or edited, and isn't used." for file in record.damaged
    ]
    rows = _rows(sound(result_files.read_metrics) or [], problems)
    in_training = sound(result_files.read_in_training) or {}
    later = []
    for file in (name for name in storage.names_in(folder / "evals") if name.endswith(".json")):
        if result := sound(result_files.read, f"evals/{file}"):
            result["file"] = file
            later.append(result | {"scores": content(result, "scores.csv")})
    # A figure of a changed model, or of other pictures, isn't the run's own.
    later = [x for x in later if not x.get("changes")]
    own = [x for x in later if x["split"] in _SPLITS and "grid" not in x]
    evaluation, source = in_training, "in training"
    if own and _is_full(best := max(own, key=_preference)):
        deviations, curves = (
            content(best, file, result_files.read_json_content) or {}
            for file in ("deviations.json", "curves.json")
        )
        curves = curves or in_training.get("curves", {})
        evaluation = best | {"deviations": deviations, "curves": curves}
        source = "full"
    snapshots = [
        n for n in storage.names_in(folder / "samples") if re.fullmatch(r"\d+\.(png|txt)", n)
    ]
    figure = _figure(evaluation, record, source)
    pictures = [folder / "samples" / name for name in snapshots]
    split, state = in_training.get("split", "held-out"), status_of(record)
    return Run(
        record, name, state, rows, evaluation, split, figure, pictures, problems, later, arms
    )


def _rows(lines: Sequence[bytes], problems: list[str]) -> list[dict[str, Any]]:
    rows = []
    for line in lines:
        try:
            rows.append({**(row := json.loads(line)), "step": int(row["step"])})
        except (ValueError, TypeError, KeyError):
            problems.append(f"A line of {result_files.METRICS} is damaged.")
    return rows


def _is_full(result: dict[str, Any]) -> bool:
    return result["examples"] == result["split_size"]


def _preference(result: dict[str, Any]) -> tuple[Any, ...]:
    """Never by the figure itself, which would be choosing on the test split."""
    return (
        _is_full(result),
        result["step"],
        _SPLITS.index(result["split"]),
        result["file"],
    )


def _figure(result: dict[str, Any], run: Record, source: str) -> Figure | None:
    name = f"eval_{run.facts.get('loss_name')}"
    if result.get(name) is None:
        return None
    words = [source, f"{result['examples']:,} {result['split']} examples"]
    words += [f"step {result['step']:,}", result["weights"]]
    if name == "eval_bpd" and "timesteps" in result:
        words.append(f"T = {result['timesteps']}" if result["timesteps"] else "continuous time")
    if result.get("excluded"):
        words.append(f"{result['excluded']:,} excluded")
    stderr = result.get(f"{name}_stderr")
    return Figure(name, result[name], stderr, ", ".join(words), _settings(result, run))


def _settings(result: dict[str, Any], run: Record) -> dict[str, str]:
    """Returns all that the result says of how it was evaluated."""
    figures = ("eval_", "baseline_")
    values = {
        n: x for n, x in result.items() if not n.startswith(figures) and n not in _NO_SETTINGS
    }
    values |= legacy.settings_of(result, run.config, run.id)
    values.pop("sample.seed", None)  # It is best if each seed draws samples of its own.
    return {name: x if isinstance(x, str) else json.dumps(x) for name, x in values.items()}
