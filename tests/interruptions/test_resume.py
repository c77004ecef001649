"""Running the same command again finishes the run as if nothing had happened."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from running import (
    HARD,
    ON_CPU,
    TWO_RANKS,
    assert_same_weights,
    checkpoint,
    fault,
    logged,
    python,
    run,
    slow,
    started,
    summary,
    wait_for,
)

LAST = Path("run/checkpoints/last.ckpt")
PLATEAU = (
    "scheduler={_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, patience: 0, threshold: 0.5}"
)
EARLY = (
    "trainer.callbacks.early={_target_: lightning.pytorch.callbacks.EarlyStopping, "
    "monitor: val/loss, min_delta: 9, patience: 2}"
)


def snapshot():
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in Path("run").rglob("[!.]*.*")}


@pytest.mark.parametrize(
    ("step", "during", "extra"),
    [
        pytest.param(8, "training", [], id="mid-epoch"),
        pytest.param(12, "training", ["workers=2"], id="on an epoch's last batch"),
        pytest.param(12, "validation", [], id="in validation"),
        pytest.param(8, "training", ["trainer.accumulate_grad_batches=2"], id="accumulating"),
        pytest.param(14, "training", [PLATEAU], id="plateau scheduler"),
        pytest.param(8, "training", ["trainer.precision=64-true"], id="float64"),
        pytest.param(8, "training", ["trainer.precision=bf16-mixed"], id="bf16"),
        pytest.param(14, "training", [EARLY], id="early stopping"),
    ],
)
def test_stop_and_continue(cli, step, during, extra):
    command = ["train", *HARD, *extra, ON_CPU]
    cli(*command, "run_dir=whole")
    assert f"step {step}" in cli(*command, fault("SIGTERM", step, during=during), status=143).err
    assert checkpoint()["global_step"] == step
    assert f"Continuing from step {step}" in cli(*command).out
    assert_same_weights("run", "whole")
    assert_same_weights("run", "whole", name="best")
    assert logged("run") == logged("whole")
    assert "already finished" in cli(*command).out


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("step", "way"),
    [
        pytest.param(6, [], id="one process"),
        pytest.param(30, ["trainer.devices=2"], id="two ranks"),
    ],
)
def test_a_stop_does_not_wait_for_a_long_validation(cli, step, way):
    """torchrun would kill the ranks first, and the steps since the last save would be lost."""
    command = ["train", *HARD, PLATEAU, ON_CPU, *way, "checkpoint.every_n_steps=99"]
    command += ["val_batch_size=1", f"trainer.val_check_interval={step}"]
    cli(*command, "run_dir=whole")
    long = "trainer.callbacks.long={_target_: mine.LongValidation, seconds: 3}"
    stop = fault("SIGTERM", step, rank=1 if way else 0, during="validation")
    assert f"saved at step {step - 1}." in cli(*command, stop, long, status=143).err
    assert checkpoint()["global_step"] == step - 1
    cli(*command)
    assert_same_weights("run", "whole")
    assert_same_weights("run", "whole", name="best")
    assert logged("run") == logged("whole")


@pytest.mark.exhaustive
def test_only_a_long_validation_costs_a_further_save(cli):
    command = ["train", *HARD, "checkpoint.every_n_steps=99", "val_batch_size=7"]
    long = "trainer.callbacks.long={_target_: mine.LongValidation, seconds: 5}"
    for folder, extra, saved in (("short", [], 5), ("long", [long], 11)):
        with pytest.raises(ZeroDivisionError):
            cli(*command, *extra, fault("raise", 12), f"run_dir={folder}")
        assert checkpoint(folder)["global_step"] == saved
        Path("struck").unlink()


def test_schedulers_step(cli):
    cli("train", *HARD)
    assert [float(row["lr"]) for row in logged()[5:8]] == [0.01, 0.005, 0.005]
    cli("train", *HARD, PLATEAU, "run_dir=plateau")
    assert float(logged("plateau")[-1]["lr"]) < 0.001


def test_logs_hold_each_step_once_after_a_crash(cli):
    with pytest.raises(ZeroDivisionError):
        cli("train", *HARD, fault("raise", 14))
    assert (checkpoint()["global_step"], logged()[-1]["step"]) == (10, "13")
    with open("run/metrics.csv", "a") as file:
        file.write("1")  # the start of row 14
    run(python("train", *HARD))
    assert [int(row["step"]) for row in logged()] == list(range(1, 31))
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 31))


def test_best_survives_a_resume_and_last_is_the_last(cli):
    worsening = ["train", *HARD, "checkpoint.mode=max"]
    cli(*worsening, "trainer.max_steps=13")
    cli(*worsening, "trainer.max_steps=29")
    assert checkpoint(name="best")["global_step"] == 6
    assert checkpoint()["global_step"] == summary()["steps"] == 29
    assert summary()["val"]["loss"] == float(logged()[-1]["val/loss"])


def test_a_finished_run_changes_nothing_and_can_be_extended(cli):
    cli("train", *HARD, "trainer.max_steps=17")
    before = snapshot()
    assert "already finished, at step 17" in cli("train", *HARD, "trainer.max_steps=17").out
    assert snapshot() == before
    cli("train", *HARD)
    cli("train", *HARD, "run_dir=whole")
    assert_same_weights("run", "whole")


def test_another_experiment_is_refused_and_can_start_from_the_weights(cli):
    cli("train")
    before = snapshot()
    error = cli("train", "optimizer.lr=0", "seed=3", "workers=1", status=2).err
    assert "differs in seed (0 -> 3), optimizer.lr (0.05 -> 0)." in error
    assert f"init_from={LAST}" in error
    assert "training samples (41 -> 42)" in cli("train", "data.train.count=42", status=2).err
    assert snapshot() == before
    cli("train", "optimizer.lr=0", "seed=3", "run_dir=next", f"init_from={LAST}")
    assert_same_weights("next", "run")
    error = cli("train", "model.out_features=2", "run_dir=x", f"init_from={LAST}", status=2).err
    assert "do not fit the model" in error


def flip_a_weight(path):
    weight = torch.load(path)["state_dict"]["model.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))


@pytest.mark.parametrize("name", ["last", "best"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (flip_a_weight, "damaged"),
        (lambda path: torch.save(torch.ones(1), path), "not a checkpoint of this project"),
        (lambda path: torch.save({"format_version": 2}, path), "newer format version 2"),
    ],
)
def test_a_bad_checkpoint_is_reported_and_kept(cli, name, damage, message):
    cli("train", "trainer.max_steps=5")
    path = LAST.with_stem(name)
    damage(path)
    before = snapshot()
    assert message in cli("train", status=2).err
    assert message in cli("evaluate", path, status=2).err
    assert snapshot() == before


def test_without_last_the_run_continues_from_best(cli):
    cli("train", "trainer.max_steps=5")
    LAST.unlink()
    assert "Continuing from step 5" in cli("train").out


def test_a_live_run_holds_its_folder_and_a_killed_one_does_not(cli):
    with started(python("train", slow(600), "workers=1")) as process:
        wait_for(Path("training").exists)
        assert "in use by a live run" in cli("train", status=2).err
        process.send_signal(signal.SIGKILL)  # its worker lives on for a while
        process.wait()
        cli("train")


FSDP = [*TWO_RANKS, "trainer.strategy=fsdp"]


@pytest.mark.parametrize(
    ("first", "others"),
    [
        pytest.param(
            TWO_RANKS,
            [
                [ON_CPU, "trainer.accumulate_grad_batches=2"],
                ["--virtual-gpus=4", "trainer.strategy=dp"],
            ],
            id="ddp",
        ),
        pytest.param(TWO_RANKS, [FSDP], id="ddp to fsdp", marks=pytest.mark.exhaustive),
        pytest.param(
            FSDP,
            [[ON_CPU], TWO_RANKS, ["--virtual-gpus=4"]],
            id="fsdp",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_killed_run_finishes_on_other_devices(cli, first, others):
    command = ["train", *HARD, "model.dropout=0"]
    cli(*command, ON_CPU, "run_dir=whole")
    cli(*command, *first, fault("SIGKILL", 14, rank=1), status=1)
    for number, other in enumerate(others):
        shutil.copytree("run", f"copy{number}")
        assert "Continuing from step 10" in cli(*command, *other, f"run_dir=copy{number}").out
        assert_same_weights(f"copy{number}", "whole", within=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "way", [FSDP, [ON_CPU, "trainer.devices=4", "model.width=300"]], ids=["fsdp", "four ranks"]
)
def test_resuming_is_exact_on_more_ranks(cli, way):
    cli("train", *HARD, *way, "run_dir=whole")
    cli("train", *HARD, *way, fault("SIGTERM", 8, rank=1), status=143)
    cli("train", *HARD, *way)
    assert_same_weights("run", "whole")
