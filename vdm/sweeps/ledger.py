"""What has become of each trial. Each has a file of its own, so trials share nothing to lock."""

import re
from typing import Any

from vdm import files, storage
from vdm.config.overrides import Overrides
from vdm.errors import UserError
from vdm.storage import Place
from vdm.sweeps.space import Trial

FORMAT_VERSION = 1
Entry = dict[str, Any]  # state, scores by step, and once it has ended a result or an error


class Ledger:
    def __init__(self, workdir: Place) -> None:
        self.folder = workdir / "trials"

    def read(self, trial: Trial) -> Entry:
        path = self.folder / f"{trial.id}.json"
        return _entry(path) if path.is_file() else {"state": "waiting", "scores": {}}

    def failures(self) -> list[str]:
        """In words. Such a trial may have made no run."""
        names = [
            name
            for name in storage.names_in(self.folder)
            if re.fullmatch(r"[0-9a-f]{16}\.json", name)
        ]
        entries = (_entry(self.folder / name) for name in names)
        return [
            f"The trial {in_words(entry['overrides'])} failed: {entry['error']}"
            for entry in entries
            if entry["state"] == "failed"
        ]

    def write(self, trial: Trial, state: str, **facts: Any) -> None:
        entry = {"format_version": FORMAT_VERSION, "overrides": trial.overrides, "state": state}
        line = files.json_line(entry | {"scores": self.read(trial)["scores"]} | facts)
        storage.write(self.folder / f"{trial.id}.json", f"{line}\n".encode())


def in_words(overrides: Overrides) -> str:
    return ", ".join(f"{key}={value}" for key, value in overrides.items())


def _entry(path: Place) -> Entry:
    try:
        entry = storage.read_json(path)
        version = entry["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Delete it; its trial's run will be found.") from error
    storage.require_readable(path, version, FORMAT_VERSION)
    return entry
