import io
import tarfile

import numpy as np
import pytest

import vdm
from vdm.data.sources.imagenet import ImageNet32
from vdm.images import png_bytes

IMAGES = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)


def write_archive(path, images):
    with tarfile.open(path, "w") as tar:
        for number, image in reversed(list(enumerate(images))):
            content = png_bytes(image)
            member = tarfile.TarInfo(f"{path.stem}/{number:07d}.png")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


@pytest.fixture
def folder(tmp_path):
    write_archive(tmp_path / "train_32x32.tar", IMAGES[:4])
    write_archive(tmp_path / "valid_32x32.tar", IMAGES[4:])
    return tmp_path


def test_the_archives_are_decoded_once_and_again_when_they_change(folder, caplog):
    for _ in range(2):
        splits = ImageNet32(str(folder)).load()
        np.testing.assert_array_equal(splits["train"]["images"], IMAGES[:4])
        np.testing.assert_array_equal(splits["test"]["images"], IMAGES[4:])
    assert caplog.text.count("Decoding") == 2
    write_archive(folder / "valid_32x32.tar", IMAGES[:3])
    np.testing.assert_array_equal(ImageNet32(str(folder)).load()["test"]["images"], IMAGES[:3])


@pytest.mark.parametrize("into_member", [0, 700])
def test_a_cut_off_archive_is_named(folder, into_member):
    path = folder / "train_32x32.tar"
    with tarfile.open(path) as tar:
        end = tar.getmembers()[2].offset + into_member
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(vdm.UserError, match=r"train_32x32\.tar"):
        ImageNet32(str(folder)).load()


def test_the_recipe_trains_and_says_which_imagenet_it_read(folder, main):
    result = main(
        "--config=imagenet32",
        f"--config.data.path={folder}",
        f"--workdir={folder}",
        *("--config.model.sm_n_embd=8", "--config.model.sm_n_layer=0", "--config.sample.count=0"),
        *("--config.training.num_steps_train=1", "--config.training.batch_size_train=2"),
    ).result
    assert "van den Oord" in result["dataset"] and result["examples"] == 2
