"""`GradientLoss` without convolutions, for any number of channels."""

from typing import Any

import torch
from torch import Tensor, nn

from .gradient import require_same_shape


class FusedGradientLoss(nn.Module):
    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        require_same_shape(prediction, target)
        dtype = torch.promote_types(prediction.dtype, target.dtype)
        return _Fused.apply(prediction.to(dtype).contiguous(), target.to(dtype).contiguous())


class _Fused(torch.autograd.Function):
    """The gradient is a sum of signs. Forward finishes it, and keeps nothing else."""

    @staticmethod
    def forward(ctx: Any, prediction: Tensor, target: Tensor) -> Tensor:
        pair = prediction, target
        needed = ctx.needs_input_grad
        grads = [
            torch.zeros_like(z) if need else None for z, need in zip(pair, needed, strict=True)
        ]
        # Fresh memory costs more than the arithmetic, so both directions share these.
        ours, theirs, error = (torch.empty_like(prediction) for _ in range(3))
        # In 16 bits the sum would overflow.
        total = prediction.new_zeros((), dtype=torch.promote_types(prediction.dtype, torch.float32))
        for dim in (-1, -2):
            _difference(prediction, dim, out=ours)
            _difference(target, dim, out=theirs)
            if grads[1] is None:
                torch.abs(ours, out=error).sub_(theirs.abs_())
            else:
                torch.abs(ours, out=error).sub_(theirs.abs())
                _spread(theirs.sign_().mul_(error.sign()).neg_(), dim, into=grads[1])
            if grads[0] is not None:
                _spread(ours.sign_().mul_(torch.sign(error, out=theirs)), dim, into=grads[0])
            total += error.abs_().sum(dtype=total.dtype)
        ctx.save_for_backward(*grads)
        return (total / prediction.numel()).to(prediction.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(g if g is None else g * (grad / g.numel()) for g in ctx.saved_tensors)


def _difference(z: Tensor, dim: int, out: Tensor) -> None:
    """Each pixel's next neighbour minus itself, with zeros beyond the edge."""
    n = z.size(dim) - 1
    torch.sub(z.narrow(dim, 1, n), z.narrow(dim, 0, n), out=out.narrow(dim, 0, n))
    torch.neg(z.narrow(dim, n, 1), out=out.narrow(dim, n, 1))


def _spread(signs: Tensor, dim: int, into: Tensor) -> None:
    """The transpose of `_difference`."""
    n = signs.size(dim) - 1
    into.sub_(signs).narrow(dim, 1, n).add_(signs.narrow(dim, 0, n))
