"""`data.cache_dir=gs://…` against the emulator. The truth is the same data in a local cache."""

import concurrent.futures
import itertools
import threading
import time
import types
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vdm
from tests.support import (
    as_flags,
    assert_same_bits,
    curves,
    finish,
    free_port,
    images,
    regression,
    shapes,
    start,
    text,
    toy,
    train,
    wait_for,
)
from tests.support.data import (
    IMAGES,
    Loaded,
    data_config,
    encoded,
    json_lines,
    npy_bytes,
    photo,
    pictures,
    serving,
    write_folder,
    write_tar,
)
from tests.support.storm import FAULTS, Storm, copy, emulated
from tests.test_hosts import finish_both
from vdm.data import cache, in_bucket, parts
from vdm.data.batching import training_batches
from vdm.errors import MachineError
from vdm.io import buckets, claims, storage

PART_BYTES = parts._PART_BYTES  # Most tests have tiny parts, whose listing is far longer.


@pytest.fixture(scope="module")
def emulator():
    with emulated() as port:
        yield port


class World:
    """A folder of the bucket, which this process reaches through `storm`."""

    def __init__(self, storm, tmp_path, monkeypatch):
        self.storm, self._tmp_path, self._monkeypatch = storm, tmp_path, monkeypatch
        self.root = storage.as_path(f"gs://ours/{uuid.uuid4().hex}")
        self.data, self.cache = self.root / "data", self.root / "cache"
        self.new_machine()

    def new_machine(self):
        """As after a preemption, nothing is left on the disk or in memory."""
        self.disk = self._tmp_path / uuid.uuid4().hex
        self._monkeypatch.setenv("XDG_CACHE_HOME", str(self.disk))
        self._monkeypatch.setattr(parts, "_kept", parts._Kept())
        self.storm.served.clear()

    def upload(self, files):
        for name, content in files.items():
            (self.data / name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )

    def load(self, path=None, **keys):
        return Loaded(str(self.data if path is None else path), cache_dir=str(self.cache), **keys)

    def objects(self, word):
        return [self.cache / name for name in sorted(self.cache.files()) if word in name]

    def served(self, word=""):
        return sum(count for path, count in self.storm.served.items() if word in path)

    @property
    def stored_bytes(self):
        return sum(listed.size for listed in self.cache.files().values())


@pytest.fixture
def world(emulator, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_PART_BYTES", 20_000)
    monkeypatch.setattr(buckets, "_FIRST_WAIT", 0.001)
    with Storm(emulator, share=0) as storm:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", storm.address)
        buckets._client.cache_clear()
        yield World(storm, tmp_path, monkeypatch)
    buckets._client.cache_clear()


def photos(count):
    return {"photos.npy": npy_bytes(np.stack(list(map(photo, range(count)))))}


def assert_same_data(ours, theirs):
    assert ours.fingerprint == theirs.fingerprint and ours.splits.keys() == theirs.splits.keys()
    for name, split in theirs.splits.items():
        assert ours.splits[name].columns.keys() == split.columns.keys()
        for field in split.columns:
            found, wanted = ours.splits[name].column(field)[:], split.column(field)[:]
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_each_of_two_hosts_reads_little_more_than_its_half_and_writes_nothing(world, monkeypatch):
    monkeypatch.setattr(parts, "_PART_BYTES", PART_BYTES)
    world.upload(photos(320))
    whole = world.load(test_share=0)
    truth, size = whole.field("images").reshape(320, -1), world.stored_bytes
    seen = []
    for part in (slice(0, 16), slice(16, 32)):
        world.new_machine()
        world.load(test_share=0)  # A budget's sizes are chosen from a source of their own.
        host = world.load(test_share=0)
        assert len(host.dataset.training_signatures) == len(host.field("names")) == 320
        with training_batches(host.source, host.splits["train"], 32, 1, range(10), 4, part) as each:
            seen += [x.tobytes() for batch in each for x in batch["images"]]
        assert 0.45 * size < world.served() < 0.6 * size
        assert not world.served("/data/") and not world.disk.exists()
    assert sorted(seen) == sorted(x.tobytes() for x in truth)


def _with_captions(folder):
    return write_folder(folder, pictures() | {"metadata.jsonl": json_lines()}), {}


def _imagenet(folder):
    for name, rows in (("train_32x32", range(20)), ("valid_32x32", range(20, 24))):
        write_tar(folder / f"{name}.tar", {f"{name}/{i:07}.png": encoded(IMAGES[i]) for i in rows})
    return folder, {"dataset": "imagenet32"}


def _tfds(folder):
    from tests.data import test_tfds  # It defines the data set.

    test_tfds.assert_tiles(Loaded(folder, dataset="tfds:vdm_tiles"))
    return folder, {"dataset": "tfds:vdm_tiles"}


def _deep_and_odd(folder):
    files = {f"{i}.png": encoded(IMAGES[i, ..., 0] * np.uint16(257)) for i in range(12)}
    return write_folder(folder, files), {"levels": 65536, "channels": 1, "image_size": 7}


@pytest.mark.parametrize(
    "make",
    [
        _with_captions,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (_imagenet, _deep_and_odd, _tfds)),
    ],
)
def test_another_machine_has_the_same_data_without_a_copy(make, world, tmp_path):
    folder, keys = make(tmp_path / "data")
    local = Loaded(folder, validation_size=3, **keys)
    copy(folder, world.data)
    world.load(cache_gb=1e-9, **keys)  # That limit is a disk's.
    world.new_machine()
    ours = world.load(f"{world.data}/", validation_size=3, **keys)
    assert_same_data(ours.dataset, local.dataset)
    assert (ours.facts, ours.source.description) == (local.facts, local.source.description)
    assert not world.served("/data/") and not world.disk.exists()


