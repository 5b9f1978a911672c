"""What the studies share: running main.py, and printing a table for the manual."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).parents[1]

Keys = dict[str, Any]


def main_py(*flags: str) -> Keys:
    command = [sys.executable, str(CHECKOUT / "main.py"), *flags]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if finished.returncode:
        sys.exit(finished.returncode)
    return json.loads(finished.stdout)


def config_flags(keys: Keys) -> list[str]:
    return [f"--config.{key}={value}" for key, value in keys.items()]


def table(*rows: tuple[Any, ...]) -> None:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    print(lines[0], "|---" * len(rows[0]) + "|", *lines[1:], "", sep="\n", flush=True)
