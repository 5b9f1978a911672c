"""No password or token is stored or shown, and no data runs code."""

import base64
import io
import json
import tarfile
from pathlib import Path

import pytest

import vdm
from tests.support import as_flags, command, regression, toy
from tests.support.data import encoded, photo, serving, write_folder

SECRET = "hunter2xyzzy"


def assert_nowhere(folder, *finished):
    paths = list(Path(folder).rglob("*"))
    found = [
        x for x in paths if SECRET in x.name or (x.is_file() and SECRET.encode() in x.read_bytes())
    ]
    assert len(paths) > 5 and not found
    assert not [text for run in finished for text in (run.stdout, run.stderr) if SECRET in text]


def cifar_archive():
    names, buffer = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for i, name in enumerate(names):
            member = tarfile.TarInfo(f"{name}.bin")
            member.size = 3073
            archive.addfile(member, io.BytesIO(b"\0" + photo(i).tobytes()))
    return buffer.getvalue()


def test_a_mirrors_password_is_used_and_kept_nowhere(main, tmp_path):
    def answer(request):
        wanted = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
        return cifar_archive() if request.headers["Authorization"] == wanted else 401

    with serving(answer) as address:
        keys = {"data.dataset": "cifar10", "model.vocab_size": 256, "wandb.project": "tests"}
        keys["data.cache_dir"] = tmp_path / "cache"
        keys["data.url"] = address.replace("//", f"//me:{SECRET}@") + "/cifar.tar.gz"
        flags = (*as_flags(toy(keys)), f"--workdir={tmp_path}/runs")
        offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": tmp_path}
        first = command(*flags, **offline, VDM_TEST_ALLOWED_HOST="127.0.0.1")
    run, plain = first.result["workdir"], "--config.wandb.project="
    stored = (f"--checkpoint={run}", "--trust_code", plain)
    later = [
        main(*flags, plain, "--config.training.num_steps_train=5"),
        main(*stored, f"--workdir={tmp_path}/runs", "--config.training.num_steps_train=6"),
        main("--mode=eval", *stored),
        main("--mode=export", *stored),
        main("--mode=report", f"--workdir={tmp_path}/runs"),
    ]
    assert [(x.result["workdir"], x.result["start_step"]) for x in later[:2]] == [
        (run, 4),
        (run, 5),
    ]
    assert all(x.result for x in later)
    failed = main(*flags, plain, "--config.data.ignore_cache", "--log_level=debug")
    asked = main("--mode=eval", *stored, "--config.data.ignore_cache")
    assert "no connection" in failed.stderr and "Give the whole address again" in asked.stderr
    assert_nowhere(tmp_path, first, *later, failed)


def test_a_token_in_a_list_of_urls_is_used_and_kept_nowhere(main, tmp_path):
    def answer(request):
        number, _, query = request.path[1:].partition("?")
        return encoded(photo(int(number))) if SECRET in query and number != "5" else 404

    def with_token(token, *flags):
        write_folder(
            tmp_path, {"urls.txt": "\n".join(f"{address}/{i}?token={token}" for i in range(12))}
        )
        keys = {"data.dataset": "files", "data.path": tmp_path / "urls.txt", "data.image_size": 4}
        keys |= {
            "data.cache_dir": tmp_path / "out/cache",
            "model.vocab_size": 256,
            "data.test_share": 0.5,
        }
        return main(*as_flags(toy(keys)), f"--workdir={tmp_path}/out", *flags)

    with serving(answer) as address:
        look, first = with_token(SECRET, "--mode=data"), with_token(SECRET)
        renewed = with_token(f"{SECRET}2", "--config.training.num_steps_train=5")
        flags = ("--config.eval.per_image", "--config.eval.draws=1", "--trust_code")
        scored = main("--mode=eval", f"--checkpoint={first.result['workdir']}", *flags)
    assert look.result["skipped"][0]["file"] == f"{address}/5?token=*** (line 6)"
    assert renewed.result["start_step"] == 4 and scored.result["changes"] == []
    assert_nowhere(tmp_path / "out", look, first, renewed, scored)


def test_a_sweep_keeps_no_secret_either(main, tmp_path):
    keys = {"data.url": f"https://{SECRET}@example.org/a", "sweep.seeds": (1,)}
    keys["sweep.grid.exp_name"] = f"see https://example.org/?key={SECRET}"
    flags = ("--mode=sweep", *as_flags(regression(keys)), f"--workdir={tmp_path}")
    assert_nowhere(tmp_path, main(*flags, "--config.sweep.trial=0"), main(*flags))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://me:p@ss@host:80/a@2x.png", "http://***@host:80/a@2x.png"),
        ("HTTPS://me:a b@host/", "HTTPS://***@host/"),
        ("ftp://me:a/b@host/x", "ftp://***@host/x"),
        ("see http://h/a?sig=1&x=&raw and more", "see http://h/a?sig=***&***&*** and more"),
        ("Max retries with url: /a?token=1 (Caused", "Max retries with url: /a?token=*** (Caused"),
        *(
            (same, same)
            for same in ("http://h:80/a@2x.png", "gs://bucket@5", "hf://a@b", "why? a=b")
        ),
    ],
)
def test_only_the_secret_parts_of_a_url_are_hidden(text, expected):
    assert str(vdm.UserError(text)) == expected


@pytest.mark.parametrize("place", ["task", "model.network", "sweep.grid.model.network"])
def test_a_json_config_runs_code_only_when_trusted(place, main, tmp_path):
    (code := tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    config = {"data": {"dataset": "digits"}, "model": {"vocab_size": 17}}
    *groups, leaf = place.split(".")
    inner = config
    for group in groups:
        inner = inner.setdefault(group, {})
    inner[leaf] = f"{code}:Net"
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    flags = (f"--config={file}", "--dry_run", *["--mode=sweep"] * place.startswith("sweep"))

    refused = main(*flags)
    assert refused.code == 2 and "--trust_code" in refused.stderr
    for load in (vdm.load_config, vdm.Experiment):
        with pytest.raises(vdm.UserError, match="trust_code"):
            load(file)
    assert not (tmp_path / "ran").exists()
    assert "has no Net" in main(*flags, "--trust_code").stderr and (tmp_path / "ran").exists()
