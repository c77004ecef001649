"""The image gradient loss of Mathieu, Couprie and LeCun (2016), without convolutions.

The default denoise and frames configs use it. Safe to delete if none of your configs does.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .shapes import require_same_shape

BLOCK = 2**19  # pixels whose temporaries stay in a CPU's cache


class FusedGradientLoss(nn.Module):
    """Compares the strength of edges. Signs are lost, so use it beside an intensity term."""

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        require_same_shape(prediction, target)
        dtype = torch.promote_types(prediction.dtype, target.dtype)
        wide = torch.promote_types(dtype, torch.float32)  # in 16 bits the sum would overflow
        prediction, target = prediction.to(wide).contiguous(), target.to(wide).contiguous()
        if torch.compiler.is_compiling():  # the compiler does its own fusing
            return _formula(prediction, target).to(dtype)
        return _Fused.apply(prediction, target).to(dtype)


def _formula(prediction: Tensor, target: Tensor) -> Tensor:
    """What the loss computes. The rest of this file is a faster way to the same result."""
    dx, dy = _edges(prediction)
    true_dx, true_dy = _edges(target)
    return ((dx - true_dx).abs() + (dy - true_dy).abs()).mean()


def _edges(images: Tensor) -> tuple[Tensor, Tensor]:
    right, below = F.pad(images[..., 1:], (0, 1)), F.pad(images[..., 1:, :], (0, 0, 0, 1))
    return (right - images).abs(), (below - images).abs()


class _Fused(torch.autograd.Function):
    """A pixel's gradient is a sum of four signs. Forward computes it, and saves it as int8."""

    @staticmethod
    def forward(ctx: Any, prediction: Tensor, target: Tensor) -> Tensor:
        total, prediction_signs = _sum_and_gradient(prediction, target)
        # The loss is symmetric, so swapping the two gives the target's gradient.
        target_signs = _sum_and_gradient(target, prediction)[1] if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(prediction_signs, target_signs)
        return total / prediction.numel()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            None if signs is None else signs.to(grad.dtype).mul_(grad / signs.numel())
            for signs in ctx.saved_tensors
        )


def _sum_and_gradient(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Works on flat memory, where a pixel's neighbours are 1 and `width` further on."""
    height, width = prediction.shape[2:]
    size = prediction.numel()
    if prediction.is_cpu:  # a block holds whole channels
        size = min(size, max(BLOCK // (height * width), 1) * height * width)
    total, gradient = prediction.new_zeros(()), torch.zeros_like(prediction, dtype=torch.int8)
    scratch = prediction.new_empty(3, size)
    blocks = [tensor.view(-1).split(size) for tensor in (prediction, target, gradient)]
    for pixels, true_pixels, grad in zip(*blocks, strict=True):
        edge, true_edge, spare = scratch[:, : len(pixels)]
        for shift, length in ((1, width), (width, height)):  # along rows, then along columns
            _difference(pixels, shift, length, out=edge)
            _difference(true_pixels, shift, length, out=true_edge)
            error = true_edge.abs_().sub_(torch.abs(edge, out=spare))
            sign = edge.mul_(error).sign_().to(torch.int8)
            total += error.abs_().sum()
            grad -= sign
            sign.view(-1, length, shift)[:, -1].zero_()  # the last pixel has no neighbour
            grad[shift:].add_(sign[:-shift])
    return total, gradient


def _difference(pixels: Tensor, shift: int, length: int, out: Tensor) -> None:
    """Each pixel minus its neighbour. Beyond the end of a row or column, that counts as zero."""
    torch.sub(pixels[:-shift], pixels[shift:], out=out[:-shift])
    out.view(-1, length, shift)[:, -1] = pixels.view(-1, length, shift)[:, -1]
