"""Simulates autograd's checks that a gradient is on the same device as its tensor."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import DeviceError
from ...internals import original
from ..events import BackwardStarts, stream
from ..placement import device_of, move, tensors_in
from ..simulation import CPU, device_name, is_known, simulations, thread

_run_backward = original("torch.autograd:_engine_run_backward")
_NODE = original("torch._C:_FunctionBase")


def run_backward(
    outputs: Sequence[Any], gradients: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    device_ids = [device_of(output) if isinstance(output, Tensor) else None for output in outputs]
    if len(device_ids) == len(gradients):
        pairs = zip(gradients, device_ids, strict=True)
        gradients = tuple(_validate("backward was given", *pair) for pair in pairs)
    stream.emit(BackwardStarts(outputs, kwargs.get("accumulate_grad", False)))
    return _run_backward(outputs, gradients, *args, **kwargs)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def grad_fn_of(tensor: Tensor) -> Any:
    """`grad_fn`, or None where reading it raises: for a view that was edited under no_grad."""
    with contextlib.suppress(RuntimeError):
        return tensor.grad_fn
    return None


def with_gradient_check(tensor: Tensor) -> Tensor:
    """Returns an alias whose backward raises if the gradient is on another device."""
    alias = tensor.view_as(tensor)
    alias.register_hook(
        functools.partial(_validate, "Backward returned", device_id=device_of(tensor))
    )
    return alias


def set_grad(tensor: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and device_of(gradient) != device_of(tensor):
        raise DeviceError(
            f"attempting to assign a gradient on {device_name(device_of(gradient))} "
            f"to a tensor on {device_name(device_of(tensor))}",
            "mix",
            [tensor, gradient],
        )
    tensor.grad = gradient


def register_hook(tensor: Tensor, hook: Callable) -> Any:
    return tensor.register_hook(_checked(hook))


def register_node_hook(node: Any, hook: Callable) -> Any:
    """Registers a checked hook on a custom function's node, as module backward hooks do."""
    return _NODE.register_hook(node, _checked(hook))


def apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces autograd.Function.apply, to set the current GPU in backward and check gradients."""
    result = vars(_NODE)["apply"].__get__(None, cls)(*args, **kwargs)
    outputs = [t for t in tensors_in((result,)) if isinstance(grad_fn_of(t), cls._backward_cls)]
    if not outputs or not simulations:  # `f = F.apply` may outlive the block
        return result
    device_ids = [
        device_of(arg) if arg.requires_grad else None for arg in args if isinstance(arg, Tensor)
    ]
    device, outer = int(device_of(outputs[0])), []

    def enter(gradients: tuple) -> None:
        outer.append(thread.current)
        thread.current = thread.current if device == CPU else device

    def leave(gradients: tuple, _: tuple) -> tuple:
        thread.current = outer.pop()
        source = f"Function {cls.__name__}Backward returned"
        checked = (_validate(source, *pair) for pair in zip(gradients, device_ids, strict=False))
        return (*checked, *gradients[len(device_ids) :])

    _NODE.register_prehook(outputs[0].grad_fn, enter)
    _NODE.register_hook(outputs[0].grad_fn, leave)
    return result


def _checked(hook: Callable) -> Callable:
    @functools.wraps(hook)
    def checked(old: Any, *others: Any) -> Any:
        new = hook(old, *others)
        rows = (value if isinstance(value, tuple) else (value,) for value in (old, new))
        for before, after in zip(*rows, strict=False):
            device_ids = [
                device_of(t) for t in tensors_in((before, after)) if is_known(device_of(t))
            ]
            # torch allows a move between GPUs, but none to or from the CPU.
            if simulations and len(device_ids) > 1 and device_ids.count(CPU) == 1:
                raise DeviceError(
                    f"hook '{getattr(hook, '__name__', hook)}' has changed the device of a "
                    f"gradient (was {device_name(device_ids[0])} got {device_name(device_ids[1])})",
                    "gradient",
                    [after],
                )
        return new

    return checked


def _validate(source: str, gradient: Tensor | None, device_id: int | None) -> Tensor | None:
    if gradient is None or device_id is None or device_of(gradient) == device_id:
        return gradient
    if gradient.dim() == 0 or not (is_known(device_id) and is_known(device_of(gradient))):
        return move(gradient, device_id)
    raise DeviceError(
        f"{source} an invalid gradient: expected device {device_name(device_id)} but got "
        f"{device_name(device_of(gradient))}",
        "gradient",
        [gradient],
    )
