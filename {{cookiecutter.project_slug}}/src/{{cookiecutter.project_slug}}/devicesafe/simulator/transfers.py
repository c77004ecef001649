"""C++ routines that look at real devices. The rest of DataParallel and autograd is torch's own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import DeviceError
from .placement import (
    CPU,
    Guess,
    device_name,
    move,
    setting,
    simulations,
    tensors_in,
    thread,
    where,
)


def scatter(tensor: Tensor, devices: Sequence[int], sizes: Any, dim: int, streams: Any) -> list:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [move(c, i, non_blocking=True) for c, i in zip(chunks, devices, strict=False)]


def gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    index = thread.current if destination is None else destination
    with torch.autocast("cuda", enabled=False):  # C++ copies, which autocast leaves alone
        return torch.cat([move(t, index).to(tensors[0].dtype) for t in tensors], dim)


def broadcast(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int = 0) -> list:
    """As in C++, the first device gets the originals, so its in-place updates are kept."""
    if any(where(tensor) != devices[0] for tensor in tensors):
        raise DeviceError(f"All tensors must be on devices[0]: {devices[0]}")
    copies = [[move(t.detach(), index, copy=True) for t in tensors] for index in devices[1:]]
    return [list(tensors), *copies]


def reduce_add(rows: Sequence[Sequence[Tensor]], destination: int, buffer_size: int = 0) -> tuple:
    columns = ([move(t, destination) for t in column] for column in zip(*rows, strict=True))
    return tuple(functools.reduce(torch.add, column) for column in columns)


def group_by_device(lists: Sequence[Sequence[Any]], with_indices: bool = False) -> dict:
    """For foreach optimizers. C++ would put all virtual GPUs in one group."""
    groups: dict[tuple, list[int]] = {}
    for position, tensor in enumerate(lists[0]):
        groups.setdefault((tensor.device, tensor.dtype), []).append(position)
    return {
        key: ([[row[i] for i in kept] if row else [] for row in lists], kept * with_indices)
        for key, kept in groups.items()
    }


def scripted(call: Callable) -> Callable:
    """TorchScript that was compiled earlier sees only the CPU, so its body goes unchecked."""

    def unchecked(script: object, *args: Any, **kwargs: Any) -> Any:
        home = max(map(where, tensors_in((*args, *kwargs.values()))), default=CPU)
        with (
            setting(thread, "ambient", Guess(home)),
            setting(simulations[-1], "on_mix", lambda error: None),
            torch._C.DisableTorchFunction(),
        ):
            return call(script, *args, **kwargs)

    return unchecked


def apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """autograd.Function.apply, with what the engine does around a backward on a GPU."""
    result = vars(torch._C._FunctionBase)["apply"].__get__(None, cls)(*args, **kwargs)
    outputs = [t for t in tensors_in((result,)) if isinstance(t.grad_fn, cls._backward_cls)]
    if not outputs or not simulations:  # `f = F.apply` may outlive the block
        return result
    homes = [where(arg) if arg.requires_grad else None for arg in args if isinstance(arg, Tensor)]
    device, outer = int(where(outputs[0])), []

    def enter(gradients: tuple) -> None:
        outer.append(thread.current)
        thread.current = thread.current if device == CPU else device

    def leave(gradients: tuple, _: tuple) -> tuple:
        thread.current = outer.pop()
        checked = (_validate(cls, *pair) for pair in zip(gradients, homes, strict=False))
        return (*checked, *gradients[len(homes) :])

    node: Any = outputs[0].grad_fn
    node.register_prehook(enter)
    node.register_hook(leave)
    return result


def _validate(function: type, gradient: Tensor | None, home: int | None) -> Tensor | None:
    if gradient is None or home is None or where(gradient) == home:
        return gradient
    if gradient.dim() == 0 or type(where(gradient)) is not int:  # a scalar, or only a guess
        return move(gradient, home)
    raise DeviceError(
        f"Function {function.__name__}Backward returned an invalid gradient: expected device "
        f"{device_name(home)} but got {device_name(where(gradient))}",
        "gradient",
        [gradient],
    )
