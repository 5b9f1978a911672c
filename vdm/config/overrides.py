"""Reads `--config.a.b=value` from a command line.

ml_collections' own flags can't override a key that the file leaves out, take `1e4` for a whole
number, or come before `--config`; so absl gets the other flags, and these are read here.
"""

import re
from collections.abc import Sequence

from vdm.errors import UserError

_OVERRIDE = re.compile(r"--?(?P<negated>no)?config\.(?P<key>[^=]*)(=(?P<value>.*))?", re.DOTALL)

# Key → text as typed; None for a bare `--config.a.b`, which switches a bool on.
Overrides = dict[str, str | None]


def split_overrides(argv: Sequence[str]) -> tuple[Overrides, list[str]]:
    """Returns the overrides, of which the last for a key wins, and the other arguments."""
    overrides: Overrides = {}
    others = []
    remaining = list(argv)
    while remaining:
        argument = remaining.pop(0)
        match = _OVERRIDE.fullmatch(argument)
        if not match:
            others.append(argument)
            continue
        value = match["value"]
        if match["negated"]:
            if value is not None:
                raise UserError(f"{argument}: a --noconfig flag takes no value.")
            value = "False"
        elif value is None and remaining and not re.match(r"--|-[a-zA-Z]", remaining[0]):
            value = remaining.pop(0)
        overrides[match["key"]] = value
    return overrides, others
