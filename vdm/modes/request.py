"""What the command line asks for."""

import dataclasses
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from vdm.config.overrides import Overrides
from vdm.errors import UserError
from vdm.runs.fresh import Marker
from vdm.storage import DEFAULT_WORKDIR, Place
from vdm.training import hosts

if TYPE_CHECKING:
    from vdm.restoring import Checkpoint


@dataclasses.dataclass(frozen=True)
class Request:
    config: ConfigDict
    config_name: str
    overrides: Overrides
    workdir: str | None
    checkpoint: "Checkpoint | None"
    output: str | None
    fresh: bool
    input: str | None = None
    trust_code: bool = False
    overwrite: bool = False
    marker: Marker | None = None
    flags: tuple[str, ...] = ()  # what gives another process this config, with the overrides

    def writable_workdir(self) -> Place:
        return hosts.writable_dir(self.workdir or DEFAULT_WORKDIR, "--workdir")

    def results_dir(self, must_not_hold: tuple[str, ...] = (), what: str = "") -> Place:
        """`--output`, or else the checkpoint's run, or else the workdir."""
        if not self.output:
            run_dir = self.checkpoint.run_dir if self.checkpoint else None
            return hosts.writable_dir(run_dir, "--output") if run_dir else self.writable_workdir()
        folder = hosts.writable_dir(self.output, "--output")
        if hosts.from_leader(lambda: any((folder / name).exists() for name in must_not_hold)):
            raise UserError(f"{folder} already holds {what}. Choose another --output.")
        return folder
