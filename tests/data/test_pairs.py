"""The task `pairs`: inputs and targets that are matched by name."""

import numpy as np
import pytest
import torch
from PIL import Image

from demo_pairs.data.pairs import ImagePairs
from demo_pairs.models import Upscaler
from devicesafe.images import tiling
from image_files import PHOTO, save
from image_folders import train
from running import LAST, summary


def write_pairs(names, scale=2, suffix="", root="all"):
    for number, name in enumerate(names):
        small = np.roll(PHOTO, 5 * number, axis=1)
        save(f"{root}/inputs/{name}{suffix}.png", small)
        save(f"{root}/targets/{name}.tif", small.repeat(scale, 0).repeat(scale, 1))


@pytest.mark.parametrize(("scale", "suffix"), [(1, ""), (3, "x3")])
def test_images_are_matched_by_name_and_cropped_alike(workdir, scale, suffix):
    write_pairs(["b", "a/10", "a/9"], scale, suffix)
    dataset = ImagePairs("all", scale, crop=16, min_samples=30, suffix=suffix)
    assert len(dataset) == 30
    for index in range(30):
        input, target = dataset[index]
        torch.testing.assert_close(target[:, ::scale, ::scale], input)


def test_a_share_is_held_out_and_predict_enlarges_a_folder(cli):
    write_pairs("abcdef")
    assert "each with an input in all/inputs" in train(cli, "pairs", "data.train.root=all").out
    assert summary()["val"]["samples"] == 1
    cli("predict", LAST, "all/inputs", "--out=large", package="demo_pairs")
    with Image.open("large/c.png") as image:
        assert image.size == (2 * PHOTO.shape[1], 2 * PHOTO.shape[0])


@pytest.mark.parametrize(
    ("file", "pixels", "reason"),
    [
        ("inputs/c.png", PHOTO, "inputs/c.png has no partner"),
        ("targets/c.png", PHOTO, "targets/c.png has no partner"),
        ("inputs/a.bmp", PHOTO, "share a name"),
        ("targets/a.tif", PHOTO, "Set model.scale=1"),
        ("inputs/a.png", PHOTO[:-1], "Crop or resize"),
    ],
)
def test_a_misfit_is_named(cli, file, pixels, reason):
    write_pairs("ab")
    save(f"all/{file}", pixels)
    roots = ["data.train.root=all", "data.val.root=all"]
    assert reason in train(cli, "pairs", *roots, status=2).err


def test_tiles_give_the_whole_images_result(monkeypatch, capsys):
    network, image = Upscaler(scale=3, width=4).eval(), torch.rand(1, 3, 301, 280)
    whole = network(image)
    monkeypatch.setattr(tiling, "LARGEST_WHOLE_IMAGE", 100)
    with torch.no_grad():
        torch.testing.assert_close(network(image), whole)
    assert not capsys.readouterr().err


def test_a_pair_whose_target_validation_has_too_is_left_out(cli):
    write_pairs("abc")
    write_pairs("x", root="val")
    printed = train(cli, "pairs", "data.train.root=all", "data.val.root=val")
    assert "Left out of training: 1 image" in printed.out
