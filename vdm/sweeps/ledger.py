"""What has become of each trial. Each has a file of its own, so trials share nothing to lock."""

import re
import time
from typing import Any

from vdm import files, storage
from vdm.config.overrides import Overrides
from vdm.errors import UserError
from vdm.storage import Place
from vdm.sweeps.space import Trial

FORMAT_VERSION = 1
Entry = dict[str, Any]  # state, scores by evaluation, and once it has ended a result or an error


class Ledger:
    def __init__(self, workdir: Place, config_name: str = "") -> None:
        self.folder, self._config_name = workdir / "trials", config_name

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
        entries = sorted((_entry(self.folder / name) for name in names), key=lambda x: x["time"])
        # Mending a trial's code gives it another id.
        latest = {(x["config"], in_words(x["overrides"])): x for x in entries}
        return [
            f"The trial {words} of {config} failed: {entry['error']}"
            for (config, words), entry in latest.items()
            if entry["state"] == "failed"
        ]

    def write(self, trial: Trial, state: str, **facts: Any) -> None:
        entry = {"format_version": FORMAT_VERSION, "overrides": trial.overrides, "state": state}
        entry |= {"config": self._config_name, "time": time.time()}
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
