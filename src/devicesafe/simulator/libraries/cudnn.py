"""The limits of cuDNN's recurrent layers, which CUDA uses unless cuDNN is turned off."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...errors import DeviceError
from ...places import Place, torch_caller
from ..placement import tensors_in
from . import autocast

RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
DTYPES = (torch.float16, torch.float32, torch.float64)


def recurrent(func: Callable, *args: Any) -> tuple:
    packed = isinstance(args[3], list | tuple)  # the batch sizes come before the hidden state
    hidden, train = (args[2], args[7]) if packed else (args[1], args[6])
    on_cudnn = torch.backends.cudnn.enabled and args[0].dtype in DTYPES and args[0].numel() > 0
    if on_cudnn:
        for name, state in zip(("hx", "cx"), tensors_in([hidden]), strict=False):
            if not state.is_contiguous():
                raise DeviceError(f"rnn: {name} is not contiguous", "rnn_layout", [state])
        place = torch_caller()
        args = tree_map_only(Tensor, lambda tensor: _guarded(tensor, train, place), args)
    if torch.is_autocast_enabled("cuda"):  # cuDNN's RNNs always autocast to float16
        args = autocast.cast(args, torch.float16 if on_cudnn else torch.get_autocast_dtype("cuda"))
    dtypes = {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()}
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        return func(*args)
    with torch.autocast("cuda", enabled=False):  # oneDNN lacks 16 bits on many processors
        return autocast.cast(func(*autocast.cast(args, torch.float32)), args[0].dtype)


def _guarded(tensor: Tensor, train: bool, place: Place) -> Tensor:
    """Returns an alias that raises in a backward pass that cuDNN does not support."""

    def refuse(message: str) -> NoReturn:
        error = DeviceError(message, "rnn_mode")
        error.place = place
        raise error

    def on_gradient(gradient: Tensor | None) -> Tensor | None:
        if not train:
            refuse("cudnn RNN backward can only be called in training mode")
        if gradient is not None and gradient.requires_grad:
            gradient = gradient.view_as(gradient)
            gradient.register_hook(
                lambda _: refuse("Double backwards is not supported for CuDNN RNNs")
            )
        return gradient

    if tensor.requires_grad and torch.is_grad_enabled():
        tensor = tensor.view_as(tensor)
        tensor.register_hook(on_gradient)
    return tensor
