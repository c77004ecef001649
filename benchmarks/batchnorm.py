"""What it costs that BatchNorm normalises over all devices: a ResNet on two CPU ranks."""

import tempfile
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from .timing import Row, python, ratio, take_turns

SETTINGS = [
    "batch_size=32",
    "data.train={_target_: benchmarks.batchnorm.images}",
    "data.val={_target_: benchmarks.batchnorm.images}",
    "model={_target_: benchmarks.batchnorm.resnet20}",
    "loss={_target_: torch.nn.CrossEntropyLoss}",
    "metrics=null",
    "trainer.callbacks={_target_: benchmarks.tiny_model.Timing}",
    "trainer.max_steps=200",
    "trainer.val_check_interval=200",
    "checkpoint.every_n_steps=200",
    "trainer.accelerator=cpu",
    "trainer.devices=2",
]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(_layer(width, width), nn.ReLU(), _layer(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.layers(x)).relu()


def resnet20() -> nn.Module:
    """As for CIFAR: three stages of three blocks. It has 21 BatchNorm layers."""
    layers: list[nn.Module] = []
    for before, width, stride in ((3, 16, 1), (16, 32, 2), (32, 64, 2)):
        layers += [_layer(before, width, stride), nn.ReLU(), *(Block(width) for _ in range(3))]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def images() -> TensorDataset:
    return TensorDataset(torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))


def run() -> Iterator[Row]:
    times = take_turns({flag: partial(_milliseconds, flag) for flag in ("true", "false")}, rounds=3)
    speed = f"{ratio(times['false'], times['true']):.2f}x"
    yield Row("A ResNet on two CPU ranks, samples/s", "`trainer.sync_batchnorm=false`", speed)


def _layer(before: int, after: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after))


def _milliseconds(synchronised: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = [*SETTINGS, f"trainer.sync_batchnorm={synchronised}", f"run_dir={folder}"]
        return float(python("-m", "demo", "train", *settings).partition("ms/step")[2].split()[0])
