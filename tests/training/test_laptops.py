"""What macOS and Windows do differently, as far as Linux can show it."""

import multiprocessing
import subprocess
import tempfile
from pathlib import Path

import pytest

from devicesafe.engine.system import atomic
from devicesafe.engine.training.devices.launch import launch
from devicesafe.engine.training.devices.layout import Layout
from devicesafe.failures import Failure
from rendering import REPO, SLUGS, own_config
from running import ON_CPU, TWO_RANKS, assert_same_weights, python
from unusual import start_method_of_rank

exhaustive = pytest.mark.exhaustive


@pytest.fixture
def spawn():
    """Makes data workers start as on macOS and Windows."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@exhaustive
@pytest.mark.parametrize("task", SLUGS)
def test_spawned_workers_give_the_same_weights(cli, spawn, task):
    command = ["train", *own_config(task), ON_CPU, "trainer.max_steps=2"]
    command += ["data.train.crop=16", "data.val.crop=16"]
    cli(*command, "workers=0", "run_dir=without", package=SLUGS[task])
    cli(*command, "workers=1", "run_dir=spawned", package=SLUGS[task])
    assert_same_weights("spawned", "without")


@exhaustive
@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_a_dataset_that_cannot_be_pickled_is_named_with_a_remedy(cli, spawn):
    dataset = "data.train={_target_: unusual.HoldsALambda, count: 9}"
    command = ["train", dataset, "trainer.max_steps=2", "trainer.num_sanity_val_steps=0"]
    error = cli(*command, "workers=1", status=2).err
    assert "HoldsALambda or data.collate cannot be pickled" in error
    assert "workers=0" in error
    assert "Finished 2 steps" in cli(*command, "workers=0").out


@exhaustive
def test_ranks_keep_the_launchers_start_method(spawn):
    assert launch(start_method_of_rank, Layout("ddp", "cpu", 1, 1)) == "spawn"


@exhaustive
def test_ranks_meet_in_a_temporary_folder_with_a_space_in_its_name(cli, workdir, monkeypatch):
    (workdir / "my files").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(workdir / "my files"))
    printed = cli("train", *TWO_RANKS, "trainer.timeout=60")
    assert "Finished 30 steps" in printed.out


def refuse_renames(monkeypatch, times):
    """As Windows does while another program has the file open."""
    refusals, rename = [PermissionError(13, "Access is denied")] * times, Path.replace

    def replace(source, target):
        if refusals:
            raise refusals.pop()
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", replace)


def test_a_save_waits_for_a_brief_reader(tmp_path, monkeypatch):
    refuse_renames(monkeypatch, times=3)
    with atomic.replacing(tmp_path / "last.ckpt") as file:
        file.write(b"new")
    assert (tmp_path / "last.ckpt").read_bytes() == b"new"


def test_a_file_that_stays_open_elsewhere_is_reported_and_kept(tmp_path, monkeypatch):
    path = tmp_path / "last.ckpt"
    path.write_bytes(b"old")
    refuse_renames(monkeypatch, times=1000)
    monkeypatch.setattr(atomic, "RENAME_SECONDS", 0.1)
    with pytest.raises(Failure, match="Access is denied"), atomic.replacing(path) as file:
        file.write(b"new")
    assert path.read_bytes() == b"old"


def test_asking_for_apples_gpu_says_what_to_write(cli):
    assert "Write cpu or auto" in cli("train", "trainer.accelerator=mps", status=2).err


@exhaustive
@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_the_source_uses_only_what_each_system_has(tmp_path, platform):
    """mypy knows which parts of the standard library a system lacks, such as signal.alarm."""
    parts = [REPO / "src/devicesafe" / name for name in ("engine", "images")]
    options = [f"--platform={platform}", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    done = subprocess.run(
        python(*options, *parts, package="mypy"), cwd=REPO, capture_output=True, text=True
    )
    assert done.stdout.startswith("Success"), done.stdout + done.stderr
