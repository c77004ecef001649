"""`train`: what it writes into the run folder, and what it refuses."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from running import checkpoint, logged, summary


def test_a_run_writes_its_scores_images_and_checkpoints(trained):
    logger = "trainer.loggers=[{_target_: lightning.pytorch.loggers.CSVLogger, save_dir: mine}]"
    extra = (
        "trainer.callbacks=[{_target_: lightning.pytorch.callbacks.ModelCheckpoint, dirpath: mine}]"
    )
    closing = trained("denoise", logger, extra).out.splitlines()[-1]
    scores, baseline = summary()["val"], summary()["baseline"]
    assert f"psnr {scores['psnr']:.4g} (baseline {baseline['psnr']:.4g})" in closing
    assert baseline["psnr"] == pytest.approx(20, abs=0.3)
    row = {key: float(value) for key, value in logged()[0].items()}
    assert row["train/loss"] == pytest.approx(row["train/intensity"] + row["train/gradient"])
    assert summary()["samples_per_second"] > 0
    assert 0 < summary()["data_wait_share"] < 1
    assert Image.open("run/pictures/0000002.png").size == (3 * 24, 24)
    tags = EventAccumulator("run/tensorboard").Reload().Tags()
    assert tags["images"] == ["val/input_prediction_target"]
    assert "val/psnr" in tags["scalars"]
    assert (checkpoint()["format_version"], checkpoint()["config"]["batch_size"]) == (1, 16)
    assert "val/psnr" in next(Path("mine").rglob("metrics.csv")).read_text()
    assert torch.load(next(Path("mine").glob("*.ckpt")))["global_step"] == 2


def test_a_folder_with_the_users_own_files_is_no_run_folder(cli):
    Path("run").mkdir()
    Path("run/metrics.csv").write_text("mine")
    assert "run/metrics.csv would be overwritten" in cli("train", status=2).err
    assert Path("run/metrics.csv").read_text() == "mine"


def test_best_and_the_plateau_follow_the_metrics_direction(cli):
    settings = ["metrics.r2._target_=torchmetrics.R2Score", "checkpoint.monitor=r2"]
    settings += ["scheduler={_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, patience: 0}"]
    cli("train", *settings, "trainer.max_steps=4", "trainer.val_check_interval=1")
    assert checkpoint(name="best")["global_step"] == 4
    assert {row["lr"] for row in logged()} == {"0.05"}


def test_virtual_gpus_refuse_torch_compile(cli):
    error = cli("train", "--virtual-gpus=2", "trainer.compile=true", status=2).err
    assert "cannot simulate torch.compile" in error
