import logging

import jax
import pytest

from tests.support import QUICK_DIGITS, Finished, command
from vdm import cli
from vdm.logs import log


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """No test reads or fills the user's caches; all share one of compiled code."""
    folder = tmp_path_factory.mktemp("caches")
    jax.config.update("jax_compilation_cache_dir", str(folder / "vdm" / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    jax.devices()  # settles their number, which a recipe run in this process might change
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        patch.setenv("TFDS_DATA_DIR", str(folder / "tfds"))
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(scope="module", autouse=True)
def compiled_code_released():
    """Each executable takes memory maps, and a process that has 65,530 of them crashes."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def logger_as_in_a_library():
    log.handlers, log.propagate = [], True
    log.setLevel(logging.INFO)


@pytest.fixture
def main(capsys):
    """The command line in this process, where starting Python again would only cost time."""

    def run(*arguments):
        capsys.readouterr()
        code = cli.main([str(argument) for argument in arguments])
        return Finished(code, *capsys.readouterr())

    return run


@pytest.fixture
def compiled():
    """The names of the functions that XLA is asked for during the test."""
    names = []

    def listen(event, duration, fun_name=None, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory, private_caches):
    """Seven steps through the real command line, with intervals that don't divide seven."""
    finished = command(
        *QUICK_DIGITS,
        f"--workdir={tmp_path_factory.mktemp('runs')}",
        *("--config.training.num_steps_train", "7e0"),
        "--config.training.steps_per_logging=3",
        "--config.training.steps_per_save=4",
        "--config.training.steps_per_eval=5",
        "--config.training.steps_per_sample=6",
    )
    assert finished.code == 0, finished.stderr
    return finished
