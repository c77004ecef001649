"""Signals, kills and failing ranks, done to real processes."""

import os
import random
import signal
import time
from pathlib import Path

import pytest

from running import (
    HARD,
    ON_CPU,
    TWO_RANKS,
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
ENDLESS = [slow(0.01), "trainer.max_steps=99999", "checkpoint.every_n_steps=99999"]
CHATTER = "trainer.callbacks.chatter={_target_: user_callbacks.Chatters}"


def wait_for_rows(folder, rows):
    log = folder / "metrics.csv"
    wait_for(lambda: log.exists() and log.read_text().count("\n") >= rows)


@exhaustive
@pytest.mark.parametrize(
    ("ranks", "kills"),
    [(1, 20), (2, 20)],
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
        with started(command(folder)) as process:
            wait_for_rows(folder, rows)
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
        from devicesafe.engine.training.records.checkpoints import write_checkpoint
        def save(state, file):
            file.write(b"half of it"); file.flush(); os.kill(os.getpid(), 9)
        torch.save = save
        write_checkpoint({}, pathlib.Path("run/checkpoints/last.ckpt"))"""
    run([python()[0], "-c", script], status=-signal.SIGKILL)
    assert "Continuing from step 5" in cli("train").out
    assert sorted(os.listdir("run/checkpoints")) == ["best.ckpt", "last.ckpt"]


@pytest.mark.parametrize(
    ("name", "status", "rank", "during"),
    [
        ("SIGTERM", 143, 1, "training"),
        pytest.param("SIGINT", 130, 1, "validation", marks=exhaustive),
        pytest.param("SIGTERM", 143, 0, "validation", marks=exhaustive),
        pytest.param("SIGINT", 130, 0, "training", marks=exhaustive),
    ],
)
def test_a_signal_to_one_rank_stops_all(cli, name, status, rank, during):
    command = ["train", *HARD, "micro_batch_size=4", *TWO_RANKS, fault(name, 12, rank, during)]
    error = cli(*command, status=status).err
    assert error == "Stopped and saved at step 12. Run the same command to continue.\n"
    assert checkpoint()["global_step"] == 12


@pytest.mark.parametrize(
    ("way", "send", "number", "status"),
    [
        pytest.param([ON_CPU], os.killpg, signal.SIGINT, 130, id="Ctrl-C"),
        pytest.param(
            TWO_RANKS, os.killpg, signal.SIGTERM, 143, id="every process", marks=exhaustive
        ),
        pytest.param(TWO_RANKS, os.kill, signal.SIGTERM, 143, id="the launcher", marks=exhaustive),
        pytest.param(
            TWO_RANKS, os.killpg, signal.SIGINT, 130, id="Ctrl-C on two", marks=exhaustive
        ),
        pytest.param(TWO_RANKS, os.kill, signal.SIGKILL, -9, id="orphaned ranks", marks=exhaustive),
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
    if way is not None:  # torchrun prints a traceback of its own
        assert "Traceback" not in error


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
    command = python("train", *TWO_RANKS, fault("hang", 3, rank=1), "trainer.timeout=8")
    assert "trainer.timeout=8 seconds" in run(command, status=1, timeout=120).stderr


@exhaustive
def test_a_rank_that_raises_keeps_its_traceback(cli):
    error = cli("train", *TWO_RANKS, fault("raise", 3, rank=1), status=1).err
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


@exhaustive
@pytest.mark.parametrize("way", [[ON_CPU], pytest.param(TWO_RANKS)], ids=["one", "two"])
def test_ctrl_c_saves_when_it_has_closed_the_pipe_too(way):
    with started(python("train", *ENDLESS, CHATTER, *way)) as process:
        process.stdout.readline()
        process.stdout.close()
        process.stderr.close()
        wait_for(lambda: Path("run/metrics.csv").read_text().count("\n") > 1)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    assert checkpoint()["global_step"] >= 10


@pytest.fixture
def with_a_terminal():
    """Undoes `nohup`, under which the tests themselves may run."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def test_a_lost_terminal_saves(cli, with_a_terminal):
    assert "saved at step 8" in cli("train", fault("SIGHUP", 8), status=129).err
    assert checkpoint()["global_step"] == 8


@pytest.mark.parametrize(
    ("way", "seconds"),
    [
        ([ON_CPU], 1),
        *(
            pytest.param(way, seconds, marks=exhaustive)
            for way in ([], TWO_RANKS)
            for seconds in (0.3, 2, 3, 4.5, 6)
        ),
    ],
)
def test_ctrl_c_during_start_up_prints_no_traceback(way, seconds):
    with started(python("train", *ENDLESS, *way)) as process:
        time.sleep(seconds)
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in finish(process, 130, timeout=60).stderr
