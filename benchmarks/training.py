"""Samples per second of the default denoising run, after ten steps of warm-up."""

import csv
import os
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial

import torch

from .timing import Row, python, ratio, take_turns

STEPS = 50
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run() -> Iterator[Row]:
    gpus = torch.cuda.device_count()
    for device, visible in [("cpu", {"CUDA_VISIBLE_DEVICES": ""})] + [("cuda", {})] * (gpus > 0):
        env = os.environ | visible
        alone = {"ours": partial(_ours, [], env)}
        alone |= {name: partial(_plain, [], env, name[6:]) for name in ("plain post", "plain ours")}
        speeds = take_turns(dict(alone), 5)
        for name, against, target in (
            ("plain post", "a plain loop, default layout, the post's loss", "1.5x"),
            ("plain ours", "that loop with our layout and loss", "0.95x"),
        ):
            speedup = ratio(speeds["ours"], speeds[name])
            yield Row(f"Default training, {device}", against, f"{speedup:.2f}x", target)
        if device == "cpu" or gpus > 1:
            yield _scaling(device, env | {"OMP_NUM_THREADS": "1"})


def _scaling(device: str, env: dict[str, str]) -> Row:
    speeds = take_turns(
        {
            "one": partial(_ours, [], env),
            "two": partial(_ours, TORCHRUN, env),
            "plain one": partial(_plain, [], env, "ours"),
            "plain two": partial(_plain, TORCHRUN, env, "ours"),
        },
        rounds=7,
    )
    ours, plain = (ratio(speeds[f"{who}two"], speeds[f"{who}one"]) for who in ("", "plain "))
    result = f"{ours:.2f}x (plain DDP {plain:.2f}x)"
    return Row(
        f"Two DDP ranks, {device}", "one rank, one thread each", result, "1.7x, or 95% of plain"
    )


def _ours(launcher: list[str], env: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run_dir={folder}", f"trainer.max_steps={STEPS}"]
        settings += [f"trainer.devices={2 if launcher else 1}"]
        python(*launcher, "-m", "demo", "train", *settings, env=env)
        with open(f"{folder}/metrics.csv") as file:
            speeds = [float(row["samples_per_second"]) for row in csv.DictReader(file)]
    return statistics.harmonic_mean(speeds[1:])


def _plain(launcher: list[str], env: dict[str, str], style: str) -> float:
    out = python(*launcher, "-m", "benchmarks.plain_loop", style, str(STEPS), env=env)
    return float(out.partition("samples/s")[2].split()[0])
