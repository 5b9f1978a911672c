"""Keeps the passwords and tokens in URLs out of everything that is stored or shown."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
# In our own schemes, an @ names a step or a revision.
_SCHEME = r"(?<![a-z0-9])(?!gs:|hf:)[a-z][a-z0-9]{0,20}://"
# A password may hold an @, a space or a slash, but a host's port is no password.
_CREDENTIALS = re.compile(
    rf"({_SCHEME})[^\s/@:]*(?::[^/\n]*|:(?!\d+/)\S*)?@",
    re.IGNORECASE,
)
# urllib3's messages give a URL's path alone, after "url: ".
_QUERY = re.compile(rf"((?:{_SCHEME}|url: /)[^\s?]*\?)(\S+)", re.IGNORECASE)


def redacted(value: Any) -> Any:
    """Returns text, or dicts and lists of it, without any URL's credentials or query values."""
    if isinstance(value, Mapping):
        return {name: redacted(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(redacted, value))
    if not (isinstance(value, str) and ("://" in value or "url: /" in value)):
        return value
    return _QUERY.sub(_without_values, _CREDENTIALS.sub(rf"\1{HIDDEN}@", value))


def _without_values(match: re.Match[str]) -> str:
    # No name tells a secret from a harmless value, so all values go.
    fields = (field.partition("=") for field in match[2].split("&"))
    return match[1] + "&".join(f"{name}={HIDDEN}" if rest else HIDDEN for name, _, rest in fields)
