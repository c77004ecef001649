"""Full disks, dead workers, NaNs and damaged files: one clear message, and no work lost."""

import os
import resource
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

from running import (
    HARD,
    ON_CPU,
    TWO_RANKS,
    assert_same_weights,
    checkpoint,
    fault,
    finish,
    logged,
    python,
    run,
    slow,
    started,
    summary,
    wait_for,
)

exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.usefixtures("workdir")
ENDLESS = [slow(0.01), "trainer.max_steps=99999", "checkpoint.every_n_steps=99999"]
EXHAUSTED_IN = "trainer.callbacks={_target_: user_callbacks.ExhaustedCallback, hook: %s}"
CHATTER = "trainer.callbacks.chatter={_target_: user_callbacks.Chatters}"


@pytest.mark.parametrize(
    "arguments",
    [
        ["model={_target_: mistakes.AsksForItsDevice}", "--virtual-gpus=2", "trainer.strategy=dp"],
        ["data.train={_target_: mistakes.Exhausted, count: 9}"],
        ["data.val={_target_: mistakes.Exhausted, count: 9}", "workers=1"],
        [EXHAUSTED_IN % "on_train_batch_start"],
        [EXHAUSTED_IN % "on_after_backward"],
        [EXHAUSTED_IN % "on_validation_batch_start"],
    ],
    ids=["model", "dataset", "worker", "callback", "callback in the step", "in validation"],
)
def test_stop_iteration_is_an_error_and_no_endless_run(cli, arguments):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        cli("train", *arguments)
    assert not Path("run/summary.json").exists()


@exhaustive
def test_a_stdout_that_cannot_encode_the_output():
    out = run(python("train", CHATTER, "run_dir=ß"), env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert out.stdout.endswith("Results are in \\xdf\n")


@exhaustive
@pytest.mark.parametrize("way", [[ON_CPU], pytest.param(TWO_RANKS)], ids=["one", "two"])
@pytest.mark.parametrize("victim", [0, 1], ids=["train", "val"])
def test_a_killed_data_worker_saves(cli, way, victim):
    settings = [*HARD, "model.dropout=0", *way]
    with started(python("train", *settings, *ENDLESS, "workers=1")) as process:
        wait_for(lambda: Path("run/checkpoints/best.ckpt").exists())
        children = psutil.Process(process.pid).children()
        rank = next((child for child in children if child.children()), psutil.Process(process.pid))
        sorted(rank.children(), key=lambda worker: worker.create_time())[victim].kill()
        error = finish(process, status=1, timeout=90).stderr
    step = checkpoint()["global_step"]
    assert error.startswith("error: a data worker has died")
    assert f"saved at step {step}." in error
    for folder in ("run", "whole"):
        cli("train", *settings, f"trainer.max_steps={step + 2}", f"run_dir={folder}")
    assert_same_weights("run", "whole")


@exhaustive
def test_a_rank_may_take_its_time_to_exit_after_success(cli):
    cli("train", *TWO_RANKS, "trainer.callbacks={_target_: user_callbacks.UploadsAtExit}")
    assert Path("uploaded").exists()


def test_a_failed_extension_keeps_the_summary(cli):
    cli("train")
    before = summary()
    with pytest.raises(ZeroDivisionError):
        cli("train", "trainer.max_steps=40", fault("raise", 32))
    assert summary() == before


def test_without_checkpoints_the_old_logs_are_kept(cli):
    cli("train", fault("SIGTERM", 12), status=143)
    rows = logged()
    shutil.rmtree("run/checkpoints")
    assert "run/earlier-1" in cli("train").err
    assert logged("run/earlier-1") == rows

    rows = logged()
    shutil.rmtree("run/checkpoints")
    assert "logs of a finished run" in cli("train", status=2).err
    assert logged() == rows


def test_best_never_goes_backwards(cli):
    command = ["train", "trainer.val_check_interval=1", "checkpoint.every_n_steps=5"]
    with pytest.raises(ZeroDivisionError):
        cli(*command, "optimizer.lr=0.01", fault("raise", 10))
    assert (checkpoint()["global_step"], checkpoint(name="best")["global_step"]) == (5, 9)
    Path("struck").unlink()
    cli(*command, "optimizer.lr=0.01", fault("SIGTERM", 7), status=143)
    assert checkpoint(name="best")["global_step"] == 9


def test_an_infinite_buffer_is_not_saved_unless_it_began_so(cli):
    model = "model={_target_: mistakes.Overflowing, factor: 1e6}"
    assert "the buffers are not finite after step 10" in cli("train", model, status=1).err
    assert checkpoint()["state_dict"]["model.variance"].isfinite()


def test_a_moved_run_folder_continues_where_it_is(cli):
    cli("train", fault("SIGTERM", 8), status=143)
    Path("run").rename("moved")
    assert "Continuing from step 8" in cli("train", "--config=moved/config.yaml").out
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("resave", "readable"),
    [
        (lambda text: b"\xef\xbb\xbf" + text.rstrip() + b"\r\n,,,,\r\n", True),
        (lambda text: text.rstrip(), True),
        (lambda text: text.replace(b",", b";").replace(b".", b","), False),
        (lambda text: text.decode().encode("utf-16"), False),
    ],
    ids=["empty rows", "no last newline", "semicolons", "UTF-16"],
)
def test_a_metrics_file_that_a_spreadsheet_has_saved(cli, resave, readable):
    cli("train", "trainer.max_steps=20")
    file = Path("run/metrics.csv")
    saved = resave(file.read_bytes())
    file.write_bytes(saved)
    error = cli("train").err
    assert [row["step"] for row in logged()] == (["10", "20", "30"] if readable else ["30"])
    if not readable:
        assert "run/metrics-1.csv" in error
        assert Path("run/metrics-1.csv").read_bytes() == saved


