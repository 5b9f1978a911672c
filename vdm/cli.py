"""Flags in, one line of JSON and an exit code out."""

# Slow imports wait inside functions, so that --help and a mistake in the config come back quickly.

import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from absl.flags import FlagValues

from vdm import files, flags, logs
from vdm.config.overrides import Overrides
from vdm.errors import DivergedError, Stopped, UserError
from vdm.logs import log

if TYPE_CHECKING:
    from vdm.modes.request import Request

_DEFAULT_RECIPE = "digits"
_MISTAKE, _DIVERGED, _STOPPED, _INTERRUPTED = 2, 3, 75, 130


def run() -> NoReturn:
    sys.exit(main(sys.argv[1:]))


def main(arguments: Sequence[str]) -> int:
    """Runs one command line, and returns its exit code."""
    try:
        options, overrides = flags.parse(arguments)
        if options.help:
            print(flags.help_text())
            return 0
        logs.log_to_console(options.log_level)
        # Whatever a library or the user's code prints must not get into the result.
        with contextlib.redirect_stdout(sys.stderr):
            result = _run_mode(options, overrides)
    except UserError as error:
        return _report(f"error: {error}", _MISTAKE)
    except DivergedError as error:
        return _report(f"error: {error}", _DIVERGED)
    except Stopped as stop:
        with contextlib.suppress(BrokenPipeError):  # the same signal may have ended our reader
            print(files.json_line(stop.result), flush=True)
            print(stop, file=sys.stderr)
        return _STOPPED
    except KeyboardInterrupt:
        return _report("Interrupted.", _INTERRUPTED)
    print(files.json_line(result))
    return 0


def _run_mode(options: FlagValues, overrides: Overrides) -> dict[str, Any]:
    request = _request(options, overrides)
    from vdm.training import devices

    devices.announce()
    _keep_compiled_code()
    mode = importlib.import_module(f"vdm.modes.{'dry_run' if options.dry_run else options.mode}")
    return mode.run(request)


def _request(options: FlagValues, overrides: Overrides) -> "Request":
    from vdm.config import loading
    from vdm.modes.request import Request

    if options.checkpoint:
        from vdm.restoring import find_checkpoint

        checkpoint = find_checkpoint(options.checkpoint)
        config = checkpoint.config_with(options.config, overrides, options.trust_code)
        source = options.config or (
            checkpoint.run_dir.parent if checkpoint.run_dir else "checkpoint"
        )
    else:
        checkpoint, source = None, options.config or _DEFAULT_RECIPE
        config = loading.resolve(source, overrides)
    name = loading.config_name(source)
    return Request(config, name, overrides, options.workdir, checkpoint, options.output)


def _keep_compiled_code() -> None:
    """Turns on JAX's persistent cache, unless JAX_COMPILATION_CACHE_DIR has done so."""
    import jax

    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _report(message: str, exit_code: int) -> int:
    log.debug(traceback.format_exc())
    print(message, file=sys.stderr)
    return exit_code
