"""What has become of each trial. Each has a file of its own, so trials share nothing to lock."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vdm.config.overrides import Overrides
from vdm.errors import UserError
from vdm.io import files, storage
from vdm.io.storage import AnyPath
from vdm.runs import record
from vdm.runs.finding import TRIAL_FILE
from vdm.sweeps.space import Point, Trial

FORMAT_VERSION = 2
Entry = dict[str, Any]  # state, scores by evaluation, and once it has ended a result or an error


class TrialStore:
    def __init__(self, workdir: AnyPath, config_name: str = "", base: str = "") -> None:
        """`base` is the id of the config that the trials' overrides are laid over."""
        self.folder, self._config_name, self._base = workdir / "trials", config_name, base

    def read(self, trial: Trial) -> Entry:
        path = self.folder / f"{trial.id}.json"
        if path.is_file():
            entry = _entry(path)
            return entry if _is_of(entry, trial) else _waiting()
        path = self.folder / f"{trial.id_in_format_1}.json"
        is_ours = path.is_file() and (entry := _entry(path))["format_version"] == 1
        return entry if is_ours and _is_of(entry, trial) else _waiting()

    def entries_of(self, points: Sequence[Point]) -> Iterator[Entry]:
        """Yields those of this sweep, as they are read. That needs no trial's config."""
        wanted = {in_words(point.overrides) for point in points}
        for entry in self._entries():
            is_ours = (entry["config"], entry.get("base", self._base)) == (
                self._config_name,
                self._base,
            )
            if is_ours and in_words(entry["overrides"]) in wanted:
                yield entry

    def claim_of(self, trial: Trial) -> AnyPath:
        """Returns the folder whose lease a worker holds while it trains the trial."""
        return self.folder / "claims" / trial.id

    def write_arms(self, trials: Sequence[Trial], judged: Mapping[str, Any]) -> None:
        """Notes for reports which trial is of which arm, and how they are `judged`."""
        listed = [
            {"id": x.id, "arm": x.arm, "setting": {n: x.overrides[n] for n in x.setting}}
            for x in trials
        ]
        facts = files.with_checksum({"format_version": 1, **judged, "trials": listed})
        storage.write_json(self.folder / "arms" / f"{self._config_name}.json", facts)

    def arms(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each ablation's name and what `write_arms` noted, with each trial's `entry`."""
        for name in (x for x in storage.names_in(self.folder / "arms") if x.endswith(".json")):
            sweep = _entry(self.folder / "arms" / name)
            for trial in sweep["trials"]:
                path = self.folder / f"{trial['id']}.json"
                trial["entry"] = _entry(path) if path.is_file() else _waiting()
            yield name.removesuffix(".json"), sweep

    def _entries(self) -> Iterator[Entry]:
        names = filter(TRIAL_FILE.fullmatch, storage.names_in(self.folder))
        return (_entry(self.folder / name) for name in names)

    def failures(self) -> list[str]:
        """Describes each failed trial. Such a trial may have made no run."""
        entries = sorted(self._entries(), key=lambda x: x["time"])
        # Mending a trial's code gives it another id.
        latest = {(x["config"], in_words(x["overrides"])): x for x in entries}
        return [
            f"The trial {words} of {config} failed: {entry['error']}"
            for (config, words), entry in latest.items()
            if entry["state"] == "failed"
        ]

    def write(self, trial: Trial, state: str, **facts: Any) -> None:
        entry = {"format_version": FORMAT_VERSION, "overrides": trial.overrides, "state": state}
        entry |= {"config": self._config_name, "base": self._base, "time": time.time()}
        entry |= {"scores": self.read(trial)["scores"]} | facts
        line = files.json_line(files.with_checksum(entry))
        storage.write(self.folder / f"{trial.id}.json", f"{line}\n".encode())


def in_words(overrides: Overrides) -> str:
    return ", ".join(f"{key}={value}" for key, value in overrides.items())


def _entry(path: AnyPath) -> Entry:
    try:
        return storage.checked(path, storage.read_json(path), FORMAT_VERSION)
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"{path} is damaged. Delete it; its trial's run will be found.") from error


def _waiting() -> Entry:
    return {"state": "waiting", "scores": {}}


def _is_of(entry: Entry, trial: Trial) -> bool:
    """In format 1, a trial's id left out `exp_name`, and only its run has that."""
    is_unsure = entry["format_version"] == 1 and "result" in entry
    run = record.read(storage.as_path(entry["result"]["workdir"])) if is_unsure else None
    return run is None or run.config["exp_name"] == trial.config.exp_name