@pytest.mark.slow
def test_a_local_test_split_and_a_table_too_large_for_memory(world, tmp_path, monkeypatch):
    monkeypatch.setattr(in_bucket, "_LARGEST_DATABASE_IN_MEMORY", 0)
    world.upload(photos(8))
    test = str(write_folder(tmp_path / "test", pictures()))
    local = Loaded(write_folder(tmp_path / "data", photos(8)), eval_path=test)
    world.load(eval_path=test)
    world.new_machine()
    assert_same_data(world.load(eval_path=test).dataset, local.dataset)
    assert not world.served("/data/")


@pytest.mark.slow
def test_shapes_are_the_same_too(world, tmp_path):
    def dataset(path, cache_dir=""):
        config = shapes.config("sparse_flow", path, {"data.cache_dir": str(cache_dir)})
        return vdm.Experiment(config).dataset

    copy(local := shapes.boxes(tmp_path / "data", 12), world.data)
    truth = dataset(local)
    dataset(world.data, world.cache)
    world.new_machine()
    assert_same_data(dataset(world.data, world.cache), truth)
    assert not world.served("/data/") and not world.disk.exists()


@pytest.mark.slow
def test_measurements_are_copied_as_before_and_say_so(world, caplog):
    world.upload({"series.npy": npy_bytes(np.random.default_rng(0).normal(size=(30, 16, 1)))})

    def dataset(cache_dir):
        keys = {"data.dataset": "arrays", "data.path": str(world.data), "data.spatial_dims": 1}
        keys["data.cache_dir"] = cache_dir
        return vdm.Experiment(regression(keys)).dataset

    assert dataset(str(world.cache)).fingerprint == dataset("").fingerprint
    assert caplog.text.count("each host has a whole copy") == 1 and not world.cache.exists()


def test_encodings_are_made_once_and_each_is_read_alone(world):
    world.upload(photos(40))
    spec, choices = jax.ShapeDtypeStruct((5, 3), jnp.bfloat16), 1 + np.arange(40) % 3
    truth = np.random.default_rng(0).normal(size=(choices.sum(), 5, 3)).astype(spec.dtype)

    def column(compute):
        split, data = (
            world.load(test_share=0).splits["train"],
            data_config(cache_dir=str(world.cache)),
        )
        return cache.cached(data, split, "captions", spec, "an encoder", compute, choices)

    column(truth.__getitem__)
    world.new_machine()
    rows = np.array([38, 5, 38, 11])
    last = column(None).drawn(rows, np.full(4, 0.99))
    np.testing.assert_array_equal(last, truth[np.cumsum(choices)[rows] - 1], strict=True)
    assert world.served("values.bin") == 3 * truth[0].nbytes + 4 * len(truth)  # and the checksums


def test_what_was_read_is_kept_while_there_is_memory(world, monkeypatch):
    world.upload(photos(20))
    world.load()
    monkeypatch.setattr(parts, "_BYTES_ALWAYS_KEPT", 5 * 3072)
    for free, read_again in ((0.9, 0), (0.4, 15)):
        world.new_machine()
        machine = types.SimpleNamespace(total=2**30, available=free * 2**30)
        monkeypatch.setattr(
            parts, "psutil", types.SimpleNamespace(virtual_memory=lambda x=machine: x)
        )
        column = world.load(test_share=0).splits["train"].column("images")
        first = column[:]
        world.storm.served.clear()
        assert np.array_equal(column[:], first) and world.served() == read_again * 3072


