"""10, 12 or 14 bits in a 16-bit file are read and written with the depth of the training set."""

import json
import shutil
from pathlib import Path

import av
import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

from demo import load_config, load_model
from demo import load_config as frames_config
from devicesafe.engine.building.datasets import build_dataset
from devicesafe.engine.building.datasets import build_dataset as build_clips
from devicesafe.engine.training.randomness.global_state import restoring_global_state
from devicesafe.images.pictures import load_pixels, read_picture
from image_files import RAMP, SCENE, flat, save, scaled
from rendering import own_config, project
from running import LAST, summary

QUICK = ["trainer.max_steps=1", "data.train.crop=16", "batch_size=2", "model.width=4"]
ROOTS = ["data.train.root=train", "data.val.root=val"]


def train(cli, *settings, status=0):
    return cli(
        "train", own_config("denoise")[0], *QUICK, *ROOTS, "run_dir=run", *settings, status=status
    )


@restoring_global_state()
def brightest():
    """The highest value of each training image."""
    whole = "data.train={crop: null, augment: false, min_samples: 1}"
    config = load_config(project("denoise") / "configs/default.yaml", [*ROOTS, whole])
    return [sample[1].max().item() for sample in build_dataset(config, "train")]


@pytest.mark.parametrize("white", [1023, 4095, 16383, 65535])
def test_one_bright_image_among_many_decides(workdir, white):
    for number in range(250):
        save(f"train/{number}.png", np.full((2, 2), 200, np.uint16 if number % 2 else np.uint8))
    save("train/last.tif", scaled(RAMP, white))
    eight_bits, dark, *_, bright = brightest()
    assert [eight_bits, dark, bright] == pytest.approx([200 / 255, 200 / white, 1])


def test_the_depth_reaches_validation_evaluate_export_and_predict(cli):
    save("train/a.tif", scaled(RAMP, 4095))
    save("val/grey.tif", scaled(RAMP, 1000))  # alone, it would pass for 10 bits
    save("val/colour.tif", scaled(SCENE, 1000))
    printed = train(cli)
    assert "values from 0 to 1000, read as 0 to 0.24" in printed.out
    assert not printed.err
    assert load_config("run/config.yaml").data.inferred["bits"] == 12
    shutil.rmtree("train")
    assert json.loads(cli("evaluate", LAST, "--json").out) == pytest.approx(summary()["val"])
    assert "differs" in cli("export", LAST, "--out=a.safetensors").out
    for _ in range(2):
        cli("predict", LAST, "val", "--out=out")
    for name, scene in (("grey", RAMP), ("colour", SCENE)):
        written = imagecodecs.png_decode(Path(f"out/{name}.png").read_bytes())
        assert (written.dtype, written.shape) == (np.uint16, scene.shape)
        expected = load_model(LAST)(read_picture(f"val/{name}.tif", [0, 4095])[None])[0].detach()
        expected = expected.clamp(0, 1).permute(1, 2, 0).numpy()
        assert np.abs(written - 4095 * (expected.mean(2) if name == "grey" else expected)).max() < 1

    save("deeper/a.tif", scaled(RAMP, 65535))
    deeper = ["predict", LAST, "deeper", "--out=out"]
    assert "'data.val.value_range=[0,65535]'" in cli(*deeper, status=2).err
    cli(*deeper, "data.val.value_range=[0,65535]")
    assert np.asarray(Image.open("out/a.png")).max() > 4095


def test_a_depth_that_the_training_set_does_not_show_needs_a_value_range(cli):
    save("train/a.png", flat(9))
    save("val/a.tif", scaled(RAMP, 4095))
    assert "'data.train.value_range=[0,4095]'" in train(cli, status=2).err
    save("train/b.tif", scaled(RAMP, 1000))
    assert "but the training set has 10 bits" in train(cli, status=2).err
    assert "0 to 4095, read as 0 to 0.5" in train(cli, "data.train.value_range=[0,8190]").out


def test_a_video_that_starts_dark(workdir):
    with av.open("film.mkv", "w") as file:
        stream = file.add_stream("ffv1", width=8, height=8, pix_fmt="gray16le")
        for value in [100] * 6 + [4095]:
            pixels = np.full((8, 8), value, np.uint16)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="gray16le")))
        file.mux(stream.encode())
    config = frames_config(project("frames") / "configs/default.yaml", ["data.train.root=film.mkv"])
    with restoring_global_state():
        assert build_clips(config, "train")[2][1].max() == 1


class Lazy(torch.utils.data.Dataset):
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return 3

    def __getitem__(self, index):
        image = load_pixels(f"{self.root}/{index}.tif")
        return 0, image.to_tensor(image.array)


def preloaded(root):
    return [(0, read_picture(f"{root}/{index}.tif")) for index in range(3)]


@pytest.mark.parametrize("dataset", [Lazy, preloaded])
def test_a_dataset_of_ones_own_gets_the_depth(workdir, monkeypatch, dataset):
    monkeypatch.setattr("mine.own", dataset, raising=False)
    for number, highest in enumerate([819, 4095, 0]):
        save(f"train/{number}.tif", scaled(RAMP, highest))
    config = load_config("configs/default.yaml", ["data.train={_target_: mine.own, root: train}"])
    with restoring_global_state():
        built = build_dataset(config, "train")
        assert [built[index][1].max().item() for index in range(3)] == pytest.approx([0.2, 1, 0])
    with pytest.raises(ValueError, match="may be dark or have 12 bits"):  # outside a run
        read_picture("train/1.tif")


def test_a_stored_config_on_other_data_infers_again(cli):
    for root, white in (("train", 4095), ("val", 1000), ("other", 1023)):
        save(f"{root}/a.tif", scaled(RAMP, white))
    train(cli)
    cli("train", "--config=run/config.yaml", "data.train.root=other", "run_dir=second")
    assert load_config("second/config.yaml").data.inferred["bits"] == 10


@pytest.mark.exhaustive
def test_ranks_and_workers_read_alike(cli):
    save("train/a.tif", scaled(RAMP, 4095))
    save("val/a.tif", scaled(RAMP, 1000))
    train(cli)
    train(cli, "run_dir=two", "trainer.devices=2", "trainer.accelerator=cpu", "workers=1")
    assert summary("two")["val"] == pytest.approx(summary()["val"], rel=1e-3)
