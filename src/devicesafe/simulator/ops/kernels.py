"""CPU versions of kernels that only CUDA has. Most belong to SyncBatchNorm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import fused_attention


def _reduced_dims(x: Tensor) -> list[int]:
    """Every dimension but the channels."""
    return [0, *range(2, x.dim())]


def _broadcastable(x: Tensor, *per_channel: Tensor) -> list[Tensor]:
    """Reshapes per-channel values, so that they broadcast against `x`."""
    return [values.view(-1, *[1] * (x.dim() - 2)) for values in per_channel]


def _stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    precise = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(precise, _reduced_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _merge_stats(
    x: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, value in (running_mean, mean), (running_variance, variance * total / (total - 1)):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor, eps: float
) -> Tensor:
    scale = scale if weight is None else scale * weight
    mean, scale, bias = _broadcastable(
        x, mean, scale, torch.zeros_like(mean) if bias is None else bias
    )
    return ((x - mean) * scale + bias).to(x.dtype)


def _reduce_gradient(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, *_: object) -> tuple:
    total = gradient.to(mean.dtype).sum(_reduced_dims(x))
    centred = (gradient * (x - _broadcastable(x, mean)[0])).sum(_reduced_dims(x))
    return total, centred, centred * scale, total.clone()


def _input_gradient(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    gain = scale if weight is None else scale * weight
    count = counts.sum()
    mean, gain, offset, slope = _broadcastable(
        x, mean, gain, total / count, centred * scale**2 / count
    )
    return ((gradient - offset - (x - mean) * slope) * gain).to(x.dtype)


def _nansum(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """nansum that also accepts complex numbers, as CUDA's does."""
    total = torch.ops.aten.sum.IntList_out if "out" in kwargs else torch.ops.aten.sum.dim_IntList
    return total(x.masked_fill(x.isnan(), 0), *args or [None], **kwargs)


KERNELS: dict[str, Callable] = {
    **fused_attention.KERNELS,
    "nansum": _nansum,
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _merge_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _reduce_gradient,
    "batch_norm_backward_elemt": _input_gradient,
}
