"""The likelihoods that `--mode=eval` gives beside a task's loss: by T, by the ODE, and by image."""

import dataclasses
import functools
import io
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
from ml_collections import ConfigDict
from PIL import ImageOps

from vdm.data import windows
from vdm.data.dataset import Split
from vdm.errors import UserError
from vdm.evaluation import by_example, estimate
from vdm.evaluation.base import Evaluation
from vdm.evaluation.cache import EvaluationCache, Scores
from vdm.io import images, tables
from vdm.io.logs import log
from vdm.tasks.likelihood import BoundTask, OdeTask
from vdm.tasks.protocols import WithDensity, has_density, render, with_density
from vdm.tasks.task import Task, Variables, require_pictures

Row = dict[str, Any]
_Score = Callable[[Task, Split, estimate.Draws, str], Scores]
_COLUMNS = ("method", "timesteps", "bpd", "stderr", "is_bound", "network_calls")
_TERMS = ("bpd_recon", "bpd_latent", "bpd_diff")
# An image's score is the mean of this many sets of evenly spread times, whose spread is its error.
_SETS, _SETS_FOR_A_MAP = 4, 16
_THUMBNAIL = 128
_SHOWN, _MAPPED = 16, 8  # These many of the most likely images, and as many of the least.


def likelihoods_for(config: ConfigDict, task: Task, shapes: Variables) -> "Likelihoods | None":
    """Returns None if the config asks for none, and refuses a key that can't apply."""
    asking = [f"eval.{key}" for key in ("timesteps", "ode", "per_image") if config.eval[key]]
    adds_bound = config.eval.bound and has_density(task) and task.loss_name != "bpd"
    if config.eval.per_image:
        require_pictures(task.source, "eval.per_image", may_be_paired=True)
    if not (asking or adds_bound):
        return None
    wanted_by = asking[0] if asking else "eval.bound"
    return Likelihoods(config, with_density(task, wanted_by), shapes, adds_bound)


def settings(config: ConfigDict) -> dict[str, Any]:
    """Returns the keys that the figures of `--mode=eval` depend on, beside the evaluator's."""
    values = config.eval.to_dict() | {"timesteps": list(config.eval.timesteps)}
    names = ["bound", "draws", "ode", "timesteps"]
    if config.eval.ode:
        names += ["ode_draws", "ode_tolerance", "ode_trace"]
    return {f"eval.{name}": values[name] for name in names}


