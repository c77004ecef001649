"""The image cache changes no sample, whatever happens to it or to the files."""

import errno
import os
import shutil
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from demo.data.denoise import NoisyPictures
from demo_frames.data.frames import Clips
from demo_segment.data.segment import MaskedPictures
from devicesafe.images import pictures
from devicesafe.images.decoding import budget, images
from devicesafe.images.decoding import cache as caching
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


LARGE = np.tile(PHOTO, (4, 4, 1))


def load_until_checked(file):
    """A check counts once the file system's clock has moved on since the entry was written."""
    load(file)
    time.sleep(0.03)
    load(file)


@pytest.mark.parametrize("pixels", [PHOTO, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("offset", [0, 5000, -1000, -22, -6, -1])
def test_one_damaged_bit_is_noticed(tmp_path, cache, decoded, pixels, offset):
    load_until_checked(file := save(tmp_path / "a.png", pixels))
    (entry,) = cache.glob("*.pixels")
    content, old = bytearray(entry.read_bytes()), entry.stat()
    content[offset] ^= 1
    entry.write_bytes(content)
    os.utime(entry, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert np.array_equal(load(file), pixels)
    assert np.array_equal(load(file), pixels)
    assert len(decoded) == 2


@pytest.mark.parametrize(
    ("clock", "later"), [("time", lambda now=time.time: now() + 3700), ("monotonic", lambda: 0)]
)
def test_a_large_entry_is_checked_once_until_an_hour_or_a_restart(
    tmp_path, monkeypatch, clock, later
):
    load_until_checked(file := save(tmp_path / "a.png", LARGE))
    checked, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda *args: checked.append(len(args[0])) or crc32(*args))
    load(file)
    assert not checked
    monkeypatch.setattr(time, clock, later)
    load(file)
    assert sum(checked) > LARGE.nbytes


@pytest.mark.skipif(sys.platform == "win32", reason="it has no permission bits")
def test_pixels_are_private_in_any_folder_and_with_any_umask(tmp_path, cache):
    umask = os.umask(0)
    try:
        cache.mkdir()
        (earlier := cache / "earlier.pixels").touch()
        load(save(tmp_path / "a.png", PHOTO))
        assert [entry.stat().st_mode & 0o777 for entry in cache.glob("*.pixels")] == [0o600] * 2
        assert earlier.exists()
        shutil.rmtree(cache)
        load(tmp_path / "a.png")
        assert cache.stat().st_mode & 0o777 == 0o700
    finally:
        os.umask(umask)


@pytest.mark.skipif(sys.platform == "win32" or os.getuid() != 0, reason="only root can chown")
def test_another_users_folder_and_entries_are_not_used(tmp_path, cache, decoded):
    cache.mkdir()
    os.chown(cache, 4321, 4321)
    load(file := save(tmp_path / "a.png", PHOTO))
    (entry,) = cache.glob("image-cache-0/*.pixels")
    os.chown(entry, 4321, 4321)
    load(file)
    assert len(decoded) == 2


def test_entries_that_nobody_uses_expire(tmp_path, cache):
    for name in ("deleted.png", "used.png"):
        load_until_checked(save(tmp_path / name, LARGE))
    mine = save(cache / "mine.png", PHOTO)
    for file in cache.iterdir():
        os.utime(file, (time.time() - 8 * 24 * 3600,) * 2)
    load(tmp_path / "used.png")
    caching._open_cache.cache_clear()  # as in a new process
    caching.current_cache()
    assert len(list(cache.glob("*.pixels"))) == len(list(cache.glob("*.checked"))) == 1
    assert mine.exists()


LOAD_AND_COUNT = """
import os, pathlib, signal, sys, time
from devicesafe.images import pictures
from devicesafe.images.decoding import images

read_raster = images.read_raster

def read_slowly(*arguments):  # so that a second process catches up with the first
    print("decoding")
    time.sleep(0.05)
    return read_raster(*arguments)

images.read_raster = read_slowly
if "KILL" in os.environ:  # before the entry is renamed into place
    pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
for file in sys.argv[1:]:
    pictures.load_pixels(file)
"""


@pytest.mark.exhaustive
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
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    large = np.tile(PHOTO, (12, 12, 1))
    monkeypatch.setattr(os, "truncate", full)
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
