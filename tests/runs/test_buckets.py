"""A gs:// workdir, against an emulator on this machine."""

import json
import shutil
import uuid
from pathlib import Path

import pytest
from gcp_storage_emulator.server import create_server
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import vdm
from tests.support import (
    as_flags,
    assert_same_bits,
    curves,
    finish,
    free_port,
    start,
    toy,
    train,
    wait_for,
)
from vdm.io import buckets, storage, tensorboard
from vdm.runs import lease

KEYS = {
    "training.steps_per_logging": 2,
    "training.steps_per_save": 2,
    "training.checkpoints_to_keep": 2,
    "sample.count": 4,
}


@pytest.fixture(scope="module")
def emulator():
    port = free_port()
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="ours")
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        # With this the client also looks for no credentials.
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        buckets._client.cache_clear()
        yield
    server.stop()


@pytest.fixture
def bucket(emulator):
    return storage.as_path(f"gs://ours/{uuid.uuid4().hex}")


def copy(source, target):
    """As `gcloud storage cp -r` does: files alone, and no empty folders."""
    for name in storage.files_below(source):
        storage.write(target / name, (source / name).read_bytes())
    return target


def test_a_run_goes_to_a_bucket_and_back_and_ends_the_same(bucket, main, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "_MOST_BYTES_PER_FILE", 5000)

    def train_to(steps, workdir):
        flags = as_flags(toy(KEYS | {"training.num_steps_train": steps}))
        return main(*flags, f"--workdir={workdir}").result

    train_to(4, tmp_path / "first")
    copy(tmp_path / "first", bucket)
    there = train_to(8, bucket)
    assert there["start_step"] == 4 and there["workdir"].startswith(f"{bucket}/")
    assert storage.names_in(storage.as_path(there["workdir"]) / "checkpoints") == ["4", "6", "8"]
    back = train_to(12, copy(bucket, tmp_path / "back"))
    assert back["start_step"] == 8

    for steps in (4, 8, 12):
        calm = train_to(steps, tmp_path / "calm")["workdir"]
    run = Path(back["workdir"])
    assert_same_bits(run, calm)
    assert curves(run) == curves(calm) and (run / "samples" / "00000008.png").exists()
    assert (run / "train.log").read_text().count("resuming") == 2
    assert len(list(run.glob("events.out.*"))) > 3
    points = EventAccumulator(str(run)).Reload().Tensors("train_bpd")
    assert [point.step for point in points] == [2, 4, 6, 8, 10, 12]


def test_a_killed_run_in_a_bucket_resumes(bucket, main, tmp_path):
    keys = {"training.steps_per_logging": 70, "training.steps_per_save": 200}
    flags = (*as_flags(toy(keys | {"training.num_steps_train": 10**6})), f"--workdir={bucket}")
    process = start(*flags, VDM_TEST_ALLOWED_HOST="127.0.0.1")
    wait_for(process, "     630 ")
    refused = main(*flags)
    process.kill()
    finish(process)
    assert refused.code == 2 and "Another job is training gs://" in refused.stderr

    (name,) = storage.names_in(bucket / "empty")
    run = bucket / "empty" / name
    step = vdm.load(str(run), trust_code=True).step
    config = toy(keys | {"training.num_steps_train": step + 100})
    assert train(config, str(run))["start_step"] == step
    train(config, tmp_path / "calm")
    assert_same_bits(str(run), tmp_path / "calm")
    assert curves(copy(run, tmp_path / "copy")) == curves(tmp_path / "calm")


def test_every_mode_reads_and_writes_a_bucket(bucket, main):
    trained = main(*as_flags(toy(KEYS)), f"--workdir={bucket}").result
    run, named = (
        storage.as_path(trained["workdir"]),
        ("--trust_code", f"--checkpoint={trained['workdir']}"),
    )
    evaluated = main("--mode=eval", *named).result
    assert evaluated["eval_bpd"] == trained["eval_bpd"]
    (kept,) = [name for name in storage.names_in(run / "evals") if name.endswith(".json")]
    assert json.loads((run / "evals" / kept).read_bytes()) == evaluated
    samples = storage.as_path(main("--mode=sample", *named).result["output"])
    assert storage.names_in(samples)[-3:-1] == ["00003.png", "samples.jsonl"]
    exported = main("--mode=export", *named).result["output"]
    assert vdm.load(exported, trust_code=True).step == 4

    damaged = next(name for name in storage.files_below(run / "checkpoints/4") if "/d/" in name)
    (run / "checkpoints/4" / damaged).write_bytes(b"cut")
    again = main(*as_flags(toy(KEYS)), f"--workdir={bucket}")
    assert again.result["start_step"] == 2 and (run / "damaged/4" / damaged).read_bytes() == b"cut"


def test_a_lease_in_a_bucket_is_taken_from_a_silent_machine(bucket):
    holder = {"machine": "other", "host": "other", "pid": 1, "started": 1, "seconds": 1}
    storage.write_json(bucket / "lease" / "theirs.json", holder)
    with lease.held(bucket, 30):
        assert "theirs.json" not in storage.names_in(bucket / "lease")
    assert storage.files_below(bucket) == []


def test_a_bucket_that_does_not_exist_is_named(emulator, main):
    finished = main(*as_flags(toy()), "--workdir=gs://absent/runs")
    assert finished.code == 2 and "Can't write to gs://absent/runs: No such" in finished.stderr


def test_a_mounted_bucket_needs_no_folder_renamed(tmp_path, monkeypatch):
    import os

    def files_only(rename):
        def checked(source, target, **options):
            if os.path.isdir(source):
                raise OSError(24, "Too many open files")  # what gcsfuse answers
            return rename(source, target, **options)

        return checked

    monkeypatch.setattr(os, "rename", files_only(os.rename))
    monkeypatch.setattr(os, "replace", files_only(os.replace))
    train(toy(KEYS), tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/4/state/d")
    assert train(toy(KEYS), tmp_path)["start_step"] == 2
    assert (tmp_path / "damaged/4/state/_METADATA").exists()
