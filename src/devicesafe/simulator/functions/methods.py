"""The tensor methods that name, change or depend on the device."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import DeviceError, DeviceTypeError, unsupported
from ...internals import original
from ..events import DeviceChosen, stream
from ..placement import PINNED, device_of, move, pin, shows_virtual_devices, storage_of, tag
from ..shapes.assumptions import note_reading
from ..simulation import (
    CPU,
    device_index,
    device_name,
    is_known,
    simulations,
    start_cuda,
    start_driver,
    temporarily,
    thread,
)
from ..stand_ins import returns
from . import gradients


def _parse_to(*args: Any, **kwargs: Any) -> tuple:
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    # Given a bare index, C++ would look for a real accelerator.
    if args and type(args[0]) is int:
        args = (_make_device(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = _make_device(kwargs["device"])
    return torch._C._nn._parse_to(*args, **kwargs)


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if [type(arg) for arg in args[-2:]] == [bool, bool]:  # non_blocking and copy, by position
        args, copy = args[:-1], args[-1]
    device, dtype, non_blocking, layout = _parse_to(*args, **kwargs)
    index = device_of(tensor) if device is None else device_index(device)
    if index is None or tensor.is_meta:
        kwargs["copy"] = copy
        return tensor.to(*args, **kwargs)
    layout = layout or torch.preserve_format
    moved = move(tensor, index, copy, non_blocking, dtype=dtype, memory_format=layout)
    if device is not None:
        stream.emit(DeviceChosen(moved))
    return moved


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    if isinstance(device, str | torch.device) and torch.device(device).type != "cuda":
        raise DeviceError("Invalid device, must be cuda device")
    return _to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **kwargs)


def _type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False) -> Tensor | str:
    device_id = device_of(tensor)
    if dtype is None:
        return tensor.type() if device_id == CPU else tensor.type().replace("torch.", "torch.cuda.")
    if isinstance(dtype, torch.dtype):
        return tensor.type(dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    if ".cuda." in name:
        start_cuda()
    gpu = thread.current if device_id == CPU else device_id
    cast = tensor.type(name.replace(".cuda.", "."))
    return move(cast, gpu if ".cuda." in name else CPU, non_blocking=non_blocking)


def _numpy(tensor: Tensor, *, force: bool = False) -> Any:
    if device_of(tensor) != CPU and not force:
        raise DeviceTypeError(
            f"can't convert {device_name(device_of(tensor))} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first.",
            "numpy",
        )
    note_reading(tensor)
    return move(tensor, CPU).numpy(force=force)


def _pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    if device_of(tensor) != CPU:
        raise DeviceError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    start_driver()
    simulations[-1].use(thread.current)
    return tensor if _is_pinned(tensor) else pin(tensor.clone())


def _is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return hasattr(storage_of(tensor), PINNED)


def _set(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    source = (*args, kwargs.get("source"))[0]
    source = getattr(source, "_untyped_storage", source)  # a TypedStorage would warn
    device_id = device_of(tensor)
    if source is not None and is_known(device_id) and source.device != tensor.device:
        raise DeviceError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage '
            f'on different device "{source.device}"'
        )
    torch._C.TensorBase.set_(tensor, *args, **kwargs)
    return tag(tensor, device_id) if source is None else tensor


def _set_data(tensor: Tensor, other: Tensor) -> None:
    """Sets `.data`. As on CUDA, a new device resets the gradient accumulator and DDP's hooks."""
    setter = vars(torch._C.TensorBase)["data"].__set__
    is_dense = type(other) is Tensor and other.layout is torch.strided and not other.is_nested
    if (
        is_dense
        and tensor.requires_grad
        and device_of(tensor) != device_of(other)
        and not other.is_meta
    ):
        dtype = torch.float32 if tensor.dtype == torch.float64 else torch.float64
        setter(tensor, torch.empty(0, dtype=dtype))  # a change of dtype does the same
    setter(tensor, other)


def _can_take_data(tensor: Tensor, other: Tensor) -> bool:
    """Whether Module.to may assign `.data`, which cannot move a compressed sparse tensor."""
    stays = tensor.layout in (torch.strided, torch.sparse_coo) or device_of(tensor) == device_of(
        other
    )
    return stays and torch._has_compatible_shallow_copy_type(tensor, other)


def _dlpack(tensor: Tensor, **options: Any) -> Any:
    if device_of(tensor) != CPU:
        unsupported("handing a GPU tensor to another library through DLPack")
    return tensor.__dlpack__(**options)


def _record_stream(tensor: Tensor, stream: Any) -> None:
    if device_of(tensor) == CPU:
        raise DeviceError("record_stream is only implemented on CUDA tensors")


def _new(cls: type, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces torch.Tensor(...), which cannot create a subclass under a dispatch mode."""
    unseen = contextlib.nullcontext() if cls is Tensor else torch._C._DisableTorchDispatch()
    with temporarily(thread, "call_device", CPU), unseen:
        return torch._C.TensorBase.__new__(cls, *args, **kwargs)  # type: ignore[type-var]


def _make_wrapper_subclass(cls: type, *args: Any, **kwargs: Any) -> Tensor:
    """Creates the subclass on the CPU. On real CUDA, autograd would call the driver."""

    def real(value: Any) -> Any:
        names_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return "cpu" if names_gpu else value

    args, kwargs = tuple(map(real, args)), {key: real(value) for key, value in kwargs.items()}
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase._make_wrapper_subclass(cls, *args, **kwargs)  # type: ignore


def _make_device(*args: Any, **kwargs: Any) -> torch.device:
    if args and type(args[0]) is int:
        return torch.device("cuda", *args)
    return torch.device(*args, **kwargs)


def _device(tensor: Tensor) -> torch.device:
    simulated = shows_virtual_devices()
    with torch._C.DisableTorchFunction():
        real = vars(torch._C.TensorBase)["device"].__get__(tensor)
        if simulated and real.type == "cpu" and device_of(tensor) != CPU:
            return torch.device("cuda", device_of(tensor))
        return real


METHODS: dict[Any, Callable] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda tensor, **kwargs: _to(tensor, "cpu", **kwargs),
    Tensor.type: _type,
    Tensor.type_as: lambda tensor, other: _to(tensor, other),
    Tensor.numpy: _numpy,
    Tensor.pin_memory: _pin_memory,
    Tensor.__dlpack__: _dlpack,
    Tensor.is_pinned: _is_pinned,
    Tensor.is_shared: lambda tensor: device_of(tensor) != CPU or tensor.is_shared(),
    Tensor.register_hook: gradients.register_hook,
    vars(torch._C.TensorBase)["grad"].__set__: gradients.set_grad,
    vars(torch._C.TensorBase)["data"].__set__: _set_data,
    original("torch._C:_nn._parse_to"): _parse_to,
    original("torch:_has_compatible_shallow_copy_type"): _can_take_data,
    **{getattr(torch, name): returns(0) for name in dir(torch) if name.startswith("_cufft_")},
    torch.device: _make_device,
}

# These are set on the class, because saved-tensor hooks ask for them while the mode is off.
ATTRIBUTES = {
    "device": property(_device),
    "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
    "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
    "get_device": lambda tensor: int(device_of(tensor)),
    "record_stream": _record_stream,
    "set_": _set,
    "__new__": staticmethod(_new),
    "_make_wrapper_subclass": staticmethod(_make_wrapper_subclass),
}
