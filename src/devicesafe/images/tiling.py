"""Runs a network on a large image in overlapping tiles, so that its activations fit in memory.

Each tile includes a margin of its surroundings, which is cut off its output. Where the margin
exceeds the network's receptive radius, that gives the whole image's output, up to rounding.
Neighbouring tiles are compared along their seam. If they disagree, as they do after GroupNorm or
attention is added, the image is run whole, with a warning.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ..failures import warn_once

TILE_SIZE = 256  # without the margins
LARGEST_WHOLE_IMAGE = 1024 * 1024  # in pixels


class CannotTile(Exception):
    """Tiles would not give the whole image's output."""


def tiled(average_last: bool = False) -> Callable[[Callable], Callable]:
    """Decorates a module's method that maps images [..., H, W] to one or more maps [..., H, W].

    It tiles only in eval mode without gradients, and only if a submodule has a `tile_margin`.
    With `average_last`, the last of several maps is replaced by its mean over the pixels.
    """

    def decorate(method: Callable) -> Callable:
        @functools.wraps(method)
        def run(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
            inputs = [*args, *kwargs.values()]
            if _wants_tiles(network, inputs):
                try:
                    return _run_in_tiles(network, method, inputs[0], average_last)
                except CannotTile as reason:
                    name = type(network).__name__
                    text = f"{name} runs large images whole, which takes more memory: {reason}."
                    warn_once(text, text)
            output = method(network, *args, **kwargs)
            return (*output[:-1], output[-1].mean((-2, -1))) if average_last else output

        return run

    return decorate


def _wants_tiles(network: nn.Module, inputs: list[Any]) -> bool:
    if network.training or torch.is_grad_enabled():
        return False
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # one graph must fit all sizes
        return False
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor) or inputs[0].dim() < 3:
        return False
    height, width = inputs[0].shape[-2:]
    return height * width > LARGEST_WHOLE_IMAGE and _margin(network) > 0


def _margin(network: nn.Module) -> int:
    """The margins of U-Nets in a row add up."""
    return sum(getattr(module, "tile_margin", 0) for module in network.modules())


class Span(NamedTuple):
    """A tile's extent along one axis."""

    read: slice  # of the image: the tile with its margins
    keep: slice  # of the tile's output: what is left without the margins
    write: slice  # of the image: where that belongs


def _spans(length: int, margin: int) -> list[Span]:
    size = max(TILE_SIZE, 4 * margin)
    spans = []
    for start in range(0, length, size):
        stop = min(start + size, length)
        read = slice(max(start - margin, 0), min(stop + margin, length))
        keep = slice(start - read.start, stop - read.start)
        spans.append(Span(read, keep, slice(start, stop)))
    return spans


@torch.compiler.disable
def _run_in_tiles(network: nn.Module, method: Callable, images: Tensor, average_last: bool) -> Any:
    if any(isinstance(part, FSDPModule) for part in network.modules() if part is not network):
        # Each call would all-gather, and ranks with different numbers of tiles would hang.
        raise CannotTile("FSDP shards its layers one by one")
    height, width = images.shape[-2:]
    margin = _margin(network)
    maps: list[Tensor] = []
    pixel_sum: Any = 0
    for rows, columns in itertools.product(_spans(height, margin), _spans(width, margin)):
        tile = images[..., rows.read, columns.read].clone()  # the method may write to its input
        output = method(network, tile)
        tile_maps = _as_maps(output, tile)
        if average_last:
            kept = tile_maps.pop()[..., rows.keep, columns.keep]
            pixel_sum += kept.sum((-2, -1), dtype=torch.promote_types(kept.dtype, torch.float32))
        if not maps:
            maps = [part.new_empty(*part.shape[:-2], height, width) for part in tile_maps]
        for whole, part in zip(maps, tile_maps, strict=True):
            _check_seams(whole, part, rows, columns)
            whole[..., rows.write, columns.write] = part[..., rows.keep, columns.keep]
    if average_last:
        maps.append((pixel_sum / (height * width)).to(kept.dtype))
    return maps[0] if isinstance(output, Tensor) else tuple(maps)


def _as_maps(output: Any, tile: Tensor) -> list[Tensor]:
    parts = list(output) if type(output) is tuple else [output]
    for part in parts:
        is_float = isinstance(part, Tensor) and part.is_floating_point()
        if not is_float or part.shape[-2:] != tile.shape[-2:]:
            raise CannotTile(
                "its output is not a float map of the image's size, or a tuple of such"
            )
    return parts


def _check_seams(whole: Tensor, part: Tensor, rows: Span, columns: Span) -> None:
    """Compares the row above the tile and the column to its left with what earlier tiles wrote."""
    seams = []
    if rows.write.start > 0:
        written = whole[..., rows.write.start - 1, columns.write]
        seams.append((written, part[..., rows.keep.start - 1, columns.keep]))
    if columns.write.start > 0:
        written = whole[..., rows.write, columns.write.start - 1]
        seams.append((written, part[..., rows.keep, columns.keep.start - 1]))
    for written, computed in seams:
        tolerance = _rounding_error(part) * written.abs().max().clamp(min=1)
        if (written - computed).abs().max() > tolerance:
            raise CannotTile(
                "its tiles disagree where they overlap. After enlarging kernels, raise "
                "the U-Net's tile_margin. Layers that see the whole image, such as GroupNorm and "
                "attention, cannot be tiled: remove @tiled to silence this"
            )


def _rounding_error(output: Tensor) -> float:
    """How far two kernels may differ, relative to the largest value."""
    device = output.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else output.dtype
    floor = 1e-4 if output.is_cpu else 1e-3  # GPUs run float32 convolutions in TF32
    return max(2 * torch.finfo(dtype).eps, floor)
