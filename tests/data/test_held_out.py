"""`data.val_share` splits one folder, and `train` reports what it found and what overlaps."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from demo.config import load_config
from demo.data.denoise import NoisyPictures
from demo_frames.data.frames import Clips
from image_files import PHOTO, RAMP, WHITE_BLOB, flat, save, scaled
from rendering import SLUGS, own_config, project
from running import LAST, summary

QUICK = ["trainer.max_steps=1", "data.train.crop=16", "batch_size=2", "model.width=4"]


def touch(root, names):
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).touch()


def split(kind, root, share=0.2):
    train, val = kind(root), kind(root)
    train.keep_split("train", share)
    val.keep_split("val", share)
    return train, val


def test_files_stay_on_their_side_when_others_are_added_or_the_folder_moves(tmp_path):
    def sides(root):
        return [{Path(file).name for file in each.files} for each in split(NoisyPictures, root)]

    touch(tmp_path / "old", [f"{number}.png" for number in range(500)])
    touch(tmp_path / "new", [f"{number}.png" for number in range(1000)])
    (old_train, old_val), (train, val) = sides(tmp_path / "old"), sides(tmp_path / "new")
    assert old_train <= train
    assert old_val <= val
    assert not train & val
    assert len(train | val) == 1000
    assert len(val) == pytest.approx(200, abs=40)


def test_both_sides_get_a_file_where_there_are_two(tmp_path):
    touch(tmp_path, ["a.png"])
    with pytest.raises(ValueError, match="needs at least two images"):
        split(NoisyPictures, tmp_path)
    touch(tmp_path, ["b.png"])
    for share in (0.01, 0.99):
        train, val = split(NoisyPictures, tmp_path, share)
        assert sorted(Path(file).name for file in train.files + val.files) == ["a.png", "b.png"]


def test_whole_clips_are_held_out(tmp_path):
    touch(tmp_path, [f"clip{clip}/{frame}.png" for clip in range(30) for frame in range(12)])
    train, val = split(Clips, tmp_path)
    assert not train.clips.keys() & val.clips.keys()
    assert len(train) + len(val) == 30 * 8


def test_a_single_clip_is_split_by_time(tmp_path):
    touch(tmp_path, [f"{frame}.png" for frame in range(50)])
    train, val = split(Clips, tmp_path)
    assert [int(Path(frame).stem) for frame in train.frames] == list(range(40))
    assert [int(Path(frame).stem) for frame in val.frames] == list(range(40, 50))


def write_images(root, numbers, masks=False):
    for number in numbers:
        save(f"{root}/images/{number}.png", np.roll(PHOTO, number, axis=1))
        if masks:
            save(f"{root}/masks/{number}.png", WHITE_BLOB)


def train(cli, task, *settings, status=0):
    config = f"--config={project(task)}/configs/default.yaml"
    return cli(
        "train", config, *QUICK, "run_dir=run", *settings, package=SLUGS[task], status=status
    )


@pytest.mark.parametrize("task", SLUGS)
def test_one_folder_trains_and_is_evaluated_on_its_share(cli, task):
    write_images("mine", range(20), masks=task == "segment")
    printed = train(cli, task, "data.train.root=mine", "data.val_share=0.25")
    assert "warning" not in printed.err
    lines = [line.split() for line in printed.out.splitlines() if line.startswith("data.")]
    trained, held_out = (int(words[1]) for words in lines)
    assert trained + held_out == 20
    samples = held_out - 4 if task == "frames" else held_out
    assert summary()["val"]["samples"] == samples
    assert cli("evaluate", LAST, package=SLUGS[task]).out.startswith(f"samples {samples},")
    assert "already" in cli("train", "--config=run/config.yaml", package=SLUGS[task]).out

    shutil.copytree("mine", "moved")
    moved = cli("evaluate", LAST, "data.val.root=moved", package=SLUGS[task])
    assert "all of moved is scored" in moved.err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.val_share=10", "must lie between 0 and 1"),
        ("data.val.root=other", "data.val.root is other. Remove one of the two"),
        ("data.val._target_=mine.Points", "need the same _target_"),
    ],
)
def test_a_split_that_cannot_be_meant_is_refused(cli, setting, message):
    settings = ["data.train.root=mine", "data.val_share=0.1", setting]
    assert message in train(cli, "denoise", *settings, status=2).err


def test_a_dataset_that_cannot_be_split_is_refused(cli):
    assert "needs a keep_split method on Points" in cli("train", "data.val_share=0.1", status=2).err


def test_a_tenth_is_held_out_in_place_of_the_shipped_samples(cli):
    write_images("mine", range(20))
    assert not cli("train", *own_config("denoise"), *QUICK, "data.train.root=mine").err
    data = load_config("runs/default/config.yaml").data
    assert (data.val_share, data.val["root"]) == (0.1, "mine")


@pytest.mark.parametrize("share", [shutil.copy, lambda old, new: Path(new).symlink_to(old)])
def test_copies_and_links_of_training_files_are_reported(cli, workdir, share):
    write_images("train", range(3))
    write_images("val", range(3, 5))
    share(workdir / "train/images/1.png", "val/renamed.png")
    printed = train(cli, "denoise", "data.train.root=train", "data.val.root=val").err
    assert "1 validation file(s) are also trained on" in printed
    assert "val/renamed.png is the same as train/images/1.png" in printed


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


def test_a_value_range_reaches_validation_and_predict(cli):
    for number in range(2):
        save(f"mine/{number}.tif", scaled(RAMP, 4095 - number))
    settings = ["data.train.root=mine", "data.val_share=0.5"]
    assert "reads almost black" in train(cli, "denoise", *settings).err
    assert "reads almost black" in cli("evaluate", LAST).err

    fixed = train(cli, "denoise", *settings, "data.train.value_range=[0,4095]", "--fresh")
    assert "almost black" not in fixed.err
    cli("predict", LAST, "mine", "--out=out")
    assert np.asarray(Image.open("out/0.png")).mean() == pytest.approx(127, abs=20)


class Drawn(NoisyPictures):
    """Has no files, and inherits only for the previews and `predict`."""

    def __init__(self):
        self.files, self.repeats = ["a"], 4

    def __getitem__(self, index):
        return torch.rand(3, 8, 8), torch.rand(3, 8, 8)


def test_a_subclass_without_image_files_trains(cli, monkeypatch):
    monkeypatch.setattr("mine.Drawn", Drawn, raising=False)
    blocks = [f"data.{split}._target_=mine.Drawn" for split in ("train", "val")]
    cli("train", *own_config("denoise")[:1], *blocks, "trainer.max_steps=1", "run_dir=run")
    assert summary()["val"]["samples"] == 4
