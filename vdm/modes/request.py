"""What the command line asks for."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from vdm import files
from vdm.config.overrides import Overrides

if TYPE_CHECKING:
    from vdm.restoring import Checkpoint


@dataclasses.dataclass(frozen=True)
class Request:
    config: ConfigDict
    config_name: str
    overrides: Overrides
    workdir: str
    checkpoint: "Checkpoint | None"
    output: str | None

    def results_dir(self) -> Path:
        """`--output`, or else the checkpoint's run, or else the workdir."""
        run_dir = self.checkpoint.run_dir if self.checkpoint else None
        if folder := self.output or run_dir:
            return files.writable_dir(folder, "--output")
        return files.writable_dir(self.workdir, "--workdir")
