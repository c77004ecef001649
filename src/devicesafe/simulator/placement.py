"""Tracks the virtual device of each tensor.

Every tensor is a real CPU tensor, so kernels and autograd see only the CPU. Its storage is tagged
with the index of a virtual GPU, so views and `parameter.data = ...` need no extra work.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..internals import find
from .accounts import Allocation
from .simulation import CPU, device_name, simulations, synchronise, temporarily, thread

TAG = "_virtual_gpu"
PINNED = "_pinned"
HOLLOW = "_hollow"  # see shapes/hollow.py
_is_transformed = find("torch._C:_functorch.is_functorch_wrapped_tensor") or (lambda tensor: False)


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def shows_virtual_devices() -> bool:
    """Whether `.device` gives the virtual device.

    It does not inside a kernel's Python code, where both modes are off and real devices are needed.
    """
    modes = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    return bool(modes) and not thread.shows_real_devices


@contextlib.contextmanager
def unsimulated() -> Iterator[None]:
    """Turns the simulation off, for devicesafe's own arithmetic on tensors of any device."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def in_fake_mode() -> bool:
    """Whether ops compute only shapes, as they do inside DTensor. Their results get no GPU."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass that keeps its values in other tensors, as a jagged tensor does."""
    return type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__")


def storage_of(tensor: Any) -> Any:
    """The object that carries a tensor's tag, usually its storage.

    It lives as long as the memory.
    """
    with torch._C.DisableTorchFunction():
        while _is_transformed(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        if is_wrapper(tensor):
            return storage_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
        if tensor.layout is not torch.strided:
            if tensor.is_mkldnn or tensor.is_nested:
                return tensor
            with torch._C._DisableTorchDispatch():
                tensor = tensor._values() if tensor.is_sparse else tensor.detach().values()
        return tensor.untyped_storage()


def storage_notes(tensor: Tensor) -> dict[str, Any]:
    """A dict for facts about a tensor's memory. The tensor's views share it."""
    return vars(storage_of(tensor))


def device_of(tensor: Tensor) -> int:
    """The index of a tensor's virtual GPU, or CPU."""
    return getattr(storage_of(tensor), TAG, CPU)


def tag(tensor: Tensor, index: int) -> Tensor:
    tag_memory(storage_of(tensor), index)
    return tensor


def tag_memory(memory: Any, index: int) -> None:
    """Puts a storage on a device, and counts its current size in that GPU's memory."""
    attributes = vars(memory)
    attributes[TAG] = index
    attributes.pop("_allocation", None)
    if index != CPU and simulations and isinstance(memory, torch.UntypedStorage):
        attributes["_allocation"] = Allocation(simulations[-1].use(index), memory.nbytes())
    elif HOLLOW in attributes and simulations and not thread.maps_a_file:
        attributes["_allocation"] = Allocation(simulations[-1].host, memory.nbytes())


def pin(tensor: Tensor) -> Tensor:
    setattr(storage_of(tensor), PINNED, True)
    return tensor


def move_gradient_back(tensor: Tensor, device_id: int) -> Tensor:
    """Makes backward move the gradient to the source device, since autograd sees no move."""

    def hook(gradients: tuple, _: tuple) -> tuple:
        return tuple(g if g is None else move(g, device_id) for g in gradients)

    if tensor.grad_fn is not None:
        tensor.grad_fn.register_hook(hook)
    return tensor


def move(
    tensor: Tensor, index: int, copy: bool = False, non_blocking: bool = False, **changes: Any
) -> Tensor:
    """Copies a tensor to a virtual GPU or to the CPU, as `.to()` does."""
    device_id = device_of(tensor)
    if device_id == index:
        return tensor.to(copy=copy, **changes)
    if CPU in (device_id, index) and not non_blocking:
        synchronise(f"copy to {device_name(index)}")
    if is_wrapper(tensor):  # it passes the device on to its parts
        device = torch.device(device_name(index))
        with torch._C.DisableTorchFunction(), temporarily(thread, "destination", int(index)):
            moved = torch.ops.aten._to_copy.default(tensor, device=device, **changes)
    else:
        with temporarily(thread, "destination", int(index)):
            moved = tensor.to(copy=True, **changes)
        if device_of(moved) != index:  # the dispatch mode is off
            tag(moved, int(index))
    return move_gradient_back(pin(moved) if index == CPU and non_blocking else moved, device_id)
