"""This checkout against another, each through its own command line and its own recipes."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

_MAIN = Path(__file__).parents[1] / "main.py"
_STEPS_PER_ROW = 40


def measure(
    scratch: Path,
    other: Path,
    flags: list[str],
    start_up: Callable[[list[str], Path], tuple[float, float]],
) -> dict[str, float]:
    """Returns how many times as fast this checkout is. `other` must have its own .venv."""
    programs = {
        "ours": [sys.executable, str(_MAIN)],
        "other": [str(other / ".venv/bin/python"), str(other / "main.py")],
    }
    speeds = {}
    for side, program in programs.items():
        command = [*program, *flags, f"--workdir={scratch / side}", "--fresh"]
        small, cache = [*command, "--config=cifar10_small"], scratch / side / "cache"
        speeds[side] = {
            "first_step": 1 / start_up(small, cache)[0],
            "first_step_cached": 1 / start_up(small, cache)[0],
            "cifar10_fast_flops": _flops_per_second([*command, "--config=cifar10_fast"]),
        }
        print(side, speeds[side], file=sys.stderr)
    ours, theirs = speeds.values()
    return {f"{name}_speed_over_other": ours[name] / theirs[name] for name in ours}


def _flops_per_second(command: list[str]) -> float:
    """Returns the rate in the fastest of a few rows, since other work only ever slows one."""
    keys = {"num_steps_train": 4 * _STEPS_PER_ROW, "steps_per_logging": _STEPS_PER_ROW}
    command = [*command, *(f"--config.training.{key}={value}" for key, value in keys.items())]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    rows = map(json.loads, Path(result["workdir"], "metrics.jsonl").read_text().splitlines())
    return max(row.get("steps_per_sec", 0) for row in rows) * result["train_flops"] / result["step"]
