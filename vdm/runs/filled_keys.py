"""Keys that a config leaves open, and takes from the run that it resumes or the weights it loads.

They say how a run of an earlier format was split and normalised, how long its prompts may be, and
which links were dead.
"""

import json
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from vdm.config.keys import Key
from vdm.config.layering import flatten
from vdm.config.migration import as_originally
from vdm.runs import frozen_models
from vdm.runs.finding import Destination
from vdm.runs.identity import Identity
from vdm.tasks.common import adapters


def from_runs(identity: Identity, destination: Destination) -> list[dict[str, Any]]:
    """Returns the open keys' values in each run that may be this one, the newest run first."""
    found = []
    for run in destination.candidates():
        changed = {change.key for change in identity.differences(run.config, run.code, None)}
        values = _open_keys(identity.config, run.config, identity.schema)
        if changed <= values.keys() and values not in found:
            found.append(values)
    return found


def from_weights(config: ConfigDict, destination: Destination) -> dict[str, Any]:
    """Returns what a new run needs so that loaded weights keep their meaning and their split."""
    if (source := frozen_models.starting_point(config, destination.beside)) is None:
        return {}
    ours = json.loads(json.dumps(config.to_dict()))
    theirs = source.config or {"model": as_originally(ours.get("model", {}))}
    values = {}
    if groups := theirs.get("model", {}).get("sm_norm_groups"):
        is_open = ours.get("model", {}).get("sm_norm_groups") == 0
        if is_open and ours["model"]["sm_n_embd"] == theirs["model"]["sm_n_embd"]:
            values["model.sm_norm_groups"] = groups
    if theirs.get("model", {}).get("gamma_min_as_given") and "gamma_min" in ours.get("model", {}):
        values["model.gamma_min_as_given"] = True
    length = theirs.get("model", {}).get("text_length")
    if length and ours.get("model", {}).get("text_length") == 0:
        is_used = "text" in theirs["model"]["conditions"] or adapters.is_in(ours)
        values |= {"model.text_length": length} if is_used else {}
    data = theirs.get("data", {})
    if data.get("split_on_prepared") and data["path"] == ours["data"]["path"] != "":
        values["data.split_on_prepared"] = True
    return values


def _open_keys(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], schema: Mapping[str, Key]
) -> dict[str, Any]:
    given, stored = (flatten(config, schema, skip_unknown=True) for config in (ours, theirs))
    is_open = (name for name, x in given.items() if schema[name].is_filled and not x)
    return {name: stored[name] for name in is_open if stored.get(name)}