def test_jobs_that_start_together_prepare_once(world, caplog):
    world.upload(photos(8))
    for keys in ({}, {"ignore_cache": True}):
        caplog.clear()
        together, read = threading.Barrier(4), claims._waited_for_turn

        def at_once(*arguments, together=together, read=read):
            together.wait(30)
            return read(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(claims, "_waited_for_turn", at_once)
            with concurrent.futures.ThreadPoolExecutor(4) as threads:
                jobs = list(threads.map(lambda _, keys=keys: world.load(**keys), range(4)))
        assert len({job.field("images").tobytes() for job in jobs}) == 1
        assert caplog.text.count("Preparing the data") == 1 and not world.objects(".claims")


@pytest.mark.slow
def test_a_slow_preparer_keeps_its_turn_and_a_silent_one_loses_it(world, monkeypatch):
    monkeypatch.setattr(claims, "_SECONDS_OF_SILENCE", 0.4)
    (world.root / "silent").write_bytes(b"")
    events = []

    def work():
        with claims.turn(world.root, "working", lambda: False):
            events.append("began")
            time.sleep(1.2 if len(events) == 1 else 0)
            events.append("ended")

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        for job in [threads.submit(work) for _ in range(2)]:
            job.result(30)
    assert events == ["began", "ended"] * 2 and not world.root.files()


def test_a_job_reads_on_when_its_data_is_prepared_again_or_changes(world, caplog):
    world.upload(photos(10))
    job = world.load(test_share=0)
    world.load(test_share=0, ignore_cache=True)
    assert "other versions" not in caplog.text
    world.upload({"photos.npy": npy_bytes(IMAGES[:10])})  # It has the same size.
    later = world.load(test_share=0)
    assert "other versions" in caplog.text
    assert np.array_equal(list(dict(sorted(later.by_name().items())).values()), IMAGES[:10])
    world.new_machine()
    assert {x.tobytes() for x in job.field("images")} == {photo(i).tobytes() for i in range(10)}

    world.new_machine()
    storage.remove_dir(world.cache)
    with pytest.raises(MachineError, match="the same command makes it again"):
        job.field("images")


def test_files_that_change_while_they_are_prepared_leave_no_entry(world, monkeypatch):
    world.upload(photos(4))
    finish_file = parts.Writer.finish
    monkeypatch.setattr(parts.Writer, "finish", lambda x: world.upload(photos(5)) or finish_file(x))
    with pytest.raises(vdm.UserError, match="changed while it was prepared"):
        world.load()
    assert not world.objects("summary.json") and not world.objects(".claims")


@pytest.mark.slow
def test_a_cache_and_runs_among_the_data_dont_change_its_version(world, caplog):
    world.upload(photos(4))
    world.load(world.root)
    for name in ("runs/a/run.json", "runs/a/config.json", "runs/a/0.png", ".probe"):
        (world.root / name).write_bytes(b"")
    assert len(world.load(world.root).field("names")) == 4
    assert caplog.text.count("Preparing the data") == 1


def test_a_read_only_bucket_serves_what_it_has_and_refuses_the_rest(world):
    world.upload(photos(8))
    truth = world.load().field("images")
    world.new_machine()
    world.storm.is_read_only = True
    np.testing.assert_array_equal(world.load().field("images"), truth)
    with pytest.raises(vdm.UserError, match=r"Can't write to gs://.*data\.cache_dir"):
        world.load(image_size=16)
    assert not world.served("/data/")
    with pytest.raises(vdm.UserError, match=r"Can't read gs://absent/.*No such bucket"):
        Loaded(str(world.data), cache_dir="gs://absent")


@pytest.mark.parametrize("file", ["pixels.bin", "examples.sqlite"])
def test_damage_is_never_read_and_the_next_start_mends_it(file, world, caplog):
    world.upload(photos(8))
    truth = world.load().by_name()
    for is_found_by_a_job in (False, True):
        world.new_machine()
        job = world.load()
        part = max(world.objects(file), key=lambda x: len(x.read_bytes()))
        sound = part.read_bytes()
        part.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        if is_found_by_a_job:
            with pytest.raises(MachineError, match="doesn't match its checksum"):
                job.by_name()
            assert not world.objects("summary.json")
        np.testing.assert_equal(world.load().by_name(), truth)
    assert caplog.text.count("is damaged") == 1


@pytest.mark.slow
def test_a_run_moves_its_cache_into_a_stormy_bucket_and_ends_the_same(world, main, tmp_path):
    world.upload(files := photos(40))

    def train_to(steps, name, path, cache_dir=""):
        keys = {"data.dataset": "files", "data.path": path, "data.cache_dir": cache_dir}
        keys |= {"data.image_size": 8, "data.flip": True, "training.steps_per_logging": 2}
        flags = as_flags(regression(keys | {"training.num_steps_train": steps}))
        return main(*flags, f"--workdir={tmp_path / name}").result

    local = write_folder(tmp_path / "data", files)
    for steps, name in ((2, "calm"), (2, "moved"), (12, "calm")):
        calm = train_to(steps, name, local)
    world.storm.share = 0.3
    world.storm.delays = itertools.repeat(0.01)
    moved = train_to(12, "moved", world.data, world.cache)
    assert moved["start_step"] == 2 and all(world.storm.seen[fault] for fault in FAULTS)
    assert_same_bits(moved["workdir"], calm["workdir"])
    assert curves(moved["workdir"]) == curves(calm["workdir"])


@pytest.mark.slow
def test_a_run_that_meets_damage_stops_and_then_ends_the_same(world, main, tmp_path):
    world.upload(photos(200))
    keys = {"data.dataset": "files", "data.path": world.data, "data.image_size": 8}
    keys |= {"model.vocab_size": 256, "training.num_steps_train": 20}
    calm = main(*as_flags(toy(keys)), f"--workdir={tmp_path}/calm").result
    flags = (*as_flags(toy(keys | {"data.cache_dir": world.cache})), f"--workdir={tmp_path}/runs")
    world.storm.next_fault = lambda: "garbled" if world.served("pixels.bin") > 20_000 else None
    stopped = main(*flags)
    assert stopped.code == 1 and "doesn't match its checksum" in stopped.stderr
    assert "after a failure" in stopped.stderr  # It has saved.
    del world.storm.next_fault
    world.new_machine()
    again = main(*flags)
    assert again.result["start_step"] > 0 and "Preparing the data" in again.stderr
    assert_same_bits(again.result["workdir"], calm["workdir"])


def test_a_range_that_is_garbled_on_the_way_is_read_again(world):
    world.upload(photos(4))
    truth = world.load().field("images")
    world.new_machine()
    job, faults = world.load(), iter([None, "garbled", "garbled"])  # The checksums come first.
    world.storm.next_fault = lambda: next(faults, None)
    np.testing.assert_array_equal(job.field("images"), truth)
    assert world.served("pixels.bin") > 2 * truth.nbytes


@pytest.mark.slow
def test_dead_links_are_not_tried_again_by_every_host(world):
    asked, is_up = [], False

    def answer(request):
        asked.append(number := int(request.path[1:]))
        return encoded(IMAGES[number]) if number or is_up else 404

    with serving(answer) as address:
        world.upload({"a.txt": "".join(f"{address}/{i}\n" for i in range(8))})
        first = world.load(world.data / "a.txt")
        world.new_machine()
        is_up = True
        assert len(world.load(world.data / "a.txt").skipped) == 1 and len(asked) == 8
        assert not world.load(world.data / "a.txt", ignore_cache=True).skipped
        frozen = first.source.found["data.dead_links"]
        assert_same_data(world.load(world.data / "a.txt", dead_links=frozen).dataset, first.dataset)


@pytest.mark.slow
def test_a_killed_preparer_leaves_nothing_that_is_read(world, tmp_path, monkeypatch):
    world.upload(files := photos(40))
    keys = {"data.dataset": "files", "data.path": world.data, "data.cache_dir": world.cache}
    flags = as_flags(toy(keys | {"data.image_size": 32, "model.vocab_size": 256}))
    world.storm.share, world.storm.faults = 1, ["slow"]
    process = start("--mode=data", *flags, VDM_TEST_ALLOWED_HOST="127.0.0.1", PWD=tmp_path)
    wait_for(process, "Preparing the data")
    while not world.objects("pixels.bin"):
        assert process.poll() is None
    process.kill()
    finish(process)
    world.storm.share = 0
    assert world.objects(".claims") and not world.objects("summary.json")
    monkeypatch.setattr(claims, "_SECONDS_OF_SILENCE", 1)
    assert_same_data(world.load().dataset, Loaded(write_folder(tmp_path / "data", files)).dataset)
    assert not list(world.disk.rglob("*.partial"))


def _on_two_hosts(emulator, tmp_path, flags):
    """Returns each host's end, the bytes that it was served by path, and its folder of caches."""
    job = (f"--coordinator_address=127.0.0.1:{free_port()}", "--num_processes=2")
    disks = [tmp_path / uuid.uuid4().hex for _ in range(2)]
    with Storm(emulator, share=0) as first, Storm(emulator, share=0) as second:
        second.lock = first.lock  # The emulator takes one request at a time.
        usual = {"VDM_TEST_ALLOWED_HOST": "127.0.0.1", "JAX_NUM_CPU_DEVICES": 1}
        both = [
            start(
                *flags,
                *job,
                f"--process_id={i}",
                STORAGE_EMULATOR_HOST=storm.address,
                XDG_CACHE_HOME=disks[i],
                **usual,
            )
            for i, storm in enumerate((first, second))
        ]
        ends = finish_both(both)
    assert ends[1].code == 0, ends[1].stderr + ends[0].stderr
    return ends, [first.served, second.served], disks


@pytest.mark.slow
def test_two_real_hosts_each_read_at_most_60_percent_in_a_pass(
    world, emulator, main, tmp_path, monkeypatch
):
    monkeypatch.setattr(parts, "_PART_BYTES", PART_BYTES)
    world.upload(photos(2048))
    keys = {"data.dataset": "files", "data.path": world.data, "data.image_size": 32}
    keys |= {"model.vocab_size": 256, "training.batch_size_train": 32, "training.num_steps_eval": 0}
    there = {"data.cache_dir": world.cache}
    prepared = main("--mode=data", *as_flags(toy(keys | there)), f"--output={tmp_path}/look").result
    keys["training.num_steps_train"] = -(-prepared["train_examples"] // 32)

    def run(name, changes):
        flags = (*as_flags(toy(keys | changes)), f"--workdir={tmp_path / name}")
        return _on_two_hosts(emulator, tmp_path, flags)

    ends, served, disks = run("bucket", there)
    shares = [sum(paths.values()) / world.stored_bytes for paths in served]
    assert all(0.45 < share <= 0.6 for share in shares), shares
    assert ends[0].result["examples"] == prepared["eval_examples"]
    assert not any(disk.exists() for disk in disks)
    assert_same_bits(ends[0].result["workdir"], run("disk", {})[0][0].result["workdir"])


@pytest.mark.slow
def test_two_hosts_prepare_and_encode_once_and_train_as_from_a_disk(world, emulator, tmp_path):
    world.upload(pictures() | {"metadata.jsonl": json_lines()})
    data = {"data.dataset": "files", "data.path": str(world.data), "data.image_size": 8}
    keys = data | {
        "model.autoencoder": train(images.autoencoder(data), tmp_path / "coder")["workdir"],
        "model.conditions": ("text",),
        "model.text_encoder": images.bert(tmp_path / "bert"),
        "model.text_length": 8,
    }

    def run(name, cache_dir=""):
        flags = as_flags(images.denoising(keys | {"data.cache_dir": cache_dir}))
        return _on_two_hosts(emulator, tmp_path, (*flags, f"--workdir={tmp_path / name}"))

    (first, _), served, _ = run("first", world.cache)
    assert sorted(any("/data/" in path for path in paths) for paths in served) == [False, True]
    assert len(world.objects("summary.json")) == 5  # Both splits have latents and embeddings.
    before = world.cache.files()
    (again, _), served, disks = run("again", world.cache)
    assert world.cache.files() == before and not any(disk.exists() for disk in disks)
    # Of the pixels, the other host reads only their checksums and the six that evaluation shows.
    assert sum(n for path, n in served[1].items() if "pixels.bin" in path) == 24 * 4 + 6 * 192
    (local, _), _, _ = run("local")
    for finished in (first, again):
        assert_same_bits(finished.result["workdir"], local.result["workdir"])


def test_text_has_the_chunks_that_a_local_cache_has(world, tmp_path):
    documents = text.documents(60)
    path = text.folder(tmp_path / "text", documents)
    keys = {"data.tokenizer": text.byte_pairs(tmp_path / "tokenizer.json", documents)}
    ours, theirs = (
        vdm.Experiment(text.config(path, keys | {"data.cache_dir": str(cache)})).dataset.splits
        for cache in (world.cache, tmp_path / "cache")
    )
    assert ours["train"].is_in_bucket("tokens")
    np.testing.assert_equal(*({name: x[:] for name, x in own.items()} for own in (ours, theirs)))
