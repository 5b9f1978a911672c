"""A few coloured boxes, and small models of them."""

import json

import numpy as np
import trimesh
from flax import traverse_util

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def box(extents=(1, 1, 1), colour=COLOURS["red"]):
    mesh = trimesh.creation.box(extents)
    mesh.visual.vertex_colors = colour
    return mesh


def boxes(folder, count=30):
    """Each colour is a class, and a caption."""
    folder.mkdir()
    random, rows = np.random.default_rng(0), []
    for i in range(count):
        name = list(COLOURS)[i % 3]
        box(random.uniform(0.1, 1, 3), COLOURS[name]).export(folder / f"{i}.ply")
        split = "train" if i >= 6 else "test"
        rows.append({"file_name": f"{i}.ply", "text": name, "label": i % 3, "split": split})
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def config(task, data, changes=None):
    keys = {
        "task": task,
        "data.path": str(data),
        "data.resolution": 8,
        "data.max_voxels": 320,
        "data.image_size": 8,
        "model.width": 8,
        "model.depth": 1,
        "training.num_steps_train": 3,
        "training.num_steps_lr_warmup": 0,
        "training.batch_size_train": 8,
        "training.batch_size_eval": 8,
        "training.eval_repeats": 1,
        "optimizer.learning_rate": 0.01,
        "sample.count": 0,
        "sample.steps": 4,
    }
    keys |= {} if task == "voxel_autoencoder" else {"model.head_width": 4}
    keys |= {"model.window": 16} if task == "sparse_flow" else {"model.patch_size": 2}
    return traverse_util.unflatten_dict(keys | (changes or {}), sep=".")
