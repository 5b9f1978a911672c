"""Trains, evaluates and samples diffusion models.

  vdm                                          train the digits recipe
  vdm --config=cifar10 --config.optimizer.learning_rate=1e-4
  vdm --mode=eval --checkpoint=RUN
  vdm --mode=sample --checkpoint=RUN --config.sample.count=16

--config.a.b=value overrides any key; docs/config.md lists them. Logs go to stderr,
and the result to stdout as one line of JSON.
Exit codes: 0 finished, 2 a mistake, 3 diverged, 75 saved and stopped by a signal.
"""

# Slow imports wait inside functions, so that --help and a mistake in the config come back quickly.

import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from absl import flags

from vdm import files, logs
from vdm.config.overrides import Overrides, split_overrides
from vdm.errors import DivergedError, Stopped, UserError, suggestion

if TYPE_CHECKING:
    from vdm.modes.request import Request

_DEFAULT_RECIPE = "digits"
_MISTAKE, _DIVERGED, _STOPPED, _INTERRUPTED = 2, 3, 75, 130


def run() -> NoReturn:
    sys.exit(main(sys.argv[1:]))


def main(arguments: Sequence[str]) -> int:
    """Runs one command line, and returns its exit code."""
    try:
        overrides, arguments = split_overrides(arguments)
        options = _parse_flags(arguments)
        if options.help:
            print(
                __doc__, options.get_help(include_special_flags=False).split("\n", 2)[2], sep="\n"
            )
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
        print(files.json_line(stop.result))
        return _report(str(stop), _STOPPED)
    except KeyboardInterrupt:
        return _report("Interrupted.", _INTERRUPTED)
    print(files.json_line(result))
    return 0


def _define_flags() -> flags.FlagValues:
    options = flags.FlagValues()
    strings = {
        "config": (None, f"A file or a recipe. By default the checkpoint's, or {_DEFAULT_RECIPE}."),
        "workdir": ("runs", "Where runs go."),
        "checkpoint": (None, "A run, RUN@STEP, or a checkpoint of google-research/vdm."),
        "output": (None, "Where eval and sample write. By default inside the checkpoint's run."),
    }
    for name, (default, meaning) in strings.items():
        flags.DEFINE_string(name, default, meaning, flag_values=options)
    choices = {
        "mode": (["train", "eval", "sample"], "What to do."),
        "log_level": (["info", "debug", "warning", "error"], "The least that the console shows."),
        "model": (["vdm"], "As in google-research/vdm."),
    }
    for name, (values, meaning) in choices.items():
        flags.DEFINE_enum(name, values[0], values, meaning, options, case_sensitive=False)
    switches = {
        "dry_run": "Check the config, and print its size and cost. Needs no data.",
        "trust_code": "Let a checkpoint run the user's files that it names.",
    }
    for name, meaning in switches.items():
        flags.DEFINE_bool(name, False, meaning, options)
    flags.DEFINE_bool("help", False, "Show this text.", options, short_name="h")
    return options


def _parse_flags(arguments: Sequence[str]) -> flags.FlagValues:
    options = _define_flags()
    try:
        _, *strays = options(["vdm", *arguments])
    except flags.UnrecognizedFlagError as error:
        name = error.flagname
        hint = f" Did you mean --config.{name}?" if "." in name else ""
        hint = hint or suggestion(f"--{name}", [f"--{known}" for known in options])
        raise UserError(f"There is no flag --{name}.{hint or ' --help lists them.'}") from error
    except flags.Error as error:
        raise UserError(str(error)) from error
    if strays:
        raise UserError(f"{strays[0]} belongs to no flag. Write flags as --name=value.")
    if options.mode != "train" and not (options.checkpoint or options.dry_run or options.help):
        raise UserError(f"--mode={options.mode} needs --checkpoint=RUN.")
    if options.mode == "train" and options.output:
        raise UserError("--output is for eval and sample. Training writes into --workdir.")
    return options


def _run_mode(options: flags.FlagValues, overrides: Overrides) -> dict[str, Any]:
    request = _request(options, overrides)
    from vdm.training import devices

    devices.announce()
    _keep_compiled_code()
    mode = importlib.import_module(f"vdm.modes.{'dry_run' if options.dry_run else options.mode}")
    return mode.run(request)


def _request(options: flags.FlagValues, overrides: Overrides) -> "Request":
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
    print(message, file=sys.stderr)
    return exit_code
