"""The tensor methods that name, change or depend on the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import DeviceError, DeviceTypeError
from .placement import CPU, device_index, device_name, move, tag, thread, where


def _parse_to(*args: Any, **kwargs: Any) -> tuple:
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    # Given a bare index, C++ would look for a real accelerator.
    if args and type(args[0]) is int:
        args = (device_name(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = device_name(kwargs["device"])
    return torch._C._nn._parse_to(*args, **kwargs)


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if [type(arg) for arg in args[-2:]] == [bool, bool]:  # non_blocking and copy, by position
        args, copy = args[:-1], args[-1]
    device, dtype, non_blocking, layout = _parse_to(*args, **kwargs)
    index = where(tensor) if device is None else device_index(device)
    if index is None or tensor.is_meta:
        kwargs["copy"] = copy
        return tensor.to(*args, **kwargs)
    layout = layout or torch.preserve_format
    return move(tensor, index, copy, non_blocking, dtype=dtype, memory_format=layout)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    if isinstance(device, str | torch.device) and torch.device(device).type != "cuda":
        raise DeviceError("Invalid device, must be cuda device")
    return _to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **kwargs)


def _type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False) -> Tensor | str:
    home = where(tensor)
    if dtype is None:
        return tensor.type() if home == CPU else tensor.type().replace("torch.", "torch.cuda.")
    if isinstance(dtype, torch.dtype):
        return tensor.type(dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    gpu = thread.current if home == CPU else home
    cast = tensor.type(name.replace(".cuda.", "."))
    return move(cast, gpu if ".cuda." in name else CPU, non_blocking=non_blocking)


def _numpy(tensor: Tensor, *, force: bool = False) -> Any:
    if where(tensor) != CPU and not force:
        raise DeviceTypeError(
            f"can't convert {device_name(where(tensor))} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first.",
            "numpy",
        )
    return move(tensor, CPU).numpy(force=force)


def _pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    if where(tensor) != CPU:
        raise DeviceError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor.clone()


def _set_grad(tensor: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and where(gradient) != where(tensor):
        raise DeviceError(
            f"attempting to assign a gradient on {device_name(where(gradient))} "
            f"to a tensor on {device_name(where(tensor))}",
            "mix",
            [tensor, gradient],
        )
    tensor.grad = gradient


def _make_device(*args: Any, **kwargs: Any) -> torch.device:
    if args and type(args[0]) is int:
        return torch.device("cuda", *args)
    return torch.device(*args, **kwargs)


def _device(tensor: Tensor) -> torch.device:
    # With both modes off, this is the Python body of a custom kernel, which needs the truth.
    simulated = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    with torch._C.DisableTorchFunction():
        real = vars(torch._C.TensorBase)["device"].__get__(tensor)
        if simulated and real.type == "cpu" and where(tensor) != CPU:
            return torch.device("cuda", where(tensor))
        return real


METHODS: dict[Any, Callable] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda tensor, **kwargs: _to(tensor, "cpu", **kwargs),
    Tensor.type: _type,
    Tensor.type_as: lambda tensor, other: _to(tensor, other),
    Tensor.numpy: _numpy,
    Tensor.pin_memory: _pin_memory,
    Tensor.__deepcopy__: lambda tensor, memo: tag(tensor.__deepcopy__(memo), where(tensor)),
    vars(torch._C.TensorBase)["grad"].__set__: _set_grad,
    torch._C._nn._parse_to: _parse_to,
    torch.device: _make_device,
}

# These are set on the class, because saved-tensor hooks ask for them while the mode is off.
ATTRIBUTES = {
    "device": property(_device),
    "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
    "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
    "get_device": lambda tensor: int(where(tensor)),
    "record_stream": lambda tensor, stream: None,
}
