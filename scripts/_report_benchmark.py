"""`--mode=report` on one run and on 200: copies of a short one, with 500 rows of metrics each."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from vdm.io import storage

_MAIN = [sys.executable, str(Path(__file__).parents[1] / "main.py"), "--log_level=error"]
_RUNS, _SEEDS, _ROWS = 200, 4, 500


def measure(scratch: Path) -> dict[str, float]:
    short = ("training.num_steps_train=4", "training.steps_per_sample=1", "model.sm_n_layer=0")
    command = [*_MAIN, f"--workdir={scratch}/real", *(f"--config.{key}" for key in short)]
    real = Path(json.loads(subprocess.check_output(command))["workdir"])
    rows = [json.loads(line) for line in (real / "metrics.jsonl").read_text().splitlines()]
    config, random = storage.read_json(real / "config.json"), np.random.default_rng(0)
    for i in range(_RUNS):
        run = scratch / "many" / "digits" / str(i)
        shutil.copytree(real, run, ignore=shutil.ignore_patterns("state", "events.*"))
        config["training"]["seed"], config["optimizer"]["learning_rate"] = (
            i % _SEEDS,
            i // _SEEDS / 1e3,
        )
        storage.write_json(run / "config.json", config)
        with (run / "metrics.jsonl").open("w") as file:
            for step in range(1, _ROWS + 1):
                for row in rows if step % 50 == 0 else rows[:1]:
                    name = "train_bpd" if "train_bpd" in row else "eval_bpd"
                    print(
                        json.dumps(row | {"step": step, name: 2 + random.random() / step}),
                        file=file,
                    )

    def seconds(folder: Path) -> float:
        started = time.perf_counter()
        subprocess.check_output([*_MAIN, "--mode=report", f"--workdir={folder}"])
        return time.perf_counter() - started

    one, many = seconds(run), seconds(scratch / "many")
    return {"seconds_to_report_on_200_runs": many, "report_time_over_that_of_one_run": many / one}
