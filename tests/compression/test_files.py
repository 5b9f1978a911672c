"""`--mode=compress` and `--mode=decompress`."""

import io
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import ROOT, command, images, toy, train
from vdm.errors import UserError
from vdm.tools.compression import container
from vdm.tools.compression.codec import Float64Network

QUICKLY = ("--config.compress.timesteps=12", "--config.compress.batch_size=2")


def noise(*shape, top=256):
    return np.random.default_rng(sum(shape)).integers(top, size=shape).astype(np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def pixels_of(path):
    image = Image.open(path)
    return np.asarray(image.convert("RGB") if image.mode == "P" else image)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    run = tmp_path_factory.mktemp("model")
    changes = {"data.dataset": f"{images.HERE}:Shades", "model.vocab_size": 256}
    train(toy(changes | {"training.steps_per_save": 2}), run)
    return [f"--checkpoint={run}", "--trust_code"]


@pytest.fixture(scope="module")
def packed(model, tmp_path_factory):
    """A folder, its file, and what the real command line printed."""
    folder = tmp_path_factory.mktemp("packed") / "in"
    save(folder / "a.png", np.full((8, 8, 3), 7, np.uint8))
    save(folder / "deep/er/=é $(x).png", noise(13, 21, 3))
    save(folder / f"{'g' * 251}.BMP", noise(3, 9))
    save(folder / "one.webp", noise(1, 1, 3), lossless=True)
    save(folder / "palette.gif", Image.fromarray(noise(8, 8, 3)).quantize(16))
    save(folder / "photo.jpg", noise(10, 8, 3))
    (folder / "notes.txt").write_text("no image")
    file = folder.parent / "all.vdm"
    flags = (*model, *QUICKLY, f"--input={folder}", f"--output={file}")
    return folder, file, command("--mode=compress", *flags).result


def decompress(main, model, file, folder, *more):
    return main("--mode=decompress", *model, f"--input={file}", f"--output={folder}", *more)


def test_another_process_gives_every_pixel_and_name_back(packed, model, main, tmp_path):
    folder, file, result = packed
    assert decompress(main, model, file, tmp_path).result["images"] == 6
    originals = [path for path in folder.rglob("*.*") if path.suffix != ".txt"]
    for path in originals:
        name = str(path.relative_to(folder)) + ".png" * (path.suffix in (".gif", ".jpg"))
        assert np.array_equal(pixels_of(tmp_path / name), pixels_of(path)), name
    assert len(list(tmp_path.rglob("*.*"))) == 6

    values = sum(pixels_of(path).size for path in originals)
    assert result["bytes"] == file.stat().st_size and result["tiles"] == 1 + 8 + 2 + 1 + 1 + 2
    assert result["bpd"] == pytest.approx(8 * result["bytes"] / values)
    assert result["verified"] and [x["file"] for x in result["skipped"]] == ["notes.txt"]
    pngs = [io.BytesIO() for _ in originals]
    for path, png in zip(originals, pngs, strict=True):
        Image.fromarray(pixels_of(path)).save(png, "PNG", optimize=True)
    assert result["png_bpd"] == pytest.approx(8 * sum(png.tell() for png in pngs) / values)


def test_nothing_is_overwritten_unasked_or_written_through_a_link(packed, model, main, tmp_path):
    folder, file, _ = packed
    out, outside = tmp_path / "out", tmp_path / "outside"
    outside.mkdir(), out.mkdir()
    (out / "a.png").write_text("mine")
    assert "--overwrite" in decompress(main, model, file, out).stderr
    assert os.listdir(out) == ["a.png"] and (out / "a.png").read_text() == "mine"
    (out / "deep").symlink_to(outside)
    assert "out of --output" in decompress(main, model, file, out, "--overwrite").stderr
    assert not os.listdir(outside)
    (out / "deep").unlink()
    assert decompress(main, model, file, out, "--overwrite").code == 0
    assert (pixels_of(out / "a.png") == 7).all()
    again = main("--mode=compress", *model, f"--input={folder}", f"--output={file}")
    assert again.code == 2 and "exists" in again.stderr


@pytest.mark.parametrize(
    ("name", "image", "options", "words"),
    [
        ("x.png", noise(8, 8, 4), {}, "alpha"),
        ("x.png", Image.fromarray(noise(8, 8)).quantize(4), {"transparency": 0}, "alpha"),
        ("x.png", noise(8, 8).astype(np.uint16) * 257, {}, "16 bits"),
        ("x.tif", noise(8, 8).astype(np.float32), {}, "mode is F"),
        ("x.jpg", Image.fromarray(noise(8, 8, 3)).convert("CMYK"), {}, "CMYK"),
        (
            "x.gif",
            noise(8, 8),
            {"save_all": True, "append_images": [Image.new("L", (8, 8))]},
            "fra",
        ),
        ("good.jpg.png", noise(8, 8, 3), {}, "come back as good.jpg.png"),
    ],
)
def test_what_would_be_altered_is_refused(name, image, options, words, model, main, tmp_path):
    save(tmp_path / "in" / name, image, **options)
    save(tmp_path / "in" / "good.jpg", noise(8, 8, 3))
    done = main("--mode=compress", *model, f"--input={tmp_path}/in", f"--output={tmp_path}/f")
    assert done.code == 2 and name in done.stderr and words in done.stderr
    assert not (tmp_path / "f").exists()


def test_a_depth_that_pillow_would_change_is_refused(model, main, tmp_path):
    (tmp_path / "x.ppm").write_bytes(b"P6 1 1 65535\n" + bytes(range(6)))
    done = main("--mode=compress", *model, f"--input={tmp_path}/x.ppm", f"--output={tmp_path}/f")
    assert done.code == 2 and "another depth" in done.stderr


def test_a_model_of_few_levels_takes_its_own_samples_and_no_other(main, tmp_path):
    model = [f"--checkpoint={ROOT}/tests/formats/compressed-1/model"]
    levels = np.rint(noise(8, 8, top=17) * (255 / 16)).astype(np.uint8)
    flags = ("--mode=compress", *model, *QUICKLY, f"--output={tmp_path}/f", "--overwrite")
    for pixels, words in [(noise(8, 8), "17 levels"), (np.dstack([levels, levels.T] * 2), "grey")]:
        save(tmp_path / "x.png", pixels[..., :3] if pixels.ndim == 3 else pixels)
        assert words in main(*flags, f"--input={tmp_path}/x.png").stderr
    save(tmp_path / "x.png", levels)
    assert main(*flags, f"--input={tmp_path}/x.png").result["net_bpd"] > 0
    decompress(main, model, tmp_path / "f", tmp_path / "out")
    assert np.array_equal(pixels_of(tmp_path / "out/x.png"), levels)


def test_another_model_or_other_arithmetic_is_named(packed, model, main, tmp_path, monkeypatch):
    def refusal(*flags):
        done = decompress(main, flags, packed[1], tmp_path / "out")
        assert done.code == 2 and not (tmp_path / "out").exists()
        return done.stderr

    assert "another model: ema of step 4" in refusal(f"{model[0]}@2", "--trust_code")
    assert "same overrides" in refusal(*model, "--config.model.prediction=v")
    # The first trial agrees, and one later call doesn't.
    predict, calls = Float64Network.__call__, iter(range(1000))
    monkeypatch.setattr(
        Float64Network, "__call__", lambda *x: predict(*x) + 0.1 * (next(calls) == 9)
    )
    assert "doesn't decode with this model" in refusal(*model)


def test_verifying_finds_a_network_that_is_not_repeatable(
    packed, model, main, tmp_path, monkeypatch
):
    predict, calls = Float64Network.__call__, iter(range(10_000))
    monkeypatch.setattr(Float64Network, "__call__", lambda *x: predict(*x) + 1e-4 * next(calls))
    flags = ("--mode=compress", *model, *QUICKLY, f"--input={packed[0]}", f"--output={tmp_path}/f")
    assert "didn't decode" in main(*flags).stderr and not (tmp_path / "f").exists()
    assert main(*flags, "--noconfig.compress.verify").result["verified"] is False


_DAMAGING = """
import resource, sys
import numpy as np, psutil
from vdm import cli
from vdm.cli import decompress
good, target, flags = open(sys.argv[1], "rb").read(), sys.argv[2], sys.argv[3:]
random, codes = np.random.default_rng(0), []
for trial in range(120):
    data, place = bytearray(good), int(random.integers(len(good) if trial > 40 else 40))
    match trial % 4:
        case 0: del data[place:]
        case 1: data[place] ^= 1 << random.integers(8)
        case 2: data[place:place] = random.bytes(4)
        case 3: data[place : place + 8] = b"\\xff" * 8
    open(target, "wb").write(data)
    codes.append(cli.main(["--mode=decompress", f"--input={target}", *flags]))
    if not trial:  # JAX has now reserved its own
        cap = psutil.Process().memory_info().vms + 2**28
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
print(codes)
"""


def test_cut_and_corrupted_files_give_an_error_under_a_memory_cap(packed, model, tmp_path):
    arguments = [packed[1], tmp_path / "bad.vdm", *model, f"--output={tmp_path}/out"]
    # A new thread's own arena would take half of the cap, and the next thread might never start.
    options = {"env": os.environ | {"MALLOC_ARENA_MAX": "1"}, "cwd": ROOT, "timeout": 120}
    done = subprocess.run(
        [sys.executable, "-c", _DAMAGING, *arguments], capture_output=True, text=True, **options
    )
    assert done.stdout.strip() == str([2] * 120), done.stderr
    assert done.stderr.count("damaged") == 120 and not (tmp_path / "out").exists()


def forged(file, change):
    """With a valid checksum."""
    data = Path(file).read_bytes()[:-16]
    magic, version, length = container._START.unpack_from(data)
    fields, words = json.loads(zlib.decompress(data[10 : 10 + length], -15)), data[10 + length :]
    words = change(fields, words) or words
    header = zlib.compress(json.dumps(fields).encode(), wbits=-15)
    body = container._START.pack(magic, version, len(header)) + header + words
    return body + container._checksum(body)


@pytest.mark.parametrize("name", ["../x.png", "/x.png", "a/../../x.png", "", "x.sh", "one.webp", 3])
def test_a_name_that_leads_elsewhere_is_refused(packed, name):
    with pytest.raises(UserError, match="impossible names"):
        container.from_bytes(forged(packed[1], lambda f, _: f[2][0].__setitem__(0, name)), "x")


def huge(fields, words):
    fields[2][0][1] = 8 * (10**9 + 1)
    fields[4][2].append(10**9)


@pytest.mark.parametrize(
    "change",
    [
        huge,
        lambda fields, _: fields.__setitem__(1, 10**9),
        lambda fields, _: fields[4].__setitem__(0, 10**12),
        lambda fields, _: fields[4].__setitem__(1, 10**12),
        lambda _, words: words[:400] + words[800:],
        lambda _, words: words[:-40] + b"other" + words[-35:],
    ],
)
def test_a_forged_file_gives_an_error_and_no_pixels(change, packed, model, main, tmp_path):
    (tmp_path / "f").write_bytes(forged(packed[1], change))
    assert decompress(main, model, tmp_path / "f", tmp_path / "out").code == 2
    assert not (tmp_path / "out").exists()


def test_a_denoising_model_compresses_with_its_own_decoder(main, tmp_path):
    keys = {"model.network": f"{images.HERE}:Linear", "model.schedule": "linear"}
    keys |= {"model.schedule_args": {"steps": 30}, "sample.sampler": "ddpm_large"}
    train(images.denoising(keys | {"model.prediction": "x"}), tmp_path / "run")
    model = (f"--checkpoint={tmp_path}/run", "--trust_code")
    save(tmp_path / "x.png", noise(8, 8, 3))
    flags = (*model, f"--input={tmp_path}/x.png", f"--output={tmp_path}/f")
    assert main("--mode=compress", *flags).result["timesteps"] == 30
    decompress(main, model, tmp_path / "f", tmp_path / "out")
    assert np.array_equal(pixels_of(tmp_path / "out/x.png"), noise(8, 8, 3))
