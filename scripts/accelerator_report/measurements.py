"""What a report measures, in the order of its worth, and the data that it makes for that."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import trimesh
from _commands import Keys, config_flags

PRECISIONS = ("float32", "bfloat16")
_PICTURES_IN_A_FILE, _BOXES, _DAYS = 512, 64, 800

_BY_CLASS = {"model.conditions": "class", "model.classes": 3}
# For each task, a recipe, its made-up data, and what frees it from downloads and earlier runs.
TASKS: dict[str, tuple[str, str, Keys]] = {
    "variational": ("cifar10_small", "cifar10", {}),
    # cuDNN's attention takes 64 tokens, and not the recipe's 16.
    "denoising": ("digits_class", "", {"model.patch_size": 1}),
    "mean_flow": ("digits_mean_flow", "", {}),
    "masked": ("digits_masked", "", {}),
    "text": ("text", "letters.txt", {"training.budget": "1e12", "model.attention_every": 4}),
    "autoencoder": ("emoji_autoencoder", "pictures.npy", {}),
    "forecast": ("forecast", "table.csv", {"data.horizon": 7}),
    "structure": ("shapes_structure", "boxes", _BY_CLASS),
    "sparse_flow": ("shapes_text", "boxes", _BY_CLASS | {"model.structure": ""}),
    "voxel_autoencoder": ("shapes_autoencoder", "boxes", {}),
}
_FEW = {"training.batch_size_train": 8}
_HELD_OUT = {"data.validation_size": 128}
# The recipes that are timed, each with its keys at full size, and those at a CPU's small size.
RECIPES: dict[str, tuple[Keys, Keys]] = {
    "cifar10": ({}, _FEW | {"model.sm_n_embd": 32, "model.sm_n_layer": 1}),
    "cifar10_ddpm": ({}, _FEW | {"model.width": 32, "model.depth": 1, "model.multipliers": "1,1"}),
    "cifar10_hour": (_HELD_OUT, _HELD_OUT | _FEW | {"model.sm_n_embd": 32, "model.sm_n_layer": 2}),
    "cifar10_pictures": ({"training.budget": "1e18"}, {"training.budget": "1e12"}),
}


class Measurement(NamedTuple):
    """One `--mode=check`, which either compares a task with the CPU or times a recipe."""

    subject: str
    is_timed: bool
    precision: str
    deterministic: bool
    recipe: str
    data: str
    keys: Keys

    @property
    def name(self) -> str:
        words = ["time" if self.is_timed else "check", self.subject, self.precision]
        return "/".join(words if self.deterministic else [*words, "nondeterministic"])

    def flags(self, data: Path) -> list[str]:
        keys: Keys = self.keys | {
            "training.precision": self.precision,
            "training.deterministic": self.deterministic,
            "training.cpu_devices": 1,
            "sample.count": 0,
        }
        if self.data:
            keys["data.path"] = data / self.data
        if not self.is_timed:  # A call of many steps would keep the device from the others.
            keys["training.substeps"] = 4
        return [f"--config={self.recipe}", *config_flags(keys)]

    def description(self) -> dict[str, Any]:
        return {"name": self.name} | {k: x for k, x in self._asdict().items() if k != "data"}


def in_order(platform: str) -> list[Measurement]:
    """`cifar10` compiles the longest, so with a dozen cores all its forms start at once."""

    def checks(precision: str) -> list[Measurement]:
        return [Measurement(task, False, precision, True, *how) for task, how in TASKS.items()]

    def timings(recipe: str, deterministic: bool) -> list[Measurement]:
        full, small = RECIPES[recipe]
        how = (recipe, "cifar10", small if platform == "cpu" else full)
        return [Measurement(recipe, True, x, deterministic, *how) for x in PRECISIONS]

    main, *others = RECIPES
    first_check, *other_checks = checks("float32")
    found = [first_check, *timings(main, True), *other_checks, *timings(main, False)]
    found += checks("bfloat16")
    found += [one for recipe in others for is_on in (True, False) for one in timings(recipe, is_on)]
    # Only a GPU's kernels depend on training.deterministic.
    return found if platform == "gpu" else sorted(found, key=lambda one: not one.deterministic)


def make_data(folder: Path) -> Path:
    """Random values take as long as real ones, and compare as well."""
    random = np.random.default_rng(0)
    (folder / "cifar10").mkdir(parents=True)
    for name in (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"):
        records = random.integers(256, size=(_PICTURES_IN_A_FILE, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(folder / f"cifar10/{name}.bin")
    np.save(folder / "pictures.npy", records[:, 1:].reshape(-1, 32, 32, 3))
    random.integers(ord("a"), ord("e"), 100_000, np.uint8).tofile(folder / "letters.txt")

    days, walks = pd.date_range("2001-01-01", periods=_DAYS), random.normal(size=(2, _DAYS))
    table = pd.DataFrame({"day": days, "a": walks[0].cumsum(), "b": walks[1].cumsum()})
    table.to_csv(folder / "table.csv", index=False)

    (folder / "boxes").mkdir()
    rows = []
    for i in range(_BOXES):
        box = trimesh.creation.box(random.uniform(0.1, 1, 3))
        box.visual.vertex_colors = random.integers(256, size=3)
        box.export(folder / f"boxes/{i}.ply")
        rows.append(json.dumps({"file_name": f"{i}.ply", "label": i % 3}))
    (folder / "boxes/metadata.jsonl").write_text("\n".join(rows))
    return folder
