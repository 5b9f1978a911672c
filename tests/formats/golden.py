"""Tiny runs of every task and network as a release stored them, and what they gave there.

To pin a release, put its checkout first on PYTHONPATH and run this file with the folder to fill:

    PYTHONPATH=RELEASE python tests/formats/golden.py tests/formats/release-N

It uses only the command line and `vdm.load`, so that the same code observes every release.
"""

import contextlib
import io
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

import vdm
from tests.support import images, shapes
from vdm import cli

STEPS, MORE_STEPS = 12, 3
_ALL = {
    "training.num_steps_train": STEPS,
    "training.num_steps_lr_warmup": 2,
    "training.batch_size_train": 8,
    "training.batch_size_eval": 16,
    "training.num_steps_eval": 2,
    "training.eval_repeats": 1,
    "training.steps_per_logging": 1,
    "training.checkpoints_to_keep": 1,
    "optimizer.learning_rate": 0.01,
    "sample.count": 0,
    "sample.steps": 4,
}
_DIGITS = {"data.dataset": "digits"}
_PICTURES = {"data.dataset": "files", "data.path": "pictures", "data.image_size": 8}
_UNET = _DIGITS | {"model.vocab_size": 17, "model.sm_n_embd": 8, "model.sm_n_layer": 0}
_SMALL = {"model.width": 8, "model.depth": 1}
_BY_CLASS = {"model.conditions": "class", "model.classes": 10}
_DENOISING = _DIGITS | _SMALL | {"task": "denoising"}
_DIT = _DENOISING | _BY_CLASS | {"model.network": "dit", "model.schedule": "cosine"}
_AUTOENCODER = {"task": "autoencoder", "model.width": 8, "model.depth": 0, "model.patch_size": 2}
_AUTOENCODER |= {"model.multipliers": "1,", "model.latent_channels": 2}
_BOXES = _SMALL | {"data.path": "boxes", "data.resolution": 8, "data.max_voxels": 320}
_BOXES |= {"data.image_size": 8, "data.use_splits": False, "data.test_share": 0.3}

# A case may name the run of an earlier one.
CASES = {
    "unet": _UNET
    | {
        "training.precision": "float16",
        "optimizer.adaptive_clip": True,
        "optimizer.clip_history": 5,
        "optimizer.extra_ema_rates": 0.5,
        "data.validation_size": 64,
    },
    "unet_32": _UNET | {"model.sm_n_embd": 32, "optimizer.name": "sgd"},
    "gated": _PICTURES
    | {
        "data.validation_size": 8,
        "model.network": "gated",
        "model.sm_n_embd": 8,
        "model.sm_n_layer": 1,
        "model.linear_start": True,
        "model.level_grid": True,
        "model.gamma_type": "learnable_pinned",
        "model.importance_sampling": "adaptive",
        "optimizer.name": "soap",
        "optimizer.power_emas": "0.05,0.1",
    },
    "ddpm_unet": _DENOISING | {"model.multipliers": "1,1", "model.depth": 0},
    "dit": _DIT | {"model.prediction": "v", "sample.guidance": 2},
    "adapter": _DIT
    | {"model.prediction": "v", "model.adapter_rank": 2, "training.init_from": "runs/dit"},
    "autoencoder": _PICTURES | _AUTOENCODER,
    "latent_uvit": _DENOISING
    | _PICTURES
    | {
        "model.network": "uvit",
        "model.schedule": "flow",
        "model.prediction": "flow",
        "model.autoencoder": "runs/autoencoder",
        "model.conditions": "text",
        "model.text_encoder": "bert",
        "model.text_length": 6,
        "sample.sampler": "euler",
    },
    "codebook": _DIGITS | _AUTOENCODER | {"model.codebook_size": 8},
    "masked": _DIGITS
    | _SMALL
    | {"task": "masked", "model.autoencoder": "runs/codebook", "model.head_width": 4},
    "voxel_autoencoder": _BOXES | {"task": "voxel_autoencoder", "model.patch_size": 2},
    "structure": _BOXES | {"task": "structure", "model.patch_size": 2, "model.head_width": 4},
    "sparse_flow": _BOXES
    | {
        "task": "sparse_flow",
        "model.window": 16,
        "model.head_width": 4,
        "model.structure": "runs/structure",
    },
}
SWEEP = _UNET | _PICTURES | {"model.vocab_size": 256, "data.validation_size": 8, "exp_name": "a"}
SWEEP |= {"sweep.grid.optimizer.learning_rate": "0.01,0.02"}
_INPUTS = {
    # Each further step's Fourier features would magnify a processor's rounding 800 times.
    "unet": {"steps": 2},
    "unet_32": {"steps": 2},
    "gated": {"steps": 2},
    "dit": {"label": [3, 7]},
    "adapter": {"label": [3, 7]},
    "latent_uvit": {"prompt": ["a dark tile", "a light tile"]},
    "autoencoder": {"image": np.arange(192, dtype=np.uint8).reshape(1, 8, 8, 3)},
    "codebook": {"image": np.arange(64, dtype=np.uint8).reshape(1, 8, 8, 1) % 17},
}


