"""Writes to Weights & Biases, under one run id however often the job restarts."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vdm.errors import UserError
from vdm.io.storage import AnyPath


def require_installed() -> None:
    # Without an origin, it is only a folder of that name in the working directory.
    if not getattr(importlib.util.find_spec("wandb"), "origin", None):
        raise UserError(
            "wandb.project is set, but wandb isn't installed. Run `pip install '.[wandb]'` in the "
            "checkout."
        )


class WandbWriter:
    """Has those methods of clu's `MetricWriter` that a run uses."""

    def __init__(self, run_dir: AnyPath, run_id: str, config: Mapping[str, Any]) -> None:
        import wandb

        self._image = wandb.Image
        folder = os.environ.get("WANDB_DIR") or (run_dir if isinstance(run_dir, Path) else None)
        try:
            self._run = wandb.init(
                project=config["wandb"]["project"],
                entity=config["wandb"]["entity"] or None,
                id=run_id,
                name=run_dir.name,
                group=run_dir.parent.name,
                dir=folder,
                resume="allow",
                reinit="create_new",
                # Its metadata would hold the command line, with any password in that.
                settings=wandb.Settings(console="off", x_disable_meta=True),
            )
        except wandb.Error as error:
            raise UserError(
                f"Couldn't start Weights & Biases: {error} Log in with `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from error
        self._first_step = self._run.step

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        # Its history can't go back. It has the repeated steps already, with the same values.
        if step >= self._first_step:
            self._run.log(dict(scalars), step=step)

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        self.write_scalars(step, {name: self._image(image) for name, image in images.items()})

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        """Captions are on the pictures already."""

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        self._run.config.update(dict(hparams), allow_val_change=True)

    def flush(self) -> None:
        """Does nothing, since a process of wandb's own does the sending."""

    def close(self) -> None:
        self._run.finish()
