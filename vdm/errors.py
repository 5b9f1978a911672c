"""The failures that are reported without a traceback, and the redaction of secrets from text."""

import difflib
import errno
import re
from collections.abc import Iterable, Mapping
from typing import Any

_OF_A_FAILING_DISK = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH)


class UserError(ValueError):
    """A mistake in the config, the flags or the files. The message names the cause and the mend."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class DivergedError(RuntimeError):
    """Training has gone wrong: many steps in a row weren't finite, or the loss collapsed."""


class MachineError(RuntimeError):
    """The disk, the bucket or a device failed. The same command carries on once that is mended."""


class OutageError(MachineError):
    """A bucket or a server doesn't answer, or answers with a fault of its own."""


class Interrupted(KeyboardInterrupt):
    """A signal cut some work short."""


class Stopped(KeyboardInterrupt):
    """Training saved its state and stopped early. `result` is what it had reached."""

    def __init__(self, result: dict[str, Any]) -> None:
        where = f" at step {result['step']}" if "step" in result else ""
        super().__init__(
            f"Stopped by a signal{where}, with nothing lost. To carry on, run "
            "the same command again, without --fresh."
        )
        self.result = result


class StoppedEarly(Stopped):
    """A sweep ended one of its weak trials, which saved its state."""

    def __str__(self) -> str:
        return f"The sweep stopped this trial early, at step {self.result['step']}."


def blamed(error: BaseException, message: str) -> UserError | OutageError:
    """Returns the error to raise for `error`: a mistake, unless a disk or the network failed."""
    is_outage = (
        isinstance(error, ConnectionError | TimeoutError)
        or getattr(error, "errno", None) in _OF_A_FAILING_DISK
        or is_a_servers_fault(error)
    )
    return OutageError(redacted(message)) if is_outage else UserError(message)


def is_a_servers_fault(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", 0) or 0
    return status in (408, 429) or status >= 500


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns ' Did you mean X?' for the nearest known word, or '' if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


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
