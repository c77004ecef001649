"""`GradientLoss` without convolutions, for any number of channels."""

from typing import Any

import torch
from torch import Tensor, nn

from .gradient import require_same_shape

BLOCK = 2**18  # pixels whose temporaries stay in a CPU's cache
_graph_is_retained = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


class FusedGradientLoss(nn.Module):
    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        require_same_shape(prediction, target)
        dtype = torch.promote_types(prediction.dtype, target.dtype)
        wide = torch.promote_types(dtype, torch.float32)  # in 16 bits the sum would overflow
        return _Fused.apply(*(z.to(wide).contiguous() for z in (prediction, target))).to(dtype)


class _Fused(torch.autograd.Function):
    """The gradient is a sum of signs. Forward finishes it, and keeps nothing else."""

    @staticmethod
    def forward(ctx: Any, prediction: Tensor, target: Tensor) -> Tensor:
        total, gradient = _sum_and_gradient(prediction, target)
        # The loss is symmetric, so swapping the two gives the target's gradient.
        other = _sum_and_gradient(target, prediction)[1] if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(gradient, other)
        return total / prediction.numel()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Fresh memory costs a third of the time, so reuse ours unless backward may run again.
        again = torch.compiler.is_compiling() or _graph_is_retained()
        scale = Tensor.mul if again else Tensor.mul_
        return tuple(g if g is None else scale(g, grad / g.numel()) for g in ctx.saved_tensors)


def _sum_and_gradient(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Works on flat memory, where a pixel's neighbours are 1 and `width` further on."""
    height, width = ours.shape[2:]
    in_blocks = ours.is_cpu and not torch.compiler.is_compiling()
    size = max(BLOCK // (height * width), 1) * height * width if in_blocks else ours.numel()
    total, gradient = ours.new_zeros(()), torch.empty_like(ours)
    scratch = ours.new_empty(3, min(size, ours.numel()))
    for a, b, grad in zip(*(z.view(-1).split(size) for z in (ours, theirs, gradient)), strict=True):
        step, true_step, signs = (row[: len(a)] for row in scratch)
        grad.zero_()
        for shift, line in ((1, width), (width, height)):
            _difference(a, shift, line, out=step)
            _difference(b, shift, line, out=true_step)
            torch.sign(step, out=signs)
            error = true_step.abs_().addcmul_(step, signs, value=-1)
            error_signs = torch.sign(error, out=step)
            total += error.dot(error_signs)
            grad.addcmul_(signs, error_signs, value=-1)
            signs.view(-1, line, shift)[:, -1] = 0  # beyond the edge there is no pixel
            grad[shift:].addcmul_(signs[:-shift], error_signs[:-shift])
    return total, gradient


def _difference(z: Tensor, shift: int, line: int, out: Tensor) -> None:
    """Each pixel minus its neighbour, which is zero at the end of each line."""
    torch.sub(z[:-shift], z[shift:], out=out[:-shift])
    out.view(-1, line, shift)[:, -1] = z.view(-1, line, shift)[:, -1]
