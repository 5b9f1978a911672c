"""Colour profiles, pages, depth and metadata, against values that are worked out by hand."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import vdm
from tests.support.data import IMAGES, Loaded, encoded, photo, write_folder, write_parquet_of
from vdm.data.columns import PIXELS_AT_ONCE
from vdm.prepare import decoding
from vdm.prepare.decoding import Decoder
from vdm.prepare.entries import Unusable
from vdm.tools.compression import folders

# ProPhoto RGB's white and primaries as x, y and Y, from ISO 22028-2.
PROPHOTO = imagecodecs.cms_profile(
    "rgb",
    whitepoint=(0.3457, 0.3585, 1),
    primaries=(0.7347, 0.2653, 1, 0.1596, 0.8404, 1, 0.0366, 0.0001, 1),
    gamma=1.8,
)
RED_IN_PROPHOTO, RED = np.full((32, 32, 3), (151, 67, 38), np.uint8), (220, 40, 40)


def with_chunk(png, kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)
    return png[:33] + chunk + png[33:]


def read(folder, data, **keys):
    others = {f"{i}.png": encoded(IMAGES[i]) for i in range(3)}
    found = Loaded(write_folder(folder, others | {"it": data}), **keys)
    assert not found.skipped
    return found.by_name()["it"]


PROFILED = {
    **{kind: encoded(RED_IN_PROPHOTO, kind, icc_profile=PROPHOTO) for kind in ("PNG", "TIFF")},
    "JPEG": encoded(RED_IN_PROPHOTO, "JPEG", icc_profile=PROPHOTO, quality=100, keep_rgb=True),
    "WebP": encoded(RED_IN_PROPHOTO, "WEBP", icc_profile=PROPHOTO, lossless=True),
    "palette": encoded(Image.fromarray(RED_IN_PROPHOTO).quantize(), icc_profile=PROPHOTO),
    "16 bits": with_chunk(
        imagecodecs.png_encode(RED_IN_PROPHOTO * np.uint16(257)),
        b"iCCP",
        b"ProPhoto\0\0" + zlib.compress(PROPHOTO),
    ),
}


@pytest.mark.parametrize("name", PROFILED)
def test_a_colour_profile_is_converted_to_srgb(name, tmp_path):
    assert read(tmp_path, PROFILED[name]).mean((0, 1)) == pytest.approx(RED, abs=3)


def test_compression_refuses_a_picture_that_would_come_back_in_other_colours(tmp_path):
    with pytest.raises(vdm.UserError, match=r"a\.png: its colour profile isn't sRGB"):
        folders.Folder(write_folder(tmp_path, {"a.png": PROFILED["PNG"]}), levels=None)


def test_the_decoder_is_the_same_inside_parquet(tmp_path):
    path = write_parquet_of(tmp_path / "a.parquet", image=[PROFILED["PNG"], *map(encoded, IMAGES)])
    assert Loaded(path).by_name()["a.parquet[00]"].mean((0, 1)) == pytest.approx(RED, abs=3)


def test_an_srgb_profile_changes_no_value_and_a_broken_one_is_reported(tmp_path, caplog):
    for name, profile in {"a": imagecodecs.cms_profile("srgb"), "b": PROPHOTO[:200]}.items():
        assert "colour profile" not in caplog.text
        found = read(tmp_path / name, encoded(IMAGES[9], icc_profile=profile))
        np.testing.assert_array_equal(found, IMAGES[9])
    assert "1 of 4 images have a colour profile that can't be used" in caplog.text


@pytest.mark.parametrize("cache_gb", [1, 1e-9])
def test_each_page_of_a_tiff_and_each_frame_is_an_example(cache_gb, tmp_path):
    first, *others = map(Image.fromarray, IMAGES)
    files = {"stack.tif": encoded(first, "TIFF", save_all=True, append_images=others[:19])}
    files["film.png"] = encoded(others[19], save_all=True, append_images=others[20:])
    found = Loaded(write_folder(tmp_path, files), cache_gb=cache_gb)
    pages = dict(sorted(found.by_name().items()))
    np.testing.assert_array_equal([*pages.values()], [*IMAGES[20:], *IMAGES[:20]])


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_a_bare_png_has_the_values_that_pillow_reads(mode):
    values = np.random.default_rng(0).integers(256, size=(5, 7, len(mode)), dtype=np.uint8)
    data = encoded(Image.fromarray(values.squeeze()))
    assert decoding.is_bare_png(data)
    np.testing.assert_array_equal(Decoder(data).decode().stored, values)
    with pytest.raises(Unusable, match="damaged"):
        Decoder(data[:45] + bytes(20) + data[65:])


def test_a_hot_pixel_does_not_hide_that_scans_have_twelve_bits(tmp_path):
    scans = IMAGES[..., 0] * np.uint16(16)
    scans[:, 0, 0] = 65535
    write_folder(tmp_path, {f"{i}.png": encoded(scan) for i, scan in enumerate(scans)})
    with pytest.raises(vdm.UserError, match=r'only 12 bits.*value_range="\(0, 4095\)"'):
        Loaded(tmp_path, channels=1)


def large_text():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 3_000_000, zip=True)
    return encoded(IMAGES[9], pnginfo=text)


METADATA = {
    "large text": large_text(),
    "a wrong checksum": with_chunk(encoded(IMAGES[9]), b"tEXt", b"a\0b", checksum=0),
    "a cut profile": with_chunk(encoded(IMAGES[9]), b"iCCP", b"a\0\7"),
    "a short chunk": with_chunk(encoded(IMAGES[9]), b"pHYs", b"\0"),
    "broken EXIF": with_chunk(encoded(IMAGES[9]), b"eXIf", b"nonsense"),
}


@pytest.mark.parametrize("name", METADATA)
def test_a_sound_picture_is_read_whatever_its_metadata(name, tmp_path):
    np.testing.assert_array_equal(read(tmp_path, METADATA[name]), IMAGES[9])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("how", ["alpha", "a colour key"])
def test_sixteen_bit_transparency_goes_on_white(how, channels, tmp_path):
    values = np.full((32, 32, channels), 40 * 257, np.uint16)
    values[:16] = 200 * 257 + 1
    if how == "alpha":
        alpha = np.where(values[..., :1] > 50_000, 0, 65535).astype(np.uint16)
        data = imagecodecs.png_encode(np.dstack([values, alpha]))
    else:
        key = struct.pack(">H", 200 * 257 + 1) * channels
        data = with_chunk(imagecodecs.png_encode(values), b"tRNS", key)
    found = read(tmp_path, data, value_range=(0, 65535))
    assert (found[:16] == 255).all() and (found[16:] == 40).all()


@pytest.mark.parametrize("orientation", [1, 4, 6, 7])
def test_a_picture_that_is_converted_in_strips_is_as_pillow_makes_it(orientation, tmp_path):
    large = Image.fromarray(photo(0)).resize((1500, 1000), Image.Resampling.NEAREST)
    assert large.width * large.height > PIXELS_AT_ONCE
    large.getexif()[274] = orientation
    data = encoded(large, exif=large.getexif(), compress_level=1)
    upright = ImageOps.exif_transpose(large)
    left, top = ((side - 1000) // 2 for side in upright.size)
    centre = upright.crop((left, top, left + 1000, top + 1000))
    wanted = centre.resize((32, 32), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(read(tmp_path, data), wanted)