class Likelihoods:
    def __init__(
        self, config: ConfigDict, task: WithDensity, shapes: Variables, with_own_bound: bool
    ) -> None:
        """`with_own_bound` gives `eval_bpd` too, at the model's own T."""
        self._config, self._task = config, task
        self._with_own_bound, wanted = with_own_bound, set(config.eval.timesteps)
        if wanted:
            wanted.add(0)
        if with_own_bound:
            wanted.add(self._task.timesteps)
        self._timesteps = sorted(wanted, key=lambda steps: steps or math.inf)
        self._bound_task = functools.cache(functools.partial(BoundTask, self._task))
        scorer = functools.partial(estimate.Scorer, config.training, shapes=shapes)
        self._scorer = functools.cache(scorer)
        if config.eval.ode and task.source.has_whole_pictures:
            raise UserError("eval.ode is for a model of one size, which has a data.image_size.")
        self._ode = OdeTask(self._task, config.eval) if config.eval.ode else None
        for steps in self._timesteps:  # A T that doesn't suit the model shows before any work.
            self._scorer(self._bound_task(steps), wanted=1)

    def add_to(
        self,
        found: Evaluation,
        variables: Variables,
        split: Split,
        cache: EvaluationCache,
        trained_on: np.ndarray | None = None,
    ) -> None:
        """`variables` are on the devices. Examples that were `trained_on` count in no mean."""

        def score(task: Task, split: Split, plan: estimate.Draws, title: str) -> Scores:
            how = (self._config.eval.draws, task is self._ode and self._ode_settings())
            scorer, seed = self._scorer(task, wanted=len(plan.row)), self._config.training.eval_seed
            return scorer(variables, split, plan, seed, cache.part(title, *how), title)

        found.subject |= self._task.describe_density(split.spec)
        unseen = split.rows if trained_on is None else split.rows[~trained_on]
        if len(unseen):
            self._add_means(found, score, windows.covered(dataclasses.replace(split, rows=unseen)))
        if self._config.eval.per_image:
            found.files |= self._by_image(score, split, trained_on)

    def _add_means(self, found: Evaluation, score: _Score, split: Split) -> None:
        own = self._task.timesteps
        rows = {steps: self._bound(score, split, steps) for steps in self._timesteps}
        deviations = {steps: row.pop("deviations") for steps, row in rows.items()}
        if self._with_own_bound:
            found.add({"bpd": rows[own]["bpd"], "bpd_stderr": rows[own]["stderr"]})
            found.add({term: rows[own][term] for term in _TERMS})
            found.deviations["eval_bpd"] = deviations[own]
            found.subject["timesteps"] = own
        if self._config.eval.timesteps:
            for steps, row in rows.items():
                found.add({f"bpd_by_timesteps/{steps or 'continuous'}": row["bpd"]})
        table = list(rows.values())
        if self._ode:
            table.append(row := self._by_ode(score, self._ode, split))
            found.add({"ode_bpd": row["bpd"], "ode_bpd_stderr": row["stderr"]})
            found.add({"ode_network_calls": row["network_calls"]})
            found.subject["ode_is_bound"] = row["is_bound"]
        if self._config.eval.timesteps or self._ode:
            for row in table:
                log.info(f"{_name(row):>22}: {row['bpd']:.4f} ± {row['stderr']:.4f} bits/dim")
            found.subject["likelihoods"] = table
            cells = ([row.get(name) for name in (*_COLUMNS, *_TERMS)] for row in table)
            found.files["likelihoods.csv"] = tables.csv_bytes((*_COLUMNS, *_TERMS), cells)
            found.files["likelihoods.png"] = images.png_bytes(_plot(table))

    def _bound(self, score: _Score, split: Split, steps: int) -> Row:
        draws = self._config.eval.draws or 1
        plan = estimate.plan_draws(len(split), self._config.training.eval_repeats, draws)
        title = f"The bound at T = {steps}" if steps else "The bound in continuous time"
        result = estimate.estimate(score(self._bound_task(steps), split, plan, title), plan, "bpd")
        means = estimate.scalars(result.means)
        row = {"method": "bound", "timesteps": steps, "bpd": means["bpd"], "stderr": result.stderr}
        return row | {"is_bound": True, **means, "deviations": result.deviations}

    def _by_ode(self, score: _Score, ode: Task, split: Split) -> Row:
        how = self._ode_settings()
        plan = estimate.plan_draws(len(split), self._config.training.eval_repeats, group_size=1)
        scores = score(ode, split, plan, "The ODE")
        if unsolved := np.sum(~np.isfinite(scores["bpd"].total)):
            log.warning(f"The ODE wasn't solved for {unsolved} draws. Raise eval.ode_tolerance.")
        result = estimate.estimate(scores, plan, "bpd")
        return {
            "method": "ode",
            "bpd": float(result.means["bpd"]),
            "stderr": result.stderr,
            "is_bound": how["draws"] == 1 or how["trace"] == "exact",
            "network_calls": float(result.means["calls"]),
            **how,
        }

    def _ode_settings(self) -> Row:
        return {name: self._config.eval[f"ode_{name}"] for name in ("draws", "trace", "tolerance")}

    def _by_image(
        self, score: _Score, split: Split, trained_on: np.ndarray | None
    ) -> dict[str, bytes]:
        usual = estimate.draws_for_one(self._task.source.image_shape) // _SETS
        steps, draws = self._task.timesteps, self._config.eval.draws or usual
        parts = (f"Maps, part {n}" if n > 1 else "Maps" for n in itertools.count(1))

        def each(split: Split, plan: estimate.Draws) -> Scores:
            return score(self._bound_task(steps), split, plan, "Each image")

        def with_map(split: Split, plan: estimate.Draws) -> Scores:
            return score(self._bound_task(steps, True), split, plan, next(parts))

        # A whole picture's map is seen from afar, and so needs no more draws than its score does.
        is_whole, rows = windows.has_whole_pictures(split), np.arange(len(split))
        at_once = is_whole and len(split) <= 2 * _MAPPED
        found = by_example.bounds(with_map if at_once else each, split, rows, draws, _SETS, at_once)
        ranked = _Ranked(split, found, functools.partial(render, cast(Task, self._task)))
        if at_once:
            return ranked.files(found.maps[ranked.mapped], trained_on)
        sets = _SETS if is_whole else _SETS_FOR_A_MAP
        maps = by_example.bounds(with_map, split, ranked.mapped, draws, sets, with_maps=True).maps
        return ranked.files(maps, trained_on)


