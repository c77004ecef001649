"""`data.val_share` splits one folder, and no score is of files that were trained on."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from demo import load_config
from demo.data.denoise import NoisyPictures
from demo_frames.data.frames import Clips
from devicesafe.engine.building.data_report import prepare_data
from devicesafe.engine.building.listing import files_of
from devicesafe.engine.config.defaults import with_defaults
from devicesafe.engine.training.randomness.global_state import restoring_global_state
from devicesafe.images.pictures import read_picture
from image_files import PHOTO, WHITE_BLOB, flat, save
from image_folders import touch, train, write_images
from rendering import SLUGS, own_config
from running import LAST, summary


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


@restoring_global_state()
def sides(*settings, task="denoise"):
    """The files that `train` would train on, and those that it would validate on."""
    file, *roots = own_config(task)
    config = load_config(file.removeprefix("--config="), [*roots, *settings])
    _, train_set, val_sets, _ = prepare_data(with_defaults(config), rank=1)
    val_set = val_sets["val"]
    return files_of(train_set.dataset), files_of(val_set.dataset)


def contents(files):
    return {Path(file).read_bytes() for file in files}


@pytest.mark.parametrize("task", ["denoise", "frames", "segment"])
def test_one_folder_trains_and_is_evaluated_on_a_tenth_wherever_it_moves(cli, task):
    def scored(*settings):
        printed = cli("evaluate", LAST, *settings, package=SLUGS[task])
        assert not printed.err
        return printed.out

    write_images("mine", range(20), masks=task == "segment")
    printed = train(cli, task, "data.train.root=mine")
    assert not printed.err
    lines = [line.split() for line in printed.out.splitlines() if line.startswith("data.")]
    trained, held_out = (int(words[1]) for words in lines)
    assert trained + held_out == 20
    stored = load_config("run/config.yaml").data
    assert (stored.val_share, stored.val["root"]) == (0.1, "mine")
    samples = held_out - 4 if task == "frames" else held_out
    assert summary()["val"]["samples"] == samples
    assert (expected := scored()).startswith(f"samples {samples},")
    assert "already" in cli("train", "--config=run/config.yaml", package=SLUGS[task]).out

    os.rename("mine", "moved")
    assert scored("data.val.root=moved") == scored("data.train.root=moved") == expected
    write_images("mine again", range(20, 40), masks=task == "segment")
    for file in Path("mine again").rglob("*.png"):  # the old names, with other contents
        file.rename(file.with_stem(str(int(file.stem) - 20)))
    assert scored("data.val.root=mine again").startswith(
        f"samples {16 if task == 'frames' else 20},"
    )


def test_evaluate_refuses_training_files(cli):
    write_images("mine", range(40))
    trained, held_out = sides("data.train.root=mine")
    train(cli, "denoise", "data.train.root=mine")
    write_images("test", [50])
    shutil.copy(held_out[0], "test")
    as_test = ["evaluate", LAST, "--split=test", "data.test.root=test"]
    assert cli(*as_test).out.startswith("samples 2,")
    shutil.copy(trained[1], "test/copy.png")
    assert "test/copy.png is in the training set" in cli(*as_test, status=2).err
    assert "not held out" in cli("train", "--config=run/config.yaml", as_test[-1], status=2).err

    Path("archive").mkdir()
    os.rename("mine", "archive/mine")
    assert "not held out" in cli(*as_test, "data.test.root=archive", status=2).err
    other_names = ["evaluate", LAST, "data.val.root=archive"]
    assert "set data.val_share=null" in cli(*other_names, status=2).err
    assert cli(*other_names, "data.val_share=null").out.startswith("samples 40,")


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


def test_a_single_image_is_refused_with_a_remedy_that_works(workdir):
    write_images("mine", [0])
    with pytest.raises(ValueError, match=r"Set data\.val\.root instead"):
        sides("data.train.root=mine")
    trained, held_out = sides("data.train.root=mine", f"data.val.root={workdir}/mine/")
    assert len(trained) == len(held_out) == 1


class Plain(torch.utils.data.Dataset):
    """Has none of the optional methods."""

    def __init__(self, root, noise=0, augment=True):
        self.samples = [(file, 0) for file in sorted(Path(root).rglob("*.png"))]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return (read_picture(self.samples[index][0]),) * 2


def test_a_dataset_of_ones_own_is_held_out_too(workdir, monkeypatch):
    monkeypatch.setattr("mine.Plain", Plain, raising=False)
    write_images("mine", range(20))
    own = "data.train={_target_: mine.Plain, root: mine, noise: 0}"
    trained, held_out = sides(own, "data.train.root=mine")
    assert set(held_out) == set(sides("data.train.root=mine")[1])
    assert len(trained) == 20 - len(held_out)

    write_images("mine/val", [30])
    nested = ["data.val._target_=mine.Plain", "data.val.root=mine/val"]
    assert [len(side) for side in sides(own, "data.train.root=mine", *nested)] == [20, 1]
    monkeypatch.setattr("devicesafe.engine.building.held_out.files_of", lambda dataset: [])
    with pytest.raises(ValueError, match="Plain does not list its files"):
        sides(own, "data.train.root=mine", *nested)


@pytest.mark.parametrize("task", ["denoise", "frames", "segment"])
@pytest.mark.parametrize("share", [shutil.copy, os.symlink, os.link])
def test_copies_and_links_of_validation_files_are_left_out(workdir, task, share):
    write_images("train", [*range(6), *range(7, 12)], masks=task == "segment")
    write_images("val", range(20, 25), masks=task == "segment")
    share(workdir / "val/images/22.png", "train/images/6.png")
    if task == "segment":
        save("train/masks/6.png", WHITE_BLOB)
    trained, held_out = sides("data.train.root=train", "data.val.root=val", task=task)
    assert [len(trained), len(held_out)] == [11, 5]
    assert not contents(trained) & contents(held_out)


def test_no_sample_spans_a_frame_that_is_left_out(tmp_path):
    touch(tmp_path, [f"{frame}.png" for frame in range(12)])
    (clips := Clips(tmp_path)).leave_out({str(tmp_path / "6.png")})
    assert [Path(clips.frames[start]).stem for start in clips.starts] == ["0", "1", "7"]


def test_a_validation_folder_inside_the_training_folder_is_left_out(cli):
    write_images("mine", range(3))
    write_images("mine/val", range(3, 5))
    printed = train(cli, "denoise", "data.train.root=mine", "data.val.root=mine/val")
    assert "data.train: 3 images" in printed.out
    assert "Left out of training: 2 images" in printed.out
    assert not printed.err
    shutil.copytree("mine", "copy")
    with pytest.raises(ValueError, match="nothing is left to train on"):
        sides("data.train.root=mine", "data.val.root=copy")


@pytest.mark.parametrize("count", [2, 30])
def test_copies_stay_on_one_side(workdir, count):
    for number in range(count):  # of one size, and different only near their ends
        for name in (f"a/{number}", f"backup/copy of {number}"):
            save(f"mine/{name}.bmp", np.vstack([flat(number)[:1], *[PHOTO] * 9]))
    trained, held_out = sides("data.train.root=mine", "data.val_share=0.3")
    assert len(trained) + len(held_out) == 2 * count
    assert held_out
    assert not contents(trained) & contents(held_out)


def test_a_run_of_the_first_rules_keeps_its_samples(workdir):
    write_images("mine", range(3))
    write_images("mine/val", range(3, 5))
    old = ["rules_version=1", "data.train.root=mine", "data.train.noise=25"]
    assert [len(side) for side in sides(*old, "data.val.root=mine/val")] == [5, 2]
    assert "samples" in sides(*old)[1][0]


def test_a_run_of_the_first_rules_keeps_its_split_when_the_data_moves(cli):
    write_images("mine", range(20))
    train(cli, "denoise", "rules_version=1", "data.train.root=mine", "data.val_share=0.25")
    os.rename("mine", "moved")
    expected = f"samples {summary()['val']['samples']},"
    assert cli("evaluate", LAST, "data.val.root=moved").out.startswith(expected)
    write_images("new", range(20, 27))
    assert cli("evaluate", LAST, "data.val.root=new").out.startswith("samples 7,")
