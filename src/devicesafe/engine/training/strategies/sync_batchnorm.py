"""Makes BatchNorm normalise over all devices, so that they compute what one device would.

torch's SyncBatchNorm needs GPUs and DDP, and replaces the layer. Here each layer keeps its own
`forward`, and only its call of `F.batch_norm` is redirected. So subclasses work, such as timm's.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ....failures import InputError
from ..step.whole_batch import whole_batch_losses
from .lockstep import Lockstep


class SharedBatchNorm(_BatchNorm):
    """Stands in for `nn.SyncBatchNorm`, which asks to be synchronised whatever the config says."""

    def _check_input_dim(self, input: Tensor) -> None:
        """Takes any number of dimensions, as `nn.SyncBatchNorm` does."""


class _WithoutTorchsSync(nn.SyncBatchNorm, SharedBatchNorm):
    """A further base for a subclass of `nn.SyncBatchNorm`, to catch its `super().forward`."""

    forward = _BatchNorm.forward


def replace_torchs_sync(objective: nn.Module) -> None:
    """Takes torch's own collectives out of the layers. Call it before DDP wraps them."""
    for layer in objective.modules():
        if type(layer) is nn.SyncBatchNorm:
            layer.__class__ = SharedBatchNorm  # type: ignore[assignment]
        elif isinstance(layer, nn.SyncBatchNorm) and not isinstance(layer, SharedBatchNorm):
            layer.__class__ = type(type(layer).__name__, (type(layer), _WithoutTorchsSync), {})


def synchronise_layers(objective: nn.Module, lockstep: Lockstep, all_layers: bool) -> None:
    """Without `all_layers`, only those that were a SyncBatchNorm. A whole-batch loss needs none."""
    kind = _BatchNorm if all_layers else SharedBatchNorm
    has_whole_batch = {layer for loss in whole_batch_losses(objective) for layer in loss.modules()}
    for name, layer in objective.named_modules():
        if isinstance(layer, kind) and layer not in has_whole_batch:
            synchronise(layer, name, lockstep)


def synchronise(layer: nn.Module, name: str, lockstep: Lockstep) -> None:
    """Changes the layer's class in place. DataParallel's replicas and torch.compile follow that."""
    place = lockstep.add_place(f"the BatchNorm layer `{name}`")
    batch_norm = functools.partial(_batch_norm, lockstep, place)

    def synchronised(kind: Any) -> type:
        @torch.compiler.disable
        def forward(*args: Any, **kwargs: Any) -> Any:
            with _Redirect(batch_norm) if lockstep.normalises else contextlib.nullcontext():
                return kind.forward(*args, **kwargs)

        members: dict[str, Any] = {"forward": forward}
        if final := getattr(kind, "cls_to_become", None):  # of a lazy layer
            members["cls_to_become"] = synchronised(final)
        return type(kind.__name__, (kind,), members)

    layer.__class__ = synchronised(type(layer))


class _Redirect(TorchFunctionMode):
    """Calls `batch_norm` in place of `F.batch_norm`, where that would use batch statistics."""

    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        self.batch_norm = batch_norm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # F.batch_norm hands over its first three arguments by position, and the others by name.
        if func is F.batch_norm and kwargs.pop("training"):
            return self.batch_norm(*args, **kwargs)
        return func(*args, **kwargs or {})


def _batch_norm(
    lockstep: Lockstep,
    place: int,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """`F.batch_norm` in training mode, on the inputs of all devices together."""
    values = input.numel() // input.shape[1]  # for each channel
    counted = 0 if lockstep.stand_in else values
    total = sum(lockstep.meet(place, counted))
    if total == 0:
        return input
    if total == 1:
        raise InputError(
            f"{lockstep.places[place]} got one value for each channel, and needs more to train. "
            "If that was an epoch's short last batch, set drop_last=true."
        )

    sums = lockstep.sum(place, _ChannelSums.apply(input) * bool(counted))
    if lockstep.stand_in:  # it must add nothing to a gradient that the objective takes itself
        sums = sums.detach() + sums * 0
    mean, mean_square = sums / total
    variance = (mean_square - mean * mean).clamp(min=0)

    if running_mean is not None and running_var is not None:
        unbiased = variance.detach() * (total / (total - 1))
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_(unbiased.to(running_var.dtype), momentum)

    # torch's fused kernel takes given statistics for constants. So their gradients go through a
    # scale and a shift, whose values are just the weight and the bias.
    inverse_std = (variance + eps).rsqrt() * (1 if weight is None else weight)
    scale = inverse_std * (variance.detach() + eps).sqrt()
    shift = inverse_std * (mean.detach() - mean) + (0 if bias is None else bias)
    dtype = torch.promote_types(input.dtype, torch.float32)
    mean, variance = mean.detach().to(dtype), variance.detach().to(dtype)
    return F.batch_norm(input, mean, variance, scale.to(dtype), shift.to(dtype), eps=eps)


class _ChannelSums(torch.autograd.Function):
    """Sums the input and its square for each channel, and keeps no copy of the input.

    The sums are float64, since the variance is their difference. The rest is float32, and works
    around the channel's own mean, so that it loses no digits.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        others, values = [0, *range(2, input.dim())], input.numel() // input.shape[1]
        dtype = torch.promote_types(input.dtype, torch.float32)
        own_mean = input.sum(others, keepdim=True, dtype=dtype) / max(values, 1)
        ctx.save_for_backward(input, own_mean)
        ctx.set_materialize_grads(False)  # a layer that no loss uses gets no gradient
        centred, centre = input - own_mean, own_mean.flatten().double()
        first, second = centred.sum(others).double(), centred.mul_(centred).sum(others).double()
        return torch.stack(
            [first + values * centre, second + (2 * first + values * centre) * centre]
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        input, own_mean = ctx.saved_tensors
        of_sum, of_squares = gradient.reshape(2, *own_mean.shape)
        offset, slope = of_sum + 2 * of_squares * own_mean, 2 * of_squares
        centred = input - own_mean
        return torch.addcmul(offset.to(centred), slope.to(centred), centred).to(input.dtype)
