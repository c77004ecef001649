"""The image cache changes no sample, whatever happens to it or to the files."""

import errno
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from demo.data import pictures
from demo.data.decoding import budget, images
from demo.data.denoise import NoisyPictures
from demo_frames.data.frames import Clips
from demo_segment.data.segment import MaskedPictures
from image_files import PHOTO, flat, save
from rendering import contents, project
from running import finish, run, started

DATASETS = {"denoise": NoisyPictures, "frames": Clips, "segment": MaskedPictures}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that this process decodes, in order."""
    names, read_raster = [], images.read_raster

    def recording(path, max_pixels):
        names.append(Path(path).name)
        return read_raster(path, max_pixels)

    monkeypatch.setattr(images, "read_raster", recording)
    return names


def load(file):
    return pictures.load_pixels(file).array


@pytest.mark.parametrize("task", DATASETS)
def test_samples_are_bit_identical_with_and_without_it(monkeypatch, cache, task):
    root = project(task) / "samples/train"
    before = contents(root)

    def samples():
        torch.manual_seed(0)
        return [DATASETS[task](root)[index] for index in range(3)]

    monkeypatch.setenv("IMAGE_CACHE_GB", "0")
    uncached = samples()
    assert not cache.exists()
    monkeypatch.delenv("IMAGE_CACHE_GB")
    torch.testing.assert_close([samples(), samples()], [uncached, uncached], rtol=0, atol=0)
    assert list(cache.glob("*.pixels"))
    assert contents(root) == before


def test_a_changed_file_is_decoded_again_even_with_its_old_size_and_date(tmp_path, decoded):
    file = save(tmp_path / "a.bmp", flat(1))
    assert load(file).max() == load(file).max() == 1
    assert decoded == ["a.bmp"]
    old = file.stat()
    save(file, flat(2))
    os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert load(file).max() == 2


def test_a_deleted_file_is_not_served(tmp_path):
    load(file := save(tmp_path / "a.png", PHOTO))
    file.unlink()
    with pytest.raises(ValueError, match=r"cannot read the picture .*a\.png"):
        load(file)


@pytest.mark.parametrize("kept", [0, 3, 5000, -1])
def test_an_entry_that_was_cut_short_is_replaced(tmp_path, cache, decoded, kept):
    load(file := save(tmp_path / "a.png", PHOTO))
    (entry,) = cache.glob("*.pixels")
    entry.write_bytes(entry.read_bytes()[:kept])
    assert np.array_equal(load(file), PHOTO)
    assert np.array_equal(load(file), PHOTO)
    assert len(decoded) == 2


LOAD_AND_COUNT = """
import os, signal, sys, time
from demo.data import pictures
from demo.data.decoding import images

read_raster = images.read_raster

def read_slowly(*arguments):  # so that a second process catches up with the first
    print("decoding")
    time.sleep(0.05)
    return read_raster(*arguments)

images.read_raster = read_slowly
if "KILL" in os.environ:  # after the pixels are written, and before the footer
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
for file in sys.argv[1:]:
    pictures.load_pixels(file)
"""


def test_processes_decode_each_file_once_between_them(tmp_path):
    files = [str(save(tmp_path / f"{number}.png", flat(number))) for number in range(40)]
    command = [sys.executable, "-c", LOAD_AND_COUNT, *files]
    with started(command) as first, started(command) as second:
        assert (finish(first).stdout + finish(second).stdout).count("decoding") == 40


def test_a_kill_in_the_middle_of_a_write(tmp_path, cache, decoded):
    large = np.tile(PHOTO, (12, 12, 1))
    file = save(tmp_path / "a.png", large)
    run([sys.executable, "-c", LOAD_AND_COUNT, file], status=-9, env=os.environ | {"KILL": "1"})
    assert [entry.suffix for entry in cache.glob("*.pixels*")] == [".pixels-unfinished"]
    assert np.array_equal(load(file), large)
    assert np.array_equal(load(file), large)
    assert decoded == ["a.png"]
    assert [entry.suffix for entry in cache.glob("*.pixels*")] == [".pixels"]


def test_a_disk_that_fills_during_a_write(tmp_path, cache, monkeypatch, capsys):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    large = np.tile(PHOTO, (12, 12, 1))
    monkeypatch.setattr(os, "fsync", full)
    for name in ("a.png", "b.png"):
        assert np.array_equal(load(save(tmp_path / name, large)), large)
    assert capsys.readouterr().err.count("No space left on device") == 1
    assert not list(cache.glob("*.pixels*"))


def test_it_leaves_room_on_the_disk(tmp_path, cache, monkeypatch, capsys):
    monkeypatch.setattr(budget, "KEEP_FREE", 2 * shutil.disk_usage(tmp_path).total)
    assert np.array_equal(load(save(tmp_path / "a.png", PHOTO)), PHOTO)
    assert "GB free" in capsys.readouterr().err
    assert not list(cache.glob("*.pixels*"))


def test_over_its_budget_it_keeps_what_it_has(tmp_path, cache, monkeypatch, capsys, decoded):
    monkeypatch.setenv("IMAGE_CACHE_GB", "0.00003")  # room for two images
    files = [save(tmp_path / f"{number}.png", flat(number)) for number in range(3)]
    assert [load(file).max() for file in files * 2] == [0, 1, 2] * 2
    assert decoded == ["0.png", "1.png", "2.png", "2.png"]
    assert sum(file.stat().st_size for file in cache.iterdir()) <= 30_000
    assert capsys.readouterr().err.count("budget of 3e-05 GB is used up") == 1


def test_idle_entries_make_room_and_other_files_stay(tmp_path, cache, monkeypatch, decoded):
    monkeypatch.setenv("IMAGE_CACHE_GB", "0.00003")
    files = [save(tmp_path / f"{number}.png", flat(number)) for number in range(3)]
    load(files[0])
    load(files[1])
    mine = save(cache / "mine.png", Image.new("L", (1, 1)))
    for file in cache.iterdir():
        os.utime(file, (0, 0))
    load(files[2])
    load(files[2])
    assert decoded.count("2.png") == 1
    assert mine.exists()


def test_it_can_be_deleted_during_a_run(tmp_path, cache):
    load(file := save(tmp_path / "a.png", PHOTO))
    shutil.rmtree(cache)
    assert np.array_equal(load(file), PHOTO)


def test_an_unusable_folder_turns_it_off(tmp_path, cache, capsys):
    cache.touch()
    assert np.array_equal(load(save(tmp_path / "a.png", PHOTO)), PHOTO)
    assert "the image cache is off" in capsys.readouterr().err


def test_a_bad_budget_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGE_CACHE_GB", "20GB")
    with pytest.raises(ValueError, match="IMAGE_CACHE_GB must be a number"):
        load(save(tmp_path / "a.png", PHOTO))
