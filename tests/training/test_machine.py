import os
import subprocess
import sys

import pytest

from tests.support import ROOT, as_flags, command, toy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="glibc, and cores by affinity")


@pytest.mark.parametrize(
    ("batch", "environment", "expected"),
    [(6, {}, 2), (5, {}, 1), (6, {"JAX_NUM_CPU_DEVICES": 1}, 1)],
)
def test_the_cores_become_devices_where_the_batch_divides(batch, environment, expected):
    flags = as_flags(toy({"training.cpu_devices": 4, "training.batch_size_train": batch}))
    expected = min(expected, len(os.sched_getaffinity(0)))
    assert f"Devices: {expected} × cpu" in command("--dry_run", *flags, **environment).stderr


@pytest.mark.parametrize("own", [None, ""])
def test_the_restart_keeps_the_arguments_and_yields_to_the_users_tunables(own, tmp_path):
    script = tmp_path / "start.py"
    script.write_text(
        "import os, sys\n"
        "from vdm.runtime import machine\n"
        "machine.accelerators.find = list\n"
        "machine.restart_tuned_for_cpu()\n"
        "print(sys.argv[1:], 'hugetlb' in os.environ['GLIBC_TUNABLES'])\n"
    )
    environment = {"PYTHONPATH": str(ROOT)} | ({} if own is None else {"GLIBC_TUNABLES": own})
    printed = subprocess.check_output([sys.executable, script, "a b", "$c"], env=environment)
    assert printed.decode() == f"['a b', '$c'] {own is None}\n"
