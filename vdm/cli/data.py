"""`--mode=data`: what the model will see."""

import collections
import io
import math
import re
import time
from typing import Any

import numpy as np

from vdm.cli.command import Command
from vdm.data import held_out
from vdm.data.dataset import Dataset, Split
from vdm.data.source import Source
from vdm.errors import UserError
from vdm.experiment import Experiment
from vdm.io import images, storage
from vdm.io.logs import log
from vdm.io.storage import AnyPath
from vdm.runtime import hosts
from vdm.tasks.protocols import render
from vdm.tasks.task import Task

_MOST_EXAMPLES, _MOST_PICTURES, _CLASSES_SHOWN = 1000, 100, 20
_MOST_PLOTS, _MOST_VALUES = 16, 2**26
_SUMMARY = "preview.json"
_FIELDS = {"names", "images", "tokens", "inputs", "labels", "captions"}


def run(command: Command) -> dict[str, Any]:
    folder = command.results_dir()
    if command.output and not (folder / _SUMMARY).exists():
        for name in storage.names_in(folder):
            if re.fullmatch(r"examples\.npz|preview(-.*)?\.png", name):
                raise UserError(f"{folder} already holds a {name}. Choose another --output.")
    experiment = Experiment(command.request)
    task, dataset = experiment.task, experiment.dataset
    if not command.output:
        folder = folder / "data" / f"{command.config_name}-{time.strftime('%Y%m%d-%H%M%S')}"

    facts, counts = dict(task.source.facts()), {n: len(s) for n, s in dataset.splits.items()}
    labels = _label_counts(dataset, facts.pop("classes", []))
    seen = held_out.seen(dataset, held_out.record_of(dataset))
    held_out.without(dataset, seen)  # For its lines in the log.
    result = {
        "dataset": task.source.description,
        "train_examples": counts["train"],
        "eval_examples": counts.get("test", 0),
        "validation_examples": counts.get("validation", 0),
        "excluded": {name: int(mask.sum()) for name, mask in seen.items()},
        "shape": task.source.image_shape,
        "levels": task.source.levels,
        **({"input_shape": inputs.shape} if (inputs := task.source.input_layout) else {}),
        "labels": labels,
        "skipped": [],
        **facts,
        "ignored": facts.get("ignored", {}) | dataset.ignored,
        "fingerprint": dataset.fingerprint,
        "output": str(folder),
    }
    _describe(result)
    if hosts.is_process_0():
        _write(folder, result, _examples(dataset, task.source), task)
        splits = [{n: split.column(n) for n in split.columns} for split in dataset.splits.values()]
        for name, picture in task.source.previews(splits).items():
            storage.write(folder / f"preview-{name}.png", images.png_bytes(picture))
    return result


def _label_counts(dataset: Dataset, classes: list[str]) -> dict[str, int]:
    counts = collections.Counter[int]()
    for split in dataset.splits.values():
        if "labels" in split.columns and split.columns["labels"].ndim == 1:
            counts.update(split.columns["labels"][split.rows].tolist())
    names = {-1: "(none)", **dict(enumerate(classes))}
    return {names.get(label, str(label)): count for label, count in sorted(counts.items())}


def _describe(result: dict[str, Any]) -> None:
    def listed(counts: dict[str, int]) -> str:
        shown = [f"{name} ({count:,})" for name, count in list(counts.items())[:_CLASSES_SHOWN]]
        if len(counts) > _CLASSES_SHOWN:
            shown.append("…")
        return ", ".join(shown) or "none"

    values = f"{result['levels']} levels" if result["levels"] else "measurements"
    log.info(f"Shape: {'×'.join(map(str, result['shape']))}, with {values}")
    if "input_shape" in result:
        log.info(f"Inputs: {'×'.join(map(str, result['input_shape']))}")
    log.info(f"Labels: {listed(result['labels'])}")
    if "changes" in result:
        log.info(f"Captions: {result['captioned']:,}")
        log.info(f"Images changed: {listed(result['changes'])}")


def _examples(dataset: Dataset, source: Source) -> dict[str, np.ndarray]:
    """Returns the first examples of each split by name, so that each gets its share of the room."""
    fitting = max(len(dataset.splits), _MOST_VALUES // math.prod(source.image_shape))
    room, left, parts = min(_MOST_EXAMPLES, fitting), sum(map(len, dataset.splits.values())), []
    for name, split in sorted(dataset.splits.items(), key=lambda pair: len(pair[1])):
        count = min(len(split), math.ceil(room * len(split) / left))
        parts.append(_first(name, split, count))
        room, left = room - count, left - len(split)
    joined = {field: np.concatenate([part[field] for part in parts]) for field in parts[0]}
    order = np.argsort(joined["names"], kind="stable")
    return {field: values[order] for field, values in joined.items()}


def _first(name: str, split: Split, count: int) -> dict[str, np.ndarray]:
    rows = split.rows[:count]
    fields = {"names": [f"{name}[{row:09}]" for row in rows], "splits": [name] * count}
    for field in _FIELDS & split.columns.keys():
        values = split.columns[field][rows]
        fields[field] = values.tolist() if values.dtype == object else values
    # Text as NumPy's own strings: an array of objects would be pickled.
    return {field: np.asarray(values) for field, values in fields.items()}


def _write(
    folder: AnyPath, result: dict[str, Any], examples: dict[str, np.ndarray], task: Task
) -> None:
    storage.write_json(folder / _SUMMARY, result)
    layouts = {"images": task.source.layout, "inputs": task.source.input_layout}
    as_given = {
        name: layout.to_user(examples[name])
        for name, layout in layouts.items()
        if name in examples and layout and not layout.is_picture
    }
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **examples | as_given)
    storage.write(folder / "examples.npz", buffer.getvalue())
    if "images" in examples:
        total = len(examples["images"])
        count = min(total, _MOST_PICTURES if task.source.layout.is_picture else _MOST_PLOTS)
        rows = np.arange(count) * total // count
        pictures = render(task, examples["images"][rows])
        if task.source.input_layout:
            inputs = task.source.input_layout.render(examples["inputs"][rows])
            pictures = images.side_by_side(inputs, pictures)
        storage.write(folder / "preview.png", images.png_bytes(images.whole_sheet(pictures)))
        log.info(f"Look at {folder / 'preview.png'}")
