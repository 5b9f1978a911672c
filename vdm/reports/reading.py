"""What a report shows of one run, which may be live."""

import dataclasses
import json
import re
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from vdm.io import storage
from vdm.io.storage import AnyPath
from vdm.runs.record import Record
from vdm.runs.status import Status, status_of

_SPLITS = ("train", "validation", "test")  # the last is preferred
_NO_SETTINGS = ("checkpoint", "output", "file", "changes", "curves", "likelihoods", "on_validation")

# Without errors, the parts of the bound, and bins.
_OTHER_METRIC = re.compile(r"(eval|baseline)_(?!var0?$|bpd_(recon|latent|diff)$|.*_stderr$)[^/]*")


class Figure(NamedTuple):
    """`label` says what it is of. Only those with the same name, label and settings are pooled."""

    name: str
    value: float
    stderr: float | None
    label: str
    settings: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Run:
    """`problems` say what couldn't be read."""

    record: Record
    name: str
    status: Status
    rows: list[dict[str, Any]]
    evaluation: dict[str, Any]
    split_in_training: str
    figure: Figure | None
    snapshots: list[AnyPath]
    problems: list[str]

    @property
    def step(self) -> int:
        return max((row["step"] for row in self.rows), default=0)

    @property
    def other_metrics(self) -> dict[str, float]:
        """The other metrics of the same evaluation as `figure`, such as the user's own."""
        return {
            name: value
            for name, value in self.evaluation.items()
            if _OTHER_METRIC.fullmatch(name)
            and value is not None
            and self.figure
            and name != self.figure.name
        }

    def series(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps that have that metric, and its values."""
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


def read(record: Record, name: str) -> Run:
    folder, problems = record.run_dir, list[str]()

    def parsed(path: AnyPath) -> dict[str, Any]:
        try:
            return dict(storage.read_json(path))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            problems.append(f"{path.name} is damaged.")
            return {}

    problems += [
        f"{file} is missing, damaged or edited, and isn't used." for file in record.damaged
    ]
    rows, in_training = (
        _rows(folder / "metrics.jsonl", problems),
        parsed(folder / "evaluation.json"),
    )
    names = [name for name in storage.names_in(folder / "evals") if name.endswith(".json")]
    later = [parsed(folder / "evals" / name) | {"file": name} for name in names]
    # A figure of a changed model, or of other pictures, isn't the run's own.
    own = [x for x in later if x.get("split") in _SPLITS and not x.get("changes")]
    evaluation, source = in_training, "in training"
    if own and _is_full(best := max(own, key=_preference)):
        curves = parsed(folder / "evals" / best["file"].removesuffix(".json") / "curves.json")
        evaluation = best | {"curves": curves or in_training.get("curves", {})}
        source = "full"
    snapshots = [
        n for n in storage.names_in(folder / "samples") if n.removesuffix(".png").isdecimal()
    ]
    figure = _figure(evaluation, record, source)
    pictures = [folder / "samples" / name for name in snapshots]
    split, state = in_training.get("split", "held-out"), status_of(record)
    return Run(record, name, state, rows, evaluation, split, figure, pictures, problems)


def _rows(path: AnyPath, problems: list[str]) -> list[dict[str, Any]]:
    rows = []
    # What follows the last line's end is still being written.
    for line in path.read_bytes().split(b"\n")[:-1] if path.is_file() else ():
        try:
            rows.append({**(row := json.loads(line)), "step": int(row["step"])})
        except (ValueError, TypeError, KeyError):
            problems.append(f"A line of {path.name} is damaged.")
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
    if "settings" not in values and run.config["metric"]["function"]:
        # Format 1 didn't say how a metric's samples were drawn, except through the run's config.
        groups = {group: run.config[group] for group in ("sample", "metric")}
        values["settings"] = {"run": run.id} if "file" in result else flatten_dict(groups, sep=".")
    values |= values.pop("settings", {})
    return {name: x if isinstance(x, str) else json.dumps(x) for name, x in values.items()}
