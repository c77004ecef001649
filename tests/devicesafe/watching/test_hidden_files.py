"""Under --shapes-only and `compare`, a run sees its own files, and changes none of the user's."""

import glob
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from devicesafe.watching.files.functions import hiding_files
from devicesafe.watching.files.view import scratch_folder


def contents(folder):
    paths = sorted(Path(folder).rglob("*"))
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


def save_and_load():
    torch.save(torch.arange(3), "old/best.pt")
    safetensors.torch.save_file({"a": torch.ones(2)}, "old/log.txt")
    np.save("array.npy", np.arange(4))
    with safetensors.safe_open("old/log.txt", "pt") as file:
        keys = list(file.keys())
    return torch.load("old/best.pt", mmap=True).tolist(), keys, np.load("array.npy", "r").sum()


def rotate():
    os.makedirs("new/step-2.tmp")
    Path("new/step-2.tmp/weights").write_text("2")
    os.rename("new/step-2.tmp", "new/step-2")
    os.symlink("step-2", "new/latest")
    shutil.move("old", "new/step-1")
    shutil.copytree("new/step-1", "copy")
    shutil.rmtree("new/step-1/inner")
    return Path("new/latest/weights").read_text(), os.readlink("new/latest"), os.path.exists("old")


def edit():
    with open("old/log.txt", "a") as file:
        file.write("second\n")
    with open("link", "r+") as file:  # to old/best.pt
        file.write("X")
    os.link("old/log.txt", "hard")
    os.truncate("hard", 3)
    os.chmod("old/best.pt", 0o600)
    with tempfile.NamedTemporaryFile("w", dir="old", delete=False) as file:
        file.write("atomic")
    os.replace(file.name, "old/inner/data")
    with tarfile.open("old/all.tar", "w") as archive:
        archive.add("old/inner")
    os.remove("old/all.tar")
    return os.stat("old/best.pt").st_mode, file.name.startswith(os.getcwd()), glob.glob("old/*.tar")


def start_afresh():
    shutil.rmtree("old")
    os.mkdir("old")
    return os.listdir("old"), os.path.exists("old/inner/data"), [e.name for e in os.scandir("old")]


def fail():
    calls = [
        lambda: open("missing/file", "w"),  # noqa: SIM115
        lambda: open("old/log.txt", "x"),  # noqa: SIM115
        lambda: os.mkdir("old"),
        lambda: os.rmdir("old"),
        lambda: os.remove("missing"),
        lambda: os.listdir("missing"),
        lambda: (os.remove("old/log.txt"), Path("old/log.txt").read_text()),
    ]
    errors = []
    for call in calls:
        with pytest.raises(OSError) as caught:
            call()
        errors.append((type(caught.value), caught.value.filename))
    return errors


def project(folder, monkeypatch):
    (folder / "old/inner").mkdir(parents=True)
    for name in ("old/best.pt", "old/log.txt", "old/inner/data"):
        (folder / name).write_text(f"real {name}\n")
    (folder / "link").symlink_to("old/best.pt")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("work", [save_and_load, rotate, edit, start_afresh, fail])
def test_a_run_sees_what_it_would_have_written_and_leaves_nothing(tmp_path, monkeypatch, work):
    plain = project(tmp_path / "plain", monkeypatch)
    expected = work(), contents(plain)
    before = contents(hidden := project(tmp_path / "hidden", monkeypatch))
    with scratch_folder() as scratch:
        with hiding_files(str(scratch / "first")):
            assert (work(), contents(hidden)) == expected
        with hiding_files(str(scratch / "second")):
            assert contents(hidden) == before
    assert contents(hidden) == before