@pytest.fixture
def small_disk(workdir):
    disk = workdir / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=200k", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", disk], check=True)


@exhaustive
def test_a_full_disk_that_tensorboard_meets_first(small_disk):
    command = ["train", "run_dir=disk/run", "trainer.log_every_n_steps=1", "trainer.max_steps=99"]
    fill = [
        "trainer.callbacks={_target_: user_callbacks.FillsTheDisk}",
        "checkpoint.every_n_steps=99",
    ]
    run(python(*command, "trainer.max_steps=5"))
    (line,) = run(python(*command, *fill), status=1).stderr.splitlines()
    assert line.endswith("No space left on device.")
    (small_disk / "filler").unlink()
    assert "Continuing from step 5" in run(python(*command)).stdout
    assert [int(row["step"]) for row in logged("disk/run")] == list(range(1, 100))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (PermissionError(13, "Permission denied"), "Permission denied"),
        (MemoryError(), "not enough memory"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged(cli, monkeypatch, error, message):
    def load(*args, **kwargs):
        raise error

    cli("train", "trainer.max_steps=5")
    monkeypatch.setattr(torch, "load", load)
    printed = cli("train", status=2).err
    assert message in printed
    assert "damaged" not in printed


@exhaustive
def test_a_full_disk_is_reported_and_spares_the_checkpoint(cli):
    wide = ["train", "model={_target_: mine.Net, width: 9000}", "optimizer.lr=1e-5"]
    cli(*wide, "trainer.max_steps=5")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    error = run(python(*wide), status=1, preexec_fn=limit).stderr
    assert error == "error: cannot write run/checkpoints/last.ckpt: File too large.\n"
    assert checkpoint()["global_step"] == 5
    assert sorted(os.listdir("run/checkpoints")) == ["best.ckpt", "last.ckpt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([fault("nan", 7)], "the loss is not finite at step 7"),
        ([fault("nan", 10, during="gradient")], "the weights are not finite after step 10"),
        pytest.param(
            [fault("nan", 7, rank=1), *TWO_RANKS],
            "the loss is not finite at step 7",
            marks=exhaustive,
        ),
    ],
)
def test_a_non_finite_loss_spares_the_checkpoint(cli, arguments, message):
    assert message in cli("train", *arguments, status=1).err
    assert checkpoint()["global_step"] == 5
    assert all(weight.isfinite().all() for weight in checkpoint()["state_dict"].values())
