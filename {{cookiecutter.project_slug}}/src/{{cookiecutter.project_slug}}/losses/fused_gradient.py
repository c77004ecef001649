"""`GradientLoss` without convolutions, for any number of channels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .gradient import require_same_shape

BLOCK = 2**19  # pixels whose temporaries stay in a CPU's cache


class FusedGradientLoss(nn.Module):
    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        require_same_shape(prediction, target)
        dtype = torch.promote_types(prediction.dtype, target.dtype)
        wide = torch.promote_types(dtype, torch.float32)  # in 16 bits the sum would overflow
        function = _for_the_compiler if torch.compiler.is_compiling() else _Fused.apply
        return function(*(z.to(wide).contiguous() for z in (prediction, target))).to(dtype)


def _for_the_compiler(prediction: Tensor, target: Tensor) -> Tensor:
    """It fuses the plain formula better than it would the code below."""
    dx, true_dx = ((F.pad(z[..., 1:], (0, 1)) - z).abs() for z in (prediction, target))
    dy, true_dy = ((F.pad(z[..., 1:, :], (0, 0, 0, 1)) - z).abs() for z in (prediction, target))
    return ((dx - true_dx).abs() + (dy - true_dy).abs()).mean()


class _Fused(torch.autograd.Function):
    """The gradient is a sum of four signs. Forward finishes it, and keeps one byte a pixel."""

    @staticmethod
    def forward(ctx: Any, prediction: Tensor, target: Tensor) -> Tensor:
        total, gradient = _sum_and_gradient(prediction, target)
        # The loss is symmetric, so swapping the two gives the target's gradient.
        other = _sum_and_gradient(target, prediction)[1] if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(gradient, other)
        return total / prediction.numel()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return tuple(g if g is None else g.to(grad.dtype).mul_(grad / g.numel()) for g in saved)


def _sum_and_gradient(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Works on flat memory, where a pixel's neighbours are 1 and `width` further on."""
    height, width = ours.shape[2:]
    size = max(BLOCK // (height * width), 1) * height * width if ours.is_cpu else ours.numel()
    total, gradient = ours.new_zeros(()), torch.zeros_like(ours, dtype=torch.int8)
    scratch = ours.new_empty(3, min(size, ours.numel()))
    for a, b, grad in zip(*(z.view(-1).split(size) for z in (ours, theirs, gradient)), strict=True):
        step, true_step, spare = scratch[:, : len(a)]
        for shift, line in ((1, width), (width, height)):
            _difference(a, shift, line, out=step)
            _difference(b, shift, line, out=true_step)
            error = true_step.abs_().sub_(torch.abs(step, out=spare))
            pull = step.mul_(error).sign_().to(torch.int8)
            total += error.abs_().sum()
            grad -= pull
            pull.view(-1, line, shift)[:, -1].zero_()  # beyond the edge there is no pixel
            grad[shift:].add_(pull[:-shift])
    return total, gradient


def _difference(z: Tensor, shift: int, line: int, out: Tensor) -> None:
    """Each pixel minus its neighbour, which is zero at the end of each line."""
    torch.sub(z[:-shift], z[shift:], out=out[:-shift])
    out.view(-1, line, shift)[:, -1] = z.view(-1, line, shift)[:, -1]
