"""Forward and backward of each loss: on one CPU thread, and on a GPU if there is one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from demo.losses import FusedGradientLoss, SegmentationLoss

from . import forum
from .timing import Row, ratio, seconds, take_turns


def run() -> Iterator[Row]:
    torch.set_num_threads(1)
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        yield from _gradient(device, (8, 3, 256, 256), "")
        yield from _gradient(device, (16, 3, 64, 64), "3x")
        yield _segmentation(device)


def _gradient(device: str, shape: tuple[int, ...], target: str) -> Iterator[Row]:
    pair = torch.rand(shape, device=device, requires_grad=True), torch.rand(shape, device=device)
    torch.testing.assert_close(FusedGradientLoss()(*pair), forum.gradient_loss(*pair))
    losses = {
        "post": forum.gradient_loss,
        "`FusedGradientLoss`": FusedGradientLoss(),
        "`FusedGradientLoss`, compiled": torch.compile(FusedGradientLoss(), dynamic=False),
        "`F.l1_loss`, the floor": F.l1_loss,
    }
    size = "x".join(map(str, shape))
    for name, speedup in _speedups(losses, pair, pair[:1]).items():
        goal = target if name == "`FusedGradientLoss`" else ""
        yield Row(f"{name}, {size}, {device}", "the post's form", f"{speedup:.1f}x", goal)
    share = _kept(FusedGradientLoss(), pair) / _kept(forum.gradient_loss, pair)
    yield Row(f"Its memory for backward, {size}", "the post's form", f"{share:.2f}", "0.33")


def _segmentation(device: str) -> Row:
    shapes = (8, 5, 128, 128), (8, 4, 128, 128), (8, 4)
    prediction = tuple(torch.randn(s, device=device, requires_grad=True) for s in shapes)
    mask = torch.randint(5, (8, 128, 128), device=device)
    pair = prediction, (mask, *(torch.rand(s, device=device) for s in shapes[1:]))
    torch.testing.assert_close(SegmentationLoss()(*pair), forum.segmentation_loss(*pair))
    losses = {"post": forum.segmentation_loss, "ours": SegmentationLoss()}
    speedup = _speedups(losses, pair, prediction)["ours"]
    name = f"`SegmentationLoss`, 8x5x128x128, {device}"
    return Row(name, "the post's loop", f"{speedup:.1f}x", "faster")


def _speedups(losses: dict[str, Any], pair: tuple, leaves: tuple) -> dict[str, float]:
    def step(loss: Callable) -> None:
        torch.autograd.grad(loss(*pair), leaves)
        if leaves[0].is_cuda:
            torch.cuda.synchronize()

    contenders: dict[str, Any] = {k: partial(seconds, step, loss) for k, loss in losses.items()}
    take_turns(contenders, 3)  # compiles, and warms up
    times = take_turns(contenders, 31)
    return {name: ratio(times["post"], times[name]) for name in losses if name != "post"}


def _kept(loss: Callable, pair: tuple) -> int:
    storages = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss(*pair)
    return sum(storages.values())
