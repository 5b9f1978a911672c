"""What a report shows of one run, which may be live."""

import dataclasses
import json
import re
from typing import Any, NamedTuple

import numpy as np

from vdm import storage
from vdm.runs import checkpoints
from vdm.runs.record import Record
from vdm.runs.state import State, state_of
from vdm.storage import Place

_SPLITS = ("train", "validation", "test")  # the last is preferred

# Without errors, the parts of the bound, and bins.
_OTHER_METRIC = re.compile(r"eval_(?!var0?$|bpd_(recon|latent|diff)$|.*_stderr$)[^/]*")


class Figure(NamedTuple):
    """`label` says what it is of. Only figures with the same name and label can be pooled."""

    name: str
    value: float
    stderr: float | None
    label: str


@dataclasses.dataclass(frozen=True)
class Run:
    """`problems` say what couldn't be read."""

    record: Record
    name: str
    facts: dict[str, Any]  # of run.json
    state: State
    rows: list[dict[str, Any]]
    evaluation: dict[str, Any]
    split_in_training: str
    figure: Figure | None
    snapshots: list[Place]
    problems: list[str]

    @property
    def step(self) -> int:
        return max((row["step"] for row in self.rows), default=0)

    @property
    def other_metrics(self) -> dict[str, float]:
        """Of the same evaluation as `figure`, such as the user's own."""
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
        return steps * self.facts.get("flops_per_step", np.nan)

    def seconds(self, steps: Any) -> Any:
        """In training steps alone, without the pauses between attempts."""
        logged, rates = self.series("steps_per_sec")
        if not len(logged):
            return steps * np.nan
        ends = np.append(0, logged)
        return np.interp(steps, ends, np.append(0, np.cumsum(np.diff(ends) / rates)))


def read(record: Record, name: str) -> Run:
    folder, problems = record.run_dir, list[str]()

    def parsed(path: Place) -> dict[str, Any]:
        try:
            return dict(storage.read_json(path))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            problems.append(f"{path.name} is damaged.")
            return {}

    facts, rows = parsed(folder / "run.json"), _rows(folder / "metrics.jsonl", problems)
    in_training = parsed(folder / "evaluation.json") or _from_checkpoints(folder)
    names = [name for name in storage.names_in(folder / "evals") if name.endswith(".json")]
    later = [parsed(folder / "evals" / name) | {"file": name} for name in names]
    # A figure of a changed model, or of other pictures, isn't the run's own.
    own = [x for x in later if x.get("split") in _SPLITS and not x.get("changes")]
    evaluation, source = in_training, "in training"
    if own and _is_full(best := max(own, key=_preference)):
        curves = parsed(folder / "evals" / best["file"].removesuffix(".json") / "curves.json")
        evaluation = best | {"curves": curves or in_training.get("curves", {})}
        source = "full" if "split_size" in best else "after training"
    snapshots = [
        n for n in storage.names_in(folder / "samples") if n.removesuffix(".png").isdecimal()
    ]
    figure = _figure(evaluation, facts.get("loss_name"), source)
    pictures = [folder / "samples" / name for name in snapshots]
    split, state = in_training.get("split", "held-out"), state_of(record)
    return Run(record, name, facts, state, rows, evaluation, split, figure, pictures, problems)


def _rows(path: Place, problems: list[str]) -> list[dict[str, Any]]:
    rows = []
    # What follows the last line's end is still being written.
    for line in path.read_bytes().split(b"\n")[:-1] if path.is_file() else ():
        try:
            rows.append({**(row := json.loads(line)), "step": int(row["step"])})
        except (ValueError, TypeError, KeyError):
            problems.append(f"A line of {path.name} is damaged.")
    return rows


def _from_checkpoints(run_dir: Place) -> dict[str, Any]:
    """For a run from before there was an `evaluation.json`."""
    folder = run_dir / "checkpoints"
    reports = checkpoints.read_reports(folder, checkpoints.begun_steps(folder))
    found = [
        {"step": step, **x["subject"], **x["scalars"]}
        for step, x in reports.items()
        if "scalars" in x
    ]
    return found[-1] if found else {}


def _is_full(result: dict[str, Any]) -> bool:
    """An early release didn't record the split's size, and made a whole pass by default."""
    return result["examples"] == result.get("split_size", result["examples"])


def _preference(result: dict[str, Any]) -> tuple[Any, ...]:
    """Never by the figure itself, which would be choosing on the test split."""
    return (
        _is_full(result),
        "split_size" in result,
        result["step"],
        _SPLITS.index(result["split"]),
        result["file"],
    )


def _figure(result: dict[str, Any], loss_name: str | None, source: str) -> Figure | None:
    measured = [name for name in result if f"{name}_stderr" in result]
    name = f"eval_{loss_name}" if loss_name else next(iter(measured), "")
    if result.get(name) is None:
        return None
    words = [source, f"{result['examples']:,} {result['split']} examples"]
    words += [f"step {result['step']:,}", result["weights"]]
    if name == "eval_bpd" and "timesteps" in result:
        words.append(f"T = {result['timesteps']}" if result["timesteps"] else "continuous time")
    return Figure(name, result[name], result.get(f"{name}_stderr"), ", ".join(words))