def _name(row: Row) -> str:
    if row["method"] == "ode":
        return "ODE" if row["is_bound"] else "ODE (biased, no bound)"
    return f"T = {row['timesteps']}" if row["timesteps"] else "continuous time"


def _plot(table: list[Row]) -> np.ndarray:
    def draw(axes: Any) -> None:
        if stepped := [row for row in table if row.get("timesteps")]:
            points = ([row[name] for row in stepped] for name in ("timesteps", "bpd", "stderr"))
            axes.errorbar(*points, fmt="o-", label="T steps")
        for i, row in enumerate(row for row in table if row not in stepped):
            mean, error, colour = row["bpd"], row["stderr"], f"C{i + 1}"
            axes.axhline(mean, color=colour, linestyle="--", label=_name(row))
            axes.axhspan(mean - error, mean + error, color=colour, alpha=0.2)
        axes.set_xscale("log")
        axes.legend()

    return images.plot(draw, "T", "bits/dim")


class _Ranked:
    """Images in the order of their likelihood.

    `mapped` are the images that get a map, the most likely first.
    """

    def __init__(
        self, split: Split, found: by_example.Bounds, render: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self._split, self._render = split, render
        self._bits, self._errors = found.means, found.errors
        self._order = order = np.argsort(self._bits)
        self.mapped = np.append(order[:_MAPPED], order[_MAPPED:][-_MAPPED:])
        has_names = "names" in split.columns
        self._names = list(map(str, split.column("names")[:] if has_names else split.rows))

    def files(self, maps: np.ndarray, trained_on: np.ndarray | None) -> dict[str, bytes]:
        columns = {"name": self._names, "bpd": self._bits.tolist(), "stderr": self._errors.tolist()}
        if trained_on is not None:
            columns["trained_on"] = trained_on.tolist()
        arrays, names = io.BytesIO(), [self._names[i] for i in self.mapped]
        np.savez(arrays, allow_pickle=False, names=names, bits=maps.astype(np.float32))
        return {
            "scores.csv": tables.csv_bytes(list(columns), zip(*columns.values(), strict=True)),
            "most_likely.png": self._sheet(self._order[:_SHOWN]),
            "least_likely.png": self._sheet(self._order[::-1][:_SHOWN]),
            "bits_per_pixel.png": self._maps(maps),
            "bits_per_pixel.npz": arrays.getvalue(),
        }

    def _pictures(self, chosen: np.ndarray) -> Iterable[np.ndarray]:
        if not windows.has_whole_pictures(self._split):
            return self._render(self._split.column("images")[chosen])
        cover = windows.Cover(self._split)
        return (self._render(cover.picture(number)[None])[0] for number in chosen)

    def _sheet(self, chosen: np.ndarray) -> bytes:
        captions = [f"{self._bits[i]:.2f}: {self._names[i][-24:]}" for i in chosen]
        pictures = self._pictures(chosen)
        if windows.has_whole_pictures(self._split):
            small = (ImageOps.pad(images.to_pillow(x), (_THUMBNAIL,) * 2) for x in pictures)
            pictures = (np.atleast_3d(np.asarray(x)) for x in small)
        return images.png_bytes(images.whole_sheet(np.stack(list(pictures)), captions))

    def _maps(self, maps: np.ndarray) -> bytes:
        columns = min(len(maps), _MAPPED)
        bands = math.ceil(len(maps) / columns)
        figure = images.figure(1.3 * columns + 1.2, 2.8 * bands)
        grid = figure.subplots(2 * bands, columns, squeeze=False)
        top = np.nanpercentile(maps, 99)
        for place, picture in enumerate(self._pictures(self.mapped)):
            band, column = divmod(place, columns)
            above, below = grid[2 * band : 2 * band + 2, column]
            above.imshow(picture, cmap="gray", vmin=0, vmax=255)
            above.set_title(f"{self._bits[self.mapped[place]]:.2f} bits/dim", fontsize=9)
            heat = below.imshow(
                maps[place, : len(picture), : picture.shape[1]], cmap="magma", vmin=0, vmax=top
            )
        for axes in grid.flat:
            axes.set_axis_off()
        figure.colorbar(heat, ax=grid, label="bits per pixel", extend="max")
        return images.png_bytes(images.drawn(figure))
