"""What scripts/tpu and scripts/slurm share. They run outside .venv, on Python 3.9 or later."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

CHECKOUT = Path(__file__).resolve().parents[1]
FAILED, MISTAKE, DIVERGED, STOPPED = 1, 2, 3, 75


class MistakeError(Exception):
    """Bad input. The message names the cause and the mend."""


class CommandError(Exception):
    """A command failed, and might not if it is tried again."""


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        raw = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=raw, allow_abbrev=False)
        self.add_argument("--print", action="store_true", help="show the commands, and run none")

    def error(self, message: str) -> NoReturn:
        raise MistakeError(f"{message}. See --help.")


def is_flag(word: str, names: str) -> bool:
    """Whether `word` sets one of the flags `a|b|c`, in any of absl's spellings."""
    return bool(re.match(rf"--?({names})(=|\Z)", word))


def without_fresh(flags: list[str]) -> list[str]:
    return [word for word in flags if not is_flag(word, "fresh")]


def fresh_id(flags: list[str], launch: str) -> list[str]:
    """Returns the environment's setting that keeps each attempt of a --fresh command to its run."""
    given = [word.partition("=")[2].lower() for word in flags if is_flag(word, "fresh")]
    return [f"VDM_FRESH_ID={launch}"] if given and given[-1] in ("", "true", "t", "1") else []


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def launch(main: Callable[[list[str], list[str]], int]) -> NoReturn:
    """Calls `main` with the words before `--` and with main.py's flags, which follow it."""
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    own, flags = words[:cut], words[cut + 1 :]
    try:
        for word in flags:
            if is_flag(word, "flagfile"):
                raise MistakeError("--flagfile could hide --fresh. Write its flags out instead.")
            if is_flag(word, "coordinator_address|num_processes|process_id"):
                raise MistakeError(f"The hosts find each other by themselves. Leave out {word}.")
        sys.exit(main(own, flags))
    except (MistakeError, CommandError, OSError) as error:
        say(f"error: {error}")
        sys.exit(MISTAKE if isinstance(error, MistakeError) else FAILED)
