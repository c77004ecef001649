"""Samples per second of the denoising task, under `train` and in a plain loop."""

import csv
import os
import statistics
import tempfile

import torch

from .timing import python

WARM_UP, STEPS = 10, 50
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def devices(gpus_needed: int) -> list[str]:
    return ["cpu", "cuda"] if torch.cuda.device_count() >= gpus_needed else ["cpu"]


def of_train(device: str, *settings: str, steps: int = STEPS, ddp: bool = False) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings += (f"run_dir={folder}", f"trainer.devices={2 if ddp else 1}")
        settings += (f"trainer.max_steps={steps}", f"trainer.log_every_n_steps={WARM_UP}")
        _launch(device, ddp, "demo", "train", *settings)
        with open(f"{folder}/metrics.csv") as file:
            speeds = [float(row["samples_per_second"]) for row in csv.DictReader(file)]
    return statistics.harmonic_mean(speeds[1:])  # the first row is the warm-up


def of_plain_loop(
    device: str,
    parts: str,
    root: str = "samples/train",
    warm_up: int = WARM_UP,
    steps: int = STEPS,
    ddp: bool = False,
) -> float:
    output = _launch(device, ddp, "benchmarks.plain_loop", parts, root, str(warm_up), str(steps))
    return float(output.partition("samples/s")[2].split()[0])


def _launch(device: str, ddp: bool, *command: str) -> str:
    env = dict(os.environ)
    if device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    if ddp:
        env["OMP_NUM_THREADS"] = "1"
    return python(*(TORCHRUN if ddp else []), "-m", *command, env=env)
