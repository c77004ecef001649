"""Starts real commands, and reads what they leave."""

import contextlib
import csv
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

# What makes exact resuming hard: dropout, augmentation, optimizer state and a schedule.
HARD = [
    "model={_target_: mine.Net, dropout: 0.2}",
    "optimizer={_target_: torch.optim.Adam, lr: 0.01}",
    "scheduler={_target_: torch.optim.lr_scheduler.StepLR, step_size: 7, gamma: 0.5}",
    "data.train.jitter=0.1",
    "trainer.val_check_interval=6",
    "trainer.log_every_n_steps=1",
]
ON_CPU = "trainer.accelerator=cpu"
TWO_RANKS = [ON_CPU, "trainer.devices=2"]
LAST = "run/checkpoints/last.ckpt"


def python(*arguments, package="demo"):
    return [sys.executable, "-m", package, *map(str, arguments)]


def torchrun(ranks, *arguments, options=(), port=0, package="demo"):
    launcher = ["torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    launcher += [f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1", *options]
    return [sys.executable, "-m", *launcher, "-m", package, *map(str, arguments), ON_CPU]


def imports_of(*arguments, status=0):
    """Runs the command, and returns Python's list of all that it imported."""
    executable, *command = python(*arguments)
    return run([executable, "-X", "importtime", *command], status).stderr


def target(key, name, arguments=""):
    """The override that sets `key` to a block."""
    return f"{key}={{_target_: {name}, {arguments}}}"


def fault(action, step, rank=0, during="training"):
    """The override that adds `mine.Fault`: a signal's name, nan, hang or raise, at one step."""
    block = f"_target_: mine.Fault, action: {action}, step: {step}, rank: {rank}, during: {during}"
    return f"trainer.callbacks.fault={{{block}}}"


def slow(seconds=0.05):
    """The override that slows each step, and touches the file `training` once it has begun."""
    return f"trainer.callbacks.slow={{_target_: mine.Slow, seconds: {seconds}}}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def started(command, **options):
    """Runs the command in the background, and kills what is left of it after the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            kill_tree(process)


def kill_tree(process):
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for member in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def finish(process, status=0, timeout=300):
    """Waits for the process, checks its exit status, and returns its output."""
    out, err = process.communicate(timeout=timeout)
    assert process.returncode == status, out + err
    return subprocess.CompletedProcess(process.args, status, out, err)


def run(command, status=0, timeout=300, **options):
    with started(command, **options) as process:
        return finish(process, status, timeout)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def checkpoint(folder="run", name="last"):
    return torch.load(Path(folder, "checkpoints", f"{name}.ckpt"), "cpu", weights_only=True)


def model_weights(folder="run"):
    """The network's own state dict, from last.ckpt."""
    return {
        key.removeprefix("model."): value for key, value in checkpoint(folder)["state_dict"].items()
    }


def summary(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())


def logged(folder="run"):
    """metrics.csv without its timings."""
    with Path(folder, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    timings = ("samples_per_second", "data_wait_share")
    return [{key: value for key, value in row.items() if key not in timings} for row in rows]


def assert_same_weights(ours, theirs, within=0.0, name="last"):
    first, second = checkpoint(ours, name), checkpoint(theirs, name)
    assert first["global_step"] == second["global_step"]
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=within)


def train_many(ranks, runs):
    """Trains each list of settings in turn, in one launch of the ranks. A stop is no failure."""
    return run(torchrun(ranks, json.dumps(runs), package="train_many"), timeout=900)
