import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}


def pytest_configure():
    """Every system starts processes as macOS and Windows do. spawning.py covers the commands."""
    multiprocessing.set_start_method("spawn", force=True)


@pytest.fixture(autouse=True)
def in_project(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # for ranks, which share the cores
    if sys.platform in LOOPBACK_INTERFACES:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACES[sys.platform])


@pytest.fixture
def train(tmp_path):
    """Runs the real command, under torchrun if `ranks` is given, and returns last.ckpt."""

    def run(name, *arguments, ranks=None, status=0):
        command = [sys.executable, "-m"]
        if ranks:
            command += ["torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
            command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m"]
            if torch.cuda.device_count() < ranks:
                arguments += ("trainer.accelerator=cpu",)
        command += ["tests.spawning", "train", *arguments, f"run_dir={tmp_path / name}"]
        env = os.environ | {"PYTHONIOENCODING": "utf-8"}
        done = subprocess.run(command, capture_output=True, encoding="utf-8", env=env, timeout=600)
        assert done.returncode == status, done.stdout + done.stderr
        print(done.stderr, file=sys.stderr)
        return torch.load(tmp_path / name / "checkpoints/last.ckpt", "cpu", weights_only=True)

    return run
