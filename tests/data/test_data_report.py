"""What `train` prints and refuses as it builds the datasets."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from demo.data.denoise import NoisyPictures
from image_files import WHITE_BLOB, flat, save
from image_folders import touch, train, write_images


def test_train_says_what_it_found(cli):
    for root in ("train", "val"):
        write_images(root, range(2) if root == "train" else [2], masks=True)
    save("train/images/small.png", flat(7)[:8, :16])
    save("train/masks/small.png", np.zeros((8, 16), np.uint8))
    Path("train/images/notes.txt").touch()
    printed = train(cli, "segment", "data.train.root=train", "data.val.root=val")
    share = 100 * 2 * np.count_nonzero(WHITE_BLOB) / (2 * WHITE_BLOB.size + 8 * 16)
    assert "data.train: 3 images in train: 16 x 8 to 64 x 48 pixels" in printed.out
    assert "uint8 values from 0 to 255, read as 0 to 1" in printed.out
    assert f"background {100 - share:.1f}%, class 1 {share:.1f}%" in printed.out
    assert "1 file skipped (1 .txt), such as train/images/notes.txt" in printed.out
    assert "data.val: 1 image in val" in printed.out
    assert "warning" not in printed.err


def test_noise_in_grey_levels_is_refused_until_its_scale_is_given(tmp_path):
    touch(tmp_path, ["a.png"])
    with pytest.raises(ValueError, match=r"data\.train\.noise=25/255 .* write 25/1"):
        NoisyPictures(tmp_path, noise=25)
    assert [NoisyPictures(tmp_path, noise).noise for noise in ("51/255", "2/1")] == [0.2, 2]


@pytest.mark.parametrize("suffix", ["png", "gif", "tif"])
def test_max_pixels_is_a_setting(cli, suffix):
    """It also holds for an image that an earlier run has cached."""
    save(f"train/a.{suffix}", flat(7))
    roots, pixels = ["data.train.root=train", "data.val.root=train"], WHITE_BLOB.size
    train(cli, "denoise", *roots, f"data.max_pixels={pixels}")
    printed = train(cli, "denoise", *roots, f"data.max_pixels={pixels - 1}", "--fresh", status=2)
    assert f"a.{suffix} has more than {pixels - 1:,} pixels" in printed.err


def test_max_pixels_can_pass_pillows_own_limit(cli, monkeypatch):
    save("train/a.png", flat(7))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    printed = train(cli, "denoise", "data.train.root=train", "data.val.root=train")
    assert "1 image in train: 64 x 48 pixels" in printed.out
