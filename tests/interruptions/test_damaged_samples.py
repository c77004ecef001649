"""A sample that cannot be loaded in mid-run: the run saves, and the same command continues it."""

from pathlib import Path

import pytest

from running import ON_CPU, TWO_RANKS, assert_same_weights, checkpoint, logged, summary

exhaustive = pytest.mark.exhaustive
EMA = "trainer.callbacks.ema={_target_: lightning.pytorch.callbacks.EMAWeightAveraging, decay: 0.5}"
PLATEAU = (
    "scheduler={_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, patience: 0, threshold: 0.9}"
)


@pytest.fixture
def command(workdir):
    """Every step reads all of its files."""
    for split in ("train", "val"):
        Path(split).mkdir()
        for number in range(8):
            Path(split, f"{number}.txt").write_text(f"{number}.{len(split)}")
    data = [f"data.{s}={{_target_: damaged.Files, folder: {s}}}" for s in ("train", "val")]
    steps = ["trainer.max_steps=12", "trainer.val_check_interval=3", "checkpoint.every_n_steps=99"]
    return ["train", *data, *steps, "trainer.log_every_n_steps=1"]


def damage(file, step):
    return f"trainer.callbacks.damage={{_target_: damaged.Damages, file: {file}, step: {step}}}"


@pytest.mark.parametrize(
    ("split", "step", "way"),
    [
        pytest.param("train", 7, [ON_CPU], id="training"),
        pytest.param("val", 6, [ON_CPU, EMA, PLATEAU], id="validation"),
        pytest.param("val", 12, [ON_CPU], id="the last validation"),
        pytest.param("val", 6, [ON_CPU, "workers=1"], id="a worker", marks=exhaustive),
        pytest.param("train", 7, TWO_RANKS, id="one rank of two", marks=exhaustive),
        pytest.param("val", 6, [*TWO_RANKS, "trainer.strategy=fsdp"], id="fsdp", marks=exhaustive),
    ],
)
def test_the_run_saves_and_continues_after_a_repair(cli, command, split, step, way):
    command += way
    cli(*command, "run_dir=whole")
    error = cli(*command, damage(f"{split}/5.txt", step), status=2).err
    assert f"{split}/5.txt is damaged. Stopped and saved at step {step}. Repair or delete" in error
    assert checkpoint()["global_step"] == step
    Path(split, "5.txt").write_text(f"5.{len(split)}")
    assert f"Continuing from step {step}" in cli(*command).out
    assert_same_weights("run", "whole")
    assert_same_weights("run", "whole", name="best")
    assert logged("run") == logged("whole")
    assert summary()["best"] == summary("whole")["best"]
    assert "already finished" in cli(*command).out


def test_the_run_keeps_its_folder_and_its_length_without_a_file_that_has_vanished(cli, command):
    command += ["run_dir=null", "batch_size=7", "trainer.max_steps=null", "trainer.max_epochs=4"]
    command += ["scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR"]
    with pytest.raises(FileNotFoundError) as raised:
        cli(*command, damage("train/5.txt", 4), "trainer.callbacks.damage.delete=true")
    assert "Stopped and saved at step" in raised.value.__notes__[-1]
    continued = cli(*command)
    assert "Continuing from step" in continued.out
    assert "training samples (8 -> 7)" in continued.err
    assert summary("runs/default")["steps"] == 8
    assert "already finished" in cli(*command).out
