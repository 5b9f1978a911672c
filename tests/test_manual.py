"""The manual's commands, page by page and in their order, at a small size."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vdm
from tests.support import ROOT, rain, series, shared, text
from vdm.cli import flags
from vdm.config.files import RECIPES
from vdm.plan.configs import read_config
from vdm.tasks import TASK_NAMES, find_task, keys_of

PAGES = {page.stem: page for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
SMALL = {
    "training.num_steps_train": 2,
    "training.batch_size_train": 4,
    "training.batch_size_eval": 4,
    "training.eval_repeats": 1,
    "training.steps_per_save": 1,
    "sample.count": 0,
    "sample.steps": 2,
    "statistics.count": 1,
}
THIN = {"model.sm_n_embd": 4, "model.sm_n_layer": 0}
LATER = {
    "training.num_steps_eval": 1,
    "training.batch_size_eval": 4,
    "training.eval_repeats": 1,
    "sample.steps": 2,
    "sample.count": 2,
    "compress.timesteps": 4,
}
# Only where the command names them.
CAPPED = {
    "distances.count": 8,
    "data.validation_size": 8,
    "training.keep_every": 1,
    "eval.timesteps": 4,
}
# Their first command stands for one that the reader has run already.
NEED_A_RUN = ("evaluation", "compression", "resuming", "reuse", "results", "judging", "reports")
# Other tests run these, with stand-ins for the services, or with files that fit them.
ELSEWHERE = ("ablations", "hosts", "launchers", "from-google-research")
NEEDS_A_SERVICE = ("tfds:", "wandb.project", "statistics.judge", "gs://", "http")


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[page].read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    found = (re.search(r"(?:python main\.py|^vdm| -- )(.*)", line) for line in lines)
    return [shlex.split(match[1].rstrip("& "), comments=True) for match in found if match]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_commands_parse_and_resolve(page, monkeypatch):
    """A checkpoint brings the config of the page's last command that had none."""
    monkeypatch.chdir(ROOT)
    recipe, earlier = "digits", {}
    for command in commands(page):
        options, overrides = flags.parse([word.replace("$i", "0") for word in command])
        overrides.pop("model.teacher", None)  # Its config would be read.
        if options.config or not options.checkpoint:
            recipe = "digits" if options.config in (None, "mine.py") else options.config
            earlier = overrides
        assert read_config(recipe, earlier | overrides), command


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"extending", "development"}))
def test_every_key_that_a_page_names_exists(page):
    known = {name: key for task in TASK_NAMES for name, key in keys_of(find_task(task)).items()}
    groups = "|".join({name.split(".")[0] for name in known if "." in name})
    dicts = tuple(f"{name}." for name, key in known.items() if isinstance(key.default, dict))
    named = re.findall(rf"`(?:--(?:no)?config\.)?((?:{groups})\.[\w.]+)", PAGES[page].read_text())
    unknown = {name for name in named if name not in known and not name.startswith(dicts)}
    methods = {f"model.{name}" for name in dir(vdm.Model)}
    assert unknown <= methods | {"model.safetensors"}


def test_the_table_of_recipes_has_every_recipe():
    assert all(f"`{file.stem}`" in PAGES["results"].read_text() for file in RECIPES.glob("*.py"))


def lay_out(folder):
    """The files that the commands name."""
    random = np.random.default_rng(0)
    rain.written(folder, rain.rain(40))
    rain.coarse(rain.rain(2, seed=1)).to_netcdf(folder / "recent.nc")
    (folder / "my_images").mkdir()
    for i in range(12):
        levels = np.rint(random.integers(17, size=(8, 8)) * 255 / 16).astype(np.uint8)
        Image.fromarray(levels).save(folder / f"my_images/{i}.png")
    shutil.copy(folder / "my_images/0.png", folder / "my_style.png")
    np.save(folder / "fields.npy", random.normal(size=(40, 6, 7)))
    np.savetxt(folder / "days.csv", random.normal(size=(40, 8)), delimiter=",")
    load = series.table(400).rename(columns={"price": "temperature"})
    series.saved(folder / "load.csv", load)
    load.loc[390:, ["sales", "level"]] = np.nan
    series.saved(folder / "recent.csv", load)
    for side in ("input", "target"):
        shutil.copytree(folder / "my_images", folder / "pairs" / side)
    text.folder(folder / "my_texts", text.documents(60, words=100))
    (folder / "prompts.txt").write_text("red heart\nflag\n")
    mine = {"data": {"dataset": "digits"}, "model": {"vocab_size": 17}}
    (folder / "mine.py").write_text(f"get_config = lambda: {mine}")
    (folder / "examples").symlink_to(ROOT / "examples")


def small(command):
    def newest(match):
        runs = Path().glob(f"runs/{match[1] or '*'}/*/run.json")
        return str(max(runs, key=lambda file: file.stat().st_mtime_ns).parent)

    words = [re.sub(r"(?:runs/(\w+)/)?\bRUN\b", newest, x).replace("@5000", "@2") for x in command]
    options, overrides = flags.parse(words)
    keys = {name: CAPPED[name] for name in overrides.keys() & CAPPED}
    real = {"openmoji-captions": "openmoji-captions", "meshes": "kenney-shapes"}
    if (path := overrides.get("data.path")) in real:
        keys["data.path"] = shared(f"data/{real[path]}")
    elif "cifar10" in (options.config or options.checkpoint or "") and path != "my_images":
        keys["data.path"] = shared("data/cifar10-mini")
        keys |= {"data.validation_size": 8} if options.config == "cifar10_fast" else {}
    if options.mode in ("train", "sweep"):
        keys |= (
            SMALL
            | {"training.num_steps_eval": 1}
            | ({"sweep.trial": 0} if options.mode == "sweep" else {})
        )
        if options.checkpoint:
            keys["training.num_steps_train"] = 3
        elif read_config(options.config or "digits").task == "variational":
            keys |= THIN | ({"model.sm_n_layer": 1} if "training.freeze" in overrides else {})
    elif options.mode != "report":
        keys |= LATER | {"eval.draws": 2, "distances.data_count": 8, "eval.ode_tolerance": 0.1}
        if "sample.per_input" in overrides or options.input == "recent.csv":
            del keys["sample.count"]
    return [*words, *(f"--config.{name}={value}" for name, value in keys.items())]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if page == "README" else pytest.mark.slow)
        for page in PAGES
        if commands(page) and page not in ELSEWHERE
    ],
)
def test_a_pages_commands_run(page, main, tmp_path, monkeypatch):
    lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    for script in re.findall(r"^python (examples/styled_emoji.py)", PAGES[page].read_text(), re.M):
        emoji = shared("data/openmoji-captions")
        subprocess.run([sys.executable, script, emoji, "styled-emoji"], check=True)
    first = ["--config=mine.py"] if page == "reuse" else []  # It is fine-tuned as that.
    for command in [first] * (page in NEED_A_RUN) + commands(page):
        if not any(word in "".join(command) for word in NEEDS_A_SERVICE):
            assert main(*small(command)).result, command