def flags(keys):
    return [
        "--config=empty.py",
        "--workdir=runs",
        *(f"--config.{key}={value}" for key, value in (_ALL | keys).items()),
    ]


def write_data(folder):
    """What the runs read, the same each time."""
    (folder / "empty.py").write_text("def get_config():\n    return {}\n")
    (folder / "pictures").mkdir()
    random = np.random.RandomState(0)
    for i in range(60):
        shade = list(images.SHADES)[i % 3]
        values = images.SHADES[shade] + random.randint(-30, 31, (12, 12, 3))
        Image.fromarray(values.astype(np.uint8)).save(folder / "pictures" / f"{i}.png")
        (folder / "pictures" / f"{i}.txt").write_text(f"a {shade} tile")
    shapes.boxes(folder / "boxes")
    images.bert(folder / "bert")


def result_of(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(list(arguments)) == 0
    return json.loads(output.getvalue())


def evaluation(name, checkpoint):
    keys = [f"--config.{key}={x}" for key, x in CASES[name].items() if key == "data.path"]
    result = result_of("--mode=eval", f"--checkpoint={checkpoint}", "--output=results", *keys)
    figures = {key: x for key, x in result.items() if key.startswith("eval_") and "/" not in key}
    return figures | {key: result[key] for key in ("step", "split", "examples", "changes")}


def samples(name, checkpoint):
    if name == "voxel_autoencoder":  # It only reconstructs the data's own shapes.
        return None
    is_second_stage = name == "sparse_flow"
    keys = {"model": {"structure": "runs/structure"}} if is_second_stage else None
    drawn = vdm.load(checkpoint, keys).sample(2, **_INPUTS.get(name, {}))
    if isinstance(drawn, list):
        rows = np.concatenate([np.hstack(shape)[::16] for shape in drawn])
        return [*(len(shape.coords) for shape in drawn), *rows.astype(float).round(4).flat]
    return drawn.ravel().tolist()


def further_steps(name, changes=None):
    """The run's own command finds it, and trains on."""
    longer = {"training.num_steps_train": STEPS + MORE_STEPS} | (changes or {})
    result = result_of(*flags(CASES[name] | longer))
    lines = Path(result["workdir"], "metrics.jsonl").read_text().splitlines()
    rows = [row for row in map(json.loads, lines) if row["step"] > STEPS]
    names = ("train_bpd", "train_loss", "eval_bpd", "eval_loss")
    losses = [row[key] for row in rows for key in names if key in row]
    return {"run": Path(result["workdir"]).name, "from": result["start_step"], "losses": losses}


def _pack(target, *folders):
    def without_logs_and_owners(member):
        is_log = "tfevents" in member.name or member.name.endswith("train.log")
        return None if is_log else member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(target, "w:xz") as archive:
        for folder in folders:
            archive.add(folder, filter=without_logs_and_owners)


def pin(target):
    scratch = Path("/tmp/vdm")  # Stored configs hold absolute paths.
    scratch.mkdir()
    os.chdir(scratch)
    write_data(scratch)
    for name, keys in CASES.items():
        sys.argv = ["vdm", *flags(keys)]
        shutil.move(result_of(*flags(keys))["workdir"], f"runs/{name}")
    result_of("--mode=export", "--checkpoint=runs/gated", "--output=export")
    result_of("--mode=sweep", *flags(SWEEP), "--workdir=sweep")
    _pack(target / "stored.tar.xz", "runs", "export", "sweep")

    expected = {
        name: {"evaluation": evaluation(name, run), "samples": samples(name, run)}
        for name in CASES
        for run in [f"runs/{name}"]
    }
    for name in reversed(CASES):  # Each trains on before the runs that it is built on do.
        expected[name]["further_steps"] = further_steps(name)
    lines = (f'"{name}": {json.dumps(found)}' for name, found in expected.items())
    (target / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    pin(Path(sys.argv[1]).absolute())
