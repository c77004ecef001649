"""Signals, kills, full disks and failing ranks, done to real processes."""

import os
import random
import resource
import signal
import time
from pathlib import Path

import pytest

from running import (
    HARD,
    ON_CPU,
    assert_same_weights,
    checkpoint,
    fault,
    finish,
    free_port,
    kill_tree,
    logged,
    python,
    run,
    slow,
    started,
    torchrun,
    wait_for,
)

exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.usefixtures("workdir")
TWO = [ON_CPU, "trainer.devices=2"]


@pytest.mark.parametrize(
    ("ranks", "kills"),
    [(2, 1), pytest.param(1, 20, marks=exhaustive), pytest.param(2, 20, marks=exhaustive)],
)
def test_kills_at_random_moments(ranks, kills):
    """Each run is killed once. It saves at every step, so many kills fall into a save."""

    def command(folder):
        arguments = ["train", *HARD, "workers=1", "checkpoint.every_n_steps=1", slow(0.005)]
        arguments += [f"run_dir={folder}"]
        return torchrun(2, *arguments) if ranks == 2 else python(*arguments, ON_CPU)

    run(command("whole"))
    moments = random.Random(ranks)
    for number in range(kills):
        folder, rows = Path(f"run{number}"), moments.randrange(1, 27)
        log = folder / "metrics.csv"
        with started(command(folder)) as process:
            wait_for(
                lambda log=log, rows=rows: log.exists() and log.read_text().count("\n") >= rows
            )
            time.sleep(moments.uniform(0, 0.015))
            kill_tree(process)
            finish(process, -signal.SIGKILL)
        print(number, run(command(folder)).stdout.splitlines()[0])
        assert_same_weights(folder, "whole")
        assert_same_weights(folder, "whole", name="best")
        assert logged(folder) == logged("whole")


def test_a_kill_inside_a_save_leaves_the_old_checkpoint(cli):
    cli("train", "trainer.max_steps=5")
    script = """if True:
        import os, pathlib, torch
        from demo.training.checkpoints import write_checkpoint
        def save(state, file):
            file.write(b"half of it"); file.flush(); os.kill(os.getpid(), 9)
        torch.save = save
        write_checkpoint({}, pathlib.Path("run/checkpoints/last.ckpt"))"""
    run([python()[0], "-c", script], status=-signal.SIGKILL)
    assert "Continuing from step 5" in cli("train").out
    assert sorted(os.listdir("run/checkpoints")) == ["best.ckpt", "last.ckpt"]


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
    ("name", "status", "rank", "during"),
    [
        ("SIGTERM", 143, 1, "training"),
        ("SIGINT", 130, 1, "validation"),
        pytest.param("SIGTERM", 143, 0, "validation", marks=exhaustive),
        pytest.param("SIGINT", 130, 0, "training", marks=exhaustive),
    ],
)
def test_a_signal_to_one_rank_stops_all(cli, name, status, rank, during):
    command = ["train", *HARD, "micro_batch_size=4", *TWO, fault(name, 12, rank, during)]
    error = cli(*command, status=status).err
    assert error == "Stopped and saved at step 12. Run the same command to continue.\n"
    assert checkpoint()["global_step"] == 12


@pytest.mark.parametrize(
    ("way", "send", "number", "status"),
    [
        pytest.param([ON_CPU], os.killpg, signal.SIGINT, 130, id="Ctrl-C"),
        pytest.param(TWO, os.killpg, signal.SIGTERM, 143, id="every process"),
        pytest.param(TWO, os.kill, signal.SIGTERM, 143, id="the launcher", marks=exhaustive),
        pytest.param(TWO, os.killpg, signal.SIGINT, 130, id="Ctrl-C on two", marks=exhaustive),
        pytest.param(TWO, os.kill, signal.SIGKILL, -9, id="orphaned ranks", marks=exhaustive),
        pytest.param(None, os.kill, signal.SIGTERM, 1, id="torchrun", marks=exhaustive),
    ],
)
def test_a_signal_from_outside_saves(way, send, number, status):
    arguments = [
        "train",
        slow(),
        "workers=1",
        "trainer.max_steps=9999",
        "checkpoint.every_n_steps=9999",
    ]
    with started(python(*arguments, *way) if way else torchrun(2, *arguments)) as process:
        wait_for(Path("training").exists)
        time.sleep(0.5)
        send(process.pid, number)
        error = finish(process, status, timeout=60).stderr
    assert 0 < checkpoint()["global_step"] < 9999
    assert not way or "Traceback" not in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([fault("nan", 7)], "the loss is not finite at step 7"),
        ([fault("nan", 10, during="gradient")], "the weights are not finite after step 10"),
        ([fault("nan", 7, rank=1), *TWO], "the loss is not finite at step 7"),
    ],
)
def test_a_non_finite_loss_spares_the_checkpoint(cli, arguments, message):
    assert message in cli("train", *arguments, status=1).err
    assert checkpoint()["global_step"] == 5
    assert all(weight.isfinite().all() for weight in checkpoint()["state_dict"].values())


@exhaustive
def test_a_later_second_ctrl_c_ends_a_stuck_step():
    with started(python("train", slow(600))) as process:
        wait_for(Path("training").exists)
        for pause in (6, 0):
            process.send_signal(signal.SIGINT)
            time.sleep(pause)
        finish(process, -signal.SIGINT, timeout=60)


@exhaustive
def test_a_rank_that_hangs_ends_the_others():
    command = python("train", *TWO, fault("hang", 3, rank=1), "trainer.timeout=8")
    assert "trainer.timeout=8 seconds" in run(command, status=1, timeout=120).stderr


@exhaustive
def test_a_rank_that_raises_keeps_its_traceback(cli):
    error = cli("train", *TWO, fault("raise", 3, rank=1), status=1).err
    assert error.count("Traceback") == 1
    assert "ZeroDivisionError: my own mistake" in error


@exhaustive
@pytest.mark.parametrize("nodes", [1, 2])
def test_torchrun_restarts_a_killed_rank(cli, nodes):
    arguments = [
        "train",
        *HARD,
        "model.dropout=0",
        fault("SIGKILL", 14, rank=1),
        "trainer.timeout=60",
    ]
    options = [f"--nnodes={nodes}", "--max-restarts=3"]
    command = torchrun(2 // nodes, *arguments, options=options, port=free_port())
    with started(command) as first, started(command if nodes == 2 else ["true"]) as second:
        assert "Continuing from step 10" in finish(first).stdout + finish(second).stdout
    cli("train", *HARD, "model.dropout=0", ON_CPU, "run_dir=whole")
    assert_same_weights("run", "whole", within=1e-5)
