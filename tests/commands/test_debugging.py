"""Debugging a run: small runs, profiles, early errors, breakpoints and the progress bar."""

import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rendering import own_config, project
from running import LAST, ON_CPU, assert_same_weights, kill_tree, logged, python, summary

SHORT = "trainer.max_steps=3"


def test_a_few_validation_batches(cli):
    few = ["train", SHORT, "data.val.count=50", "trainer.limit_val_batches=2"]
    cli(*few)
    assert summary()["val"]["samples"] == 16
    cli(*few, "--virtual-gpus=2", "trainer.strategy=dp", "run_dir=two")
    assert summary("two")["val"] == pytest.approx(summary()["val"], rel=1e-5)
    assert json.loads(cli("evaluate", LAST, "--json").out)["samples"] == 50


def test_overfitting_one_batch(cli):
    settings = ["model._target_=mine.Net", "optimizer={_target_: torch.optim.Adam, lr: 0.05}"]
    settings += ["data.train.jitter=1", "batch_size=4", "trainer.max_steps=150"]
    cli("train", *settings, "trainer.overfit_batches=1")
    assert summary()["val"] == pytest.approx({"samples": 4, "loss": 0}, abs=1e-4)
    assert float(logged()[-1]["train/loss"]) < 1e-4
    assert json.loads(cli("evaluate", LAST, "--json").out)["samples"] == 7


@pytest.mark.parametrize(("steps", "profiled"), [(9, 3), (2, 2)])
def test_a_profile_of_a_few_steps(cli, steps, profiled):
    cli("train", "trainer.profile_steps=3", f"trainer.max_steps={steps}", ON_CPU)
    assert "Self CPU time total" in Path("run/profile.txt").read_text()
    trace = json.loads(Path("run/profile.json").read_text())
    names = [event["name"] for event in trace["traceEvents"]]
    assert names.count("Optimizer.step#SGD.step") == profiled


def test_a_broken_metric_shows_before_the_first_step(cli):
    wrong = "metrics.a={_target_: torchmetrics.Accuracy, task: multilabel, num_labels: 3}"
    assert "metrics.a cannot score the validation data" in cli("train", wrong, status=2).err
    with pytest.raises(ZeroDivisionError):
        cli("train", "metrics.mine._target_=mistakes.BrokenMetric")
    r2 = ["train", SHORT, "metrics.r2._target_=torchmetrics.R2Score", "val_batch_size=1"]
    assert "at least two samples" in cli(*r2, "data.val.count=1", status=2).err
    assert not Path("run").exists()
    cli(*r2)


def test_trying_the_metrics_first_does_not_change_the_weights(cli):
    command = [
        "train",
        SHORT,
        "model._target_=split_dependent.Anneals",
        "metrics._target_=torch.nn.L1Loss",
    ]
    cli(*command)
    cli(*command, "trainer.num_sanity_val_steps=0", "run_dir=untested")
    assert_same_weights("run", "untested")


def test_a_damaged_validation_file_shows_before_the_first_step(cli):
    shutil.copytree(project("denoise") / "samples/val", "val")
    Path("val/z.png").write_text("not an image")
    printed = cli("train", *own_config("denoise"), "data.val.root=val", "run_dir=run", status=2)
    assert "z.png" in printed.err
    assert "Training" not in printed.out


def test_a_breakpoint_before_a_fault_in_a_constructor(cli, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(True))
    with pytest.raises(ZeroDivisionError):
        cli("train", "model._target_=mistakes.pauses_and_fails")
    assert stops == [True]


def test_a_breakpoint_stops_only_the_run_itself(cli, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(Path("run").exists()))
    cli("train", SHORT, "model._target_=unusual.Pauses", "metrics._target_=torch.nn.L1Loss")
    assert stops == [True] * 4


@pytest.mark.exhaustive
@pytest.mark.usefixtures("workdir")
def test_the_bar_moves_in_validation_and_gives_way_to_the_debugger():
    def read_until(text):
        output = b""
        while text.encode() not in output:
            assert select.select([terminal], [], [], 120)[0], output
            output += os.read(terminal, 65536)
        return output.decode()

    terminal, device = pty.openpty()
    long = "trainer.callbacks.long={_target_: mine.LongValidation, seconds: 0.15}"
    settings = ["model._target_=unusual.Pauses", "trainer.max_steps=1", "val_batch_size=2", long]
    env = os.environ | {"TERM": "xterm", "TTY_INTERACTIVE": "1", "PYTHONBREAKPOINT": ""}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], device)
    with subprocess.Popen(python("train", *settings), env=env, **streams) as process:
        try:
            before = read_until("(Pdb) ")
            assert re.findall(r"\x1b\[\?25(.)", before) == ["l", "h"]  # hid and showed the cursor
            assert not select.select([terminal], [], [], 0.5)[0]  # and nothing draws over it
            os.write(terminal, b"import sys; sys.breakpointhook = int; print(x.shape)\ncontinue\n")
            after = read_until("Finished")
        finally:
            kill_tree(process)
            os.close(terminal)
            os.close(device)
    assert "torch.Size([8, 4])" in after
    assert {"2", "3", "4"} <= set(re.findall(r"validating (\d)/4", after))
