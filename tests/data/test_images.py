"""Untidy image files."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vdm
from tests.support import command, shared
from tests.support.data import IMAGES, Loaded, encoded, pictures, write_folder

TILE = IMAGES[0]
DEEP = np.random.default_rng(1).integers(4096, size=(32, 32, 3), dtype=np.uint16)


def read(folder, content, **keys):
    loaded = Loaded(write_folder(folder, {"a.png": content}), **keys)
    return loaded.by_name()["a.png"]


def png_by_hand(width, height, depth, colour, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
    )


def tiff_by_hand(values, order, is_deflated):
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if is_deflated else data
    tags = {
        256: 32,
        257: 32,
        258: 16,
        259: 8 if is_deflated else 1,
        262: 2,
        273: 8,
        277: 3,
        279: len(data),
    }
    entries = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return head + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def test_the_untidy_folder_gives_its_expected_images_through_the_command_line(tmp_path):
    fixture = shared("fixtures/untidy-folder")
    flags = ("--mode=data", "--config=configs/folder.py", f"--config.data.path={fixture}/images")
    finished = command(*flags, "--config.data.image_size=32", f"--output={tmp_path}")
    result = finished.result
    assert result["train_examples"] + result["eval_examples"] == 10
    assert [item["file"] for item in result["skipped"]] == ["cut short.png"]
    assert "cut short.png" in finished.stderr and "not comparable" in result["dataset"]
    assert not any(word in finished.stderr + finished.stdout for word in ("Thumbs", "DS_", "._"))
    found, expected = np.load(tmp_path / "examples.npz"), np.load(fixture / "expected.npz")
    order = np.argsort(expected["names"])
    np.testing.assert_array_equal(found["names"], expected["names"][order])
    np.testing.assert_array_equal(found["images"], expected["images"][order])
    assert Image.open(tmp_path / "preview.png").size == (4 * 68, 4 * 68)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, np.fliplr), (3, lambda x: x[::-1, ::-1]), (6, np.rot90), (8, lambda x: np.rot90(x, -1))],
)
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_exif_turns_come_before_the_crop(format, orientation, stored, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    wide = np.pad(TILE, ((0, 0), (5, 6), (0, 0)))
    np.testing.assert_array_equal(read(tmp_path, encoded(stored(wide), format, exif=exif)), TILE)


def test_transparency_of_every_kind_goes_on_white(tmp_path):
    grey, alpha = TILE[..., 0], TILE[..., 1]
    blended = np.rint(grey * (alpha / 255) + 255 - alpha)
    both = encoded(np.dstack([grey, alpha]))
    np.testing.assert_allclose(read(tmp_path, both, channels=1)[..., 0], blended, atol=1)
    np.testing.assert_array_equal(read(tmp_path, both, channels=4), np.dstack([grey] * 3 + [alpha]))
    palette = Image.fromarray(grey % 2).convert("P")
    palette.putpalette([10, 20, 30, 40, 50, 60])
    expected = np.where(grey[..., None] % 2, [40, 50, 60], 255)
    np.testing.assert_array_equal(read(tmp_path, encoded(palette, transparency=0)), expected)


DEEP_FILES = {
    "grey PNG": encoded(DEEP[..., 0]),
    "grey TIFF": encoded(DEEP[..., 0], "TIFF"),
    "PGM": b"P5 32 32 65535 " + DEEP[..., 0].astype(">u2").tobytes(),
    "colour PNG": png_by_hand(32, 32, 16, 2, [row.astype(">u2").tobytes() for row in DEEP]),
    "colour TIFF": tiff_by_hand(DEEP, "<", is_deflated=False),
    "colour TIFF, big-endian and deflated": tiff_by_hand(DEEP, ">", is_deflated=True),
}


@pytest.mark.parametrize("name", DEEP_FILES)
def test_twelve_bits_in_a_sixteen_bit_file_need_their_range_and_can_all_be_kept(
    name, tmp_path, caplog
):
    values = DEEP if "colour" in name else DEEP[..., :1]
    keys = {"channels": values.shape[-1]}
    with pytest.raises(vdm.UserError, match=r'value_range="\(0, 4095\)"'):
        read(tmp_path, DEEP_FILES[name], **keys)
    dark = read(tmp_path, DEEP_FILES[name], **keys, value_range=(0, 65535))
    np.testing.assert_array_equal(dark, np.rint(values / 257))
    caplog.clear()
    whole = read(tmp_path, DEEP_FILES[name], **keys, value_range=(0, 4095), levels=4096)
    np.testing.assert_array_equal(whole, values)
    assert "value_range" not in caplog.text


def test_a_window_clips_deep_images_with_a_warning_and_spares_8_bit_ones(tmp_path, caplog):
    files = {"deep.png": DEEP_FILES["grey PNG"], "plain.png": encoded(TILE[..., 0])}
    found = Loaded(write_folder(tmp_path, files), channels=1, value_range=(1000, 2020)).by_name()
    expected = np.rint((DEEP[..., :1] - 1000.0) / 4).clip(0, 255)
    np.testing.assert_array_equal(found["deep.png"], expected)
    np.testing.assert_array_equal(found["plain.png"], TILE[..., :1])
    assert "1 of 2 images have values outside" in caplog.text


def test_a_float_image_needs_its_range(tmp_path):
    content = encoded(np.float32(TILE[..., 0] / 255), "TIFF")
    with pytest.raises(vdm.UserError, match=r"a\.png holds float32.*value_range"):
        read(tmp_path, content)
    np.testing.assert_array_equal(read(tmp_path, content, value_range=(0, 1))[..., 2], TILE[..., 0])


@pytest.mark.parametrize(("format", "levels"), [("PNG", 256), ("JPEG", 256), ("PNG", 1024)])
def test_shrinking_averages_fine_stripes_and_keeps_the_centre(format, levels, tmp_path):
    ramp = np.linspace(60, 190, 1024)
    photo = np.pad(ramp + 50 * (-1) ** np.arange(1024)[:, None], ((0, 0), (200, 200)))
    content = encoded(photo.round().astype(np.uint8), format, quality=98)
    found = read(tmp_path, content, channels=1, levels=levels)[..., 0] * (255 / (levels - 1))
    block_means = ramp.reshape(32, 32).mean(axis=1)
    np.testing.assert_allclose(found, np.tile(block_means, (32, 1)), atol=2.5)


def test_colour_becomes_grey_as_in_pillow(tmp_path):
    expected = np.asarray(Image.fromarray(TILE).convert("L"))
    np.testing.assert_allclose(read(tmp_path, encoded(TILE), channels=1)[..., 0], expected, atol=1)


def test_damaged_files_are_skipped_until_there_are_too_many(tmp_path):
    bad = {
        "empty.jpg": b"",
        "page.png": b"<html>",
        "cut.jpg": encoded(TILE, "JPEG")[:900],
        "huge.png": png_by_hand(20_000, 20_000, 1, 0, [bytes(2500)]),
        "vast.png": png_by_hand(10**6, 10**6, 1, 0, [bytes(2500)]),
    }
    write_folder(tmp_path, pictures() | bad | {"no ending": encoded(TILE // 2, "WEBP")})
    (tmp_path / "broken.png").symlink_to("nowhere")
    (tmp_path / "pics" / "circle").symlink_to(tmp_path)
    loaded = Loaded(tmp_path)
    assert len(loaded.field("names")) == 25 and set(loaded.skipped) == {*bad, "broken.png"}
    assert "300,000,000 pixels" in loaded.skipped["huge.png"] == loaded.skipped["vast.png"]
    with pytest.raises(vdm.UserError, match=r"6 of 31 images can't be used(.|\n)*cut\.jpg"):
        Loaded(tmp_path, max_damaged=0.1)


def test_damage_anywhere_in_a_file_never_crashes(tmp_path):
    rng, files = np.random.default_rng(0), {"good.png": encoded(TILE)}
    for format in ("PNG", "JPEG", "GIF", "BMP", "WEBP"):
        for number in range(40):
            data = bytearray(encoded(TILE, format))
            data[rng.integers(8, 200)] = rng.integers(256)
            files[f"{number}.{format}"] = bytes(data[: rng.choice([len(data), rng.integers(300)])])
    loaded = Loaded(write_folder(tmp_path, files), max_damaged=1)
    assert {*loaded.field("names"), *loaded.skipped} == set(files)


def test_a_preview_replaces_only_a_preview_and_never_becomes_data(main, tmp_path):
    flags = (
        "--mode=data",
        "--config=folder",
        f"--config.data.path={write_folder(tmp_path, pictures())}",
    )
    results = [main(*flags, f"--output={tmp_path}/look").result for _ in range(2)]
    assert results[0] == results[1]
    (tmp_path / "look" / "preview.json").unlink()
    assert "already holds" in main(*flags, f"--output={tmp_path}/look").stderr
    named = main("--mode=data", f"--workdir={tmp_path}").result
    assert (named["train_examples"], named["labels"]["0"]) == (1497, 178)
    assert len(np.load(Path(named["output"], "examples.npz"))["images"]) == 1000
