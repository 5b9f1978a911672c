"""Remakes the curves and tables of docs/likelihood.md, on CIFAR-10's validation images.

Every run is an ordinary one in --workdir, so running this again resumes it. It takes about 80
minutes, and its times are for one core if it is started with `taskset -c 0`.

The recipe leaves out what didn't help at these budgets: Muon, a level at lower resolution, patches,
dilated and depthwise convolutions, squeeze-and-excitation, attention, a mixture for each value,
inputs divided by the local contrast, a bank of linear guesses, a schedule for each colour, a rate
for each layer, and antithetic noise.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from _commands import Keys, config_flags, metrics_of, result_of
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import vdm
from studies import PICTURES, print_table


def sized(width: int, depth: int, steps: int, rate: float, decay: float) -> Keys:
    keys: Keys = {"model.sm_n_embd": width, "model.sm_n_layer": depth}
    keys |= {"model.network_args.line_size": 8, "model.network_args.line_hidden": 64}
    keys |= {"training.num_steps_train": steps, "training.batch_size_train": 4}
    return keys | {"optimizer.learning_rate": rate, "optimizer.args.weight_decay": decay}


# This is cifar10_fast for each budget. The last is the recipe itself.
OURS: tuple[Keys, ...] = (sized(32, 6, 1200, 1e-2, 0.1), sized(40, 8, 4000, 8e-3, 0.07), {})
# Each changes the smallest of those.
ABLATIONS = {
    "model.importance_weights": True,
    "model.expansion": 1,
    "model.guesses": 1,
    "model.line_codes": False,
    "optimizer.args.whiten": False,
}
# Test bits/dim, at their papers' steps times our count of a step of the same network.
PUBLISHED = {
    "DDPM": (0.8e6 * 4.8, 3.75),
    "VDM": (10e6 * 21, 2.65),
    "VDM, augmented": (10e6 * 490, 2.49),
    "MuLAN 2M": (2e6 * 21, 2.65),
    "MuLAN": (8e6 * 21, 2.60),
}
LEVELS = {"PNG": 5.87, "WebP": 4.62, "JPEG XL": 4.10}
# No run shows where the curve levels off. These are none, and the best published figure.
FLOORS = (0.0, 2.55)
ORIGINAL_STEPS = (25, 98)
ORIGINAL = {
    "weights": "raw",
    "data.validation_size": 2048,
    "training.num_steps_eval": 0,
    "training.num_steps_lr_warmup": 10,
    "training.steps_per_logging": 5,
    "optimizer.learning_rate": 2e-3,
    "optimizer.lr_schedule": "cosine",
    "optimizer.gradient_clip_norm": 1.0,
}


class Point(NamedTuple):
    flops: float
    seconds: float
    bpd: float
    error: float

    def cells(self) -> tuple[str, ...]:
        return (
            f"{self.flops / 1e12:.1f}",
            f"{self.seconds:.0f}",
            f"{self.bpd:.3f} ± {self.error:.3f}",
        )


def trained(options: argparse.Namespace, recipe: str, keys: Keys) -> Point:
    """The time is that of the steps alone, at their median speed."""
    keys = keys | {"sample.count": 0, "training.seed": options.seed}
    if options.data:
        keys["data.path"] = options.data
    result = result_of(f"--config={recipe}", f"--workdir={options.workdir}", *config_flags(keys))
    rows = metrics_of(result["workdir"])
    rate = np.median([row["flops_per_second"] for row in rows if "flops_per_second" in row])
    facts = json.loads(Path(result["workdir"], "run.json").read_text())
    flops = result["step"] * facts["flops_per_step"]
    point = Point(flops, flops / rate, result["eval_bpd"], result["eval_bpd_stderr"])
    print(recipe, keys, *point.cells(), file=sys.stderr)
    return point


def curves(options: argparse.Namespace) -> None:
    ours = [trained(options, "cifar10_fast", keys) for keys in OURS]
    originals = [ORIGINAL | {"training.num_steps_train": steps} for steps in ORIGINAL_STEPS]
    lines = {"the original's U-Net": [trained(options, "cifar10_small", x) for x in originals]}
    lines["ours"] = ours
    columns = ("TFLOP", "seconds", "bits/dim")
    print_table(("recipe", *columns), *((n, *x.cells()) for n in lines for x in lines[n]))
    rows = [
        (f"{name}={value}", *trained(options, "cifar10_fast", OURS[0] | {name: value}).cells())
        for name, value in ABLATIONS.items()
    ]
    print_table(("changed", *columns), *rows)
    predict(ours)
    plot(lines, options.picture)


def power_law(points: list[Point], floor: float) -> Callable[[Any], Any]:
    """Fits floor + a·FLOPs^b."""
    flops, _, bounds, _ = np.array(points).T
    line = np.polyfit(np.log(flops), np.log(bounds - floor), 1)
    return lambda flops: floor + np.exp(np.polyval(line, np.log(flops)))


def predict(points: list[Point]) -> None:
    def row(name: str, fitted: list[Point], flops: float) -> tuple[str, ...]:
        return name, f"{flops:.2g}", *(f"{power_law(fitted, x)(flops):.3f}" for x in FLOORS)

    rows = [row("cifar10_fast, from the others", points[:-1], points[-1].flops)]
    for recipe in ("cifar10_hour", "cifar10_day"):
        rows.append(row(recipe, points, float(vdm.Experiment(recipe).dry_run()["train_flops"])))
    print_table(("predicted", "FLOPs", *(f"with a floor of {floor}" for floor in FLOORS)), *rows)


def plot(lines: dict[str, list[Point]], picture: Path) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    by_time, by_flops = figure.subplots(1, 2, sharey=True, width_ratios=(2, 3))
    for name, line in lines.items():
        flops, seconds, bounds, _ = np.array(line).T
        by_time.loglog(seconds / 60, bounds, "o-")
        (drawn,) = by_flops.loglog(flops, bounds, "o-", label=name)
    beyond = np.geomspace(lines["ours"][-1].flops, 3e19)
    extended = (power_law(lines["ours"], floor)(beyond) for floor in FLOORS)
    style: Keys = {"color": drawn.get_color(), "alpha": 0.2, "linewidth": 0}
    by_flops.fill_between(beyond, *extended, label="ours, predicted", **style)
    _add_published(by_flops)

    for name, level in LEVELS.items():
        by_flops.text(1e22, level, name, color="grey", size=8, ha="right", va="bottom")
        for axes in (by_time, by_flops):
            axes.axhline(level, color="grey", linestyle=":", linewidth=1)
    by_time.set(xlabel="minutes of steps on one core", ylabel="bits/dim on CIFAR-10")
    by_time.set_xticks(minutes := (1, 3, 10, 30, 60), map(str, minutes))
    by_flops.set(xlabel="training FLOPs", ylim=(2.2, 9.5))
    by_flops.set_yticks(ticks := (2.5, 3, 3.5, 4, 5, 6, 7, 8), map(str, ticks))
    for axes in (by_time, by_flops):
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    by_flops.legend(loc="upper center", fontsize=9)
    figure.savefig(picture, dpi=110)


def _add_published(axes: Axes) -> None:
    costs, bounds = np.array(list(PUBLISHED.values())).T
    axes.plot(1e12 * costs, bounds, "k^", label="published, on the test images")
    for name, (cost, bound) in PUBLISHED.items():
        is_left = name.startswith("MuLAN") or "," in name
        place: Keys = {
            "xytext": (-3, 4 if "2M" in name else -10) if is_left else (5, 3),
            "ha": "right" if is_left else "left",
        }
        axes.annotate(name, (1e12 * cost, bound), textcoords="offset points", size=8, **place)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--data", help="the recipes' data.path")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--picture", default=PICTURES / "likelihood.png")
    curves(parser.parse_args())
