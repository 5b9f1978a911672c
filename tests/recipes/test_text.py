"""The recipe `text` on the State of the Union addresses. Each takes up to 45 minutes of a core."""

import subprocess
import sys

import pytest

from tests.support import long_command, shared

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]

KNESER_NEY = 1.639  # Its 5-grams on the same chunks, by `scripts/study text`.


@pytest.fixture(scope="module")
def speeches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speeches")
    subprocess.run([sys.executable, shared("data/get-speeches"), folder], check=True)
    return folder / "text8"


@pytest.mark.parametrize(
    ("block_length", "budget", "most"), [(0, "2e13", 2.0), (4, "30m", KNESER_NEY)]
)
def test_the_bound_on_the_test_file(block_length, budget, most, speeches, tmp_path):
    keys = {"data.path": speeches, "model.block_length": block_length, "training.budget": budget}
    flags = (f"--config.{name}={value}" for name, value in keys.items())
    run = long_command("--config=text", *flags, f"--workdir={tmp_path}").result["workdir"]
    result = long_command("--mode=eval", f"--checkpoint={run}").result
    assert result["split"] == "test" and result["examples"] == result["split_size"]
    assert result["eval_bits_per_byte"] + 3 * result["eval_bits_per_byte_stderr"] < most
    assert result["eval_bits_per_byte"] < result["eval_ngram_bits_per_byte"]
    assert result["eval_sample_entropy"] == pytest.approx(
        result["baseline_sample_entropy"], abs=0.1
    )
