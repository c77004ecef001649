"""Intercepts torch's Python functions: moves, `device=` arguments, and C++'s early checks."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...blame import raise_if_slip
from ...errors import DeviceError, DeviceTypeError, unsupported
from ...internals import original
from ..libraries import attention, autocast, cudnn, cufft
from ..ops.rules import common_device
from ..ops.tables import ANY_DEVICE
from ..placement import device_of, in_fake_mode, move, move_gradient_back, pin, tag, tensors_in
from ..shapes.assumptions import note_reading
from ..simulation import (
    CPU,
    device_index,
    device_name,
    simulations,
    start_cuda,
    synchronise,
    temporarily,
    thread,
)
from . import gradients
from .methods import METHODS

NO_PLACEMENT = {"__get__", "__set__", "dim", "size"}
ATTENTION = torch.nn.functional.scaled_dot_product_attention
CONVERTERS = {torch.as_tensor, torch.asarray, torch.tensor}
# C++ checks these before any op runs, when all it can see is the CPU.
ONE_DEVICE = {"meshgrid", "index_fill", "index_fill_", "quantile", "nanquantile"}
CPU_ONLY = {"apply_", "map_", "map2_"}
CPU_SECOND_ARGUMENT = {"tensor_split", "_pad_packed_sequence"}

_push_hooks = original("torch._C:_autograd._push_saved_tensors_default_hooks")


class Calls(TorchFunctionMode):
    def __init__(self) -> None:
        self.running = threading.local()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        try:
            return self._intercept(func, types, args, dict(kwargs or {}))
        except Exception as error:
            raise_if_slip(error)
            raise

    def _intercept(self, func: Any, types: Any, args: tuple, kwargs: dict) -> Any:
        if not simulations:  # a thread may outlive the block
            return func(*args, **kwargs)
        if types and torch._C._is_torch_function_enabled() and any(map(_has_own_handler, types)):
            return NotImplemented  # the subclass goes first, so that we see the calls that it makes
        if func in METHODS:
            with temporarily(thread, "call_device", CPU):
                return METHODS[func](*args, **kwargs)
        if isinstance(func, FunctionType) and getattr(self.running, "func", None) is not func:
            return self._step_into(func, types, args, kwargs)
        if getattr(func, "__name__", "") in NO_PLACEMENT:
            return func(*args, **kwargs)
        return _call(func, args, kwargs)

    def _step_into(self, func: FunctionType, types: Any, args: tuple, kwargs: dict) -> Any:
        """Calls a Python function with this mode on. torch turns it off inside its handler."""
        outer, self.running.func = getattr(self.running, "func", None), func
        try:
            with self:
                if hasattr(torch.overrides, "redispatch_function"):
                    return torch.overrides.redispatch_function(func, types, args, kwargs)
                return _without_override_check(func)(*args, **kwargs)
        finally:
            self.running.func = outer


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    """Turns the mode on for Python code that torch calls from inside one of its functions."""
    active = any(isinstance(m, Calls) for m in torch.overrides._get_current_function_mode_stack())
    with torch._C._EnableTorchFunction(), contextlib.nullcontext() if active else Calls():
        yield


def push_saved_tensor_hooks(pack: Callable, unpack: Callable) -> None:
    _push_hooks(intercepting()(pack), intercepting()(unpack))


def _has_own_handler(kind: Any) -> bool:
    handler = getattr(kind.__torch_function__, "__func__", None)
    return handler not in (None, vars(Tensor)["__torch_function__"].__func__)


@functools.cache
def _without_override_check(func: FunctionType) -> Callable:
    """What redispatch_function does, for releases of torch that lack it."""
    variants: Any = torch._jit_internal.boolean_dispatched.get(func)
    if variants and "pool" in func.__name__:  # a flag selects one of two functions with the checks
        unchecked = {key: _without_override_check(variants[key]) for key in ("if_true", "if_false")}

        def choose(*args: Any, **kwargs: Any) -> Any:
            flag = args[variants["index"]] if len(args) > variants["index"] else variants["default"]
            chosen = "if_true" if kwargs.get(variants["arg_name"], flag) else "if_false"
            return unchecked[chosen](*args, **kwargs)

        return choose
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = func.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = FunctionType(func.__code__, names, None, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def _call(func: Any, args: tuple, kwargs: dict) -> Any:
    name = getattr(func, "__name__", "")
    is_factory = func in torch.utils._device._device_constructors()
    target = _take_device(kwargs, is_factory)
    if kwargs.get("pin_memory"):
        return _pinned(func, args, kwargs | {"pin_memory": False}, target)
    if func in CONVERTERS:
        return _convert(func, args, kwargs, target)
    if name in ("ctc_loss", "new_tensor") or (name.startswith("sparse_") and target is not None):
        # C++ moves their other arguments itself, which we could not see.
        first = device_of(args[0]) if target is None else target
        args = tuple(move(a, first) if isinstance(a, Tensor) else a for a in args)

    if name == "__setitem__":  # C++ also moves a mask, to pass it to masked_fill
        args = (args[0], _masks_moved(args[1], device_of(args[0])), *args[2:])

    operands = [] if is_factory else list(tensors_in((*args, *kwargs.values())))
    device_ids = [device_of(operand) for operand in operands]
    device_id = next((i for i in device_ids if i != CPU), CPU) if target is None else target
    _check_early(name, operands, device_id)
    if len(set(device_ids)) > 1 and torch.is_grad_enabled():
        args = _route_gradients(name, args, device_id)
    if device_id != CPU and (name == "tolist" or (name == "new_tensor" and len(operands) == 1)):
        synchronise(name)
    if name == "tolist":
        note_reading(operands[0])

    # Only the CPU's one_hot reads the labels to validate them.
    hides_synchronisation = name == "one_hot" and _has_num_classes(*args, **kwargs)
    with (
        temporarily(thread, "call_device", device_id),
        temporarily(thread, "hides_synchronisation", hides_synchronisation),
    ):
        result = func(*args, **kwargs) if device_id == CPU else _on_gpu(name, func, args, kwargs)
    if target is not None and isinstance(result, Tensor) and not in_fake_mode():
        tag(result, target)
    if name == "_pad_packed_sequence":
        tag(result[1], CPU)  # the lengths
    return result


def _has_num_classes(*args: Any, num_classes: int = -1, **others: Any) -> bool:
    return (args[1] if len(args) > 1 else num_classes) != -1


def _on_gpu(name: str, func: Any, args: tuple, kwargs: dict) -> Any:
    """Calls a function on a GPU, with CUDA's backend where C++ would choose the CPU's."""
    qualified = getattr(func, "_qualified_op_name", None) or getattr(func, "_name", "aten::")
    foreign = not qualified.startswith("aten::")
    if name == "flex_attention":
        unsupported("the Triton kernel of flex_attention")
    if func is ATTENTION:
        func = functools.partial(attention.attend, func)
    elif func is torch.dropout:
        func = _fused_dropout
    elif name in cudnn.RECURRENT and not kwargs:
        func = functools.partial(cudnn.recurrent, func)
    elif cufft.is_transform(name):
        func = functools.partial(cufft.transform, func)
    if foreign or torch.is_autocast_enabled("cpu"):
        with autocast.overriding_cpu_autocast(borrow=foreign):
            return func(*args, **kwargs)
    return func(*args, **kwargs)


def _fused_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """CUDA's dropout, which keeps a mask of bytes for backward where the CPU keeps floats."""
    if train and 0 < p < 1 and input.numel() and input.is_floating_point() and not input.is_nested:
        return torch.native_dropout(input, p, train)[0]
    return torch.dropout(input, p, train)


def _masks_moved(index: Any, device_id: int) -> Any:
    if type(index) is tuple:
        return tuple(_masks_moved(item, device_id) for item in index)
    return (
        move(index, device_id) if isinstance(index, Tensor) and index.dtype == torch.bool else index
    )


def _take_device(kwargs: dict, is_factory: bool) -> int | None:
    """Returns the virtual device that a call asks for, and replaces it with "cpu" in `kwargs`."""
    device = kwargs.get("device")
    if is_factory and device is None:  # `with torch.device(...)` sits below us in the stack
        for mode in torch.overrides._get_current_function_mode_stack():
            if isinstance(mode, torch.utils._device.DeviceContext):
                device = mode.device
    target = None if device is None else device_index(device)
    if target is not None:
        kwargs["device"] = "cpu"
    return target


def _pinned(func: Callable, args: tuple, kwargs: dict, target: int | None) -> Tensor:
    start_cuda()
    result = _call(
        func, args, kwargs if target is None else kwargs | {"device": device_name(target)}
    )
    if device_of(result) == CPU:
        return pin(result)
    if func not in CONVERTERS:  # they pin the tensor that they then copy to the GPU
        raise DeviceError("Only dense CPU tensors can be pinned")
    return result


def _convert(func: Callable, args: tuple, kwargs: dict, target: int | None) -> Tensor:
    """Runs torch.as_tensor or similar. Its result may alias the argument, so a copy is tagged."""
    source = device_of(args[0]) if args and isinstance(args[0], Tensor) else CPU
    with temporarily(thread, "call_device", source):
        result = func(*args, **kwargs)
    if target is None or device_of(result) == target:
        return result
    if kwargs.get("requires_grad"):
        return move(result.detach(), target).requires_grad_()
    return move(result, target)


def _check_early(name: str, operands: list[Tensor], device_id: int) -> None:
    if name in ONE_DEVICE:
        common_device(name, operands[:2] if "fill" in name else operands)
    if name in CPU_ONLY and device_id != CPU:
        raise DeviceTypeError(f"{name} is only implemented on CPU tensors", "cpu_only")
    if name.endswith("_for_cpu") and device_id != CPU:  # a kernel that CUDA does not have
        raise DeviceError(f"{name} is only implemented on CPU tensors", "cpu_only")
    if name in CPU_SECOND_ARGUMENT and len(operands) > 1 and device_of(operands[1]) != CPU:
        message = f"{name} expected its second argument to be on cpu"
        raise DeviceError(message, "cpu_argument", operands[1:2])


def _route_gradients(name: str, args: tuple, device_id: int) -> tuple:
    """Returns each gradient to its own device where mixing is allowed: copy_, x[:] = y, scalars."""
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))

    def route(arg: Any) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)(map(route, arg))
        if not (isinstance(arg, Tensor) and arg.requires_grad):
            return arg
        if name in ANY_DEVICE and arg.dim():  # their backward does not move the gradient back
            return gradients.with_gradient_check(arg)
        is_away = in_place or device_of(arg) != device_id or not arg.dim()
        return move_gradient_back(arg.view_as(arg), device_of(arg)) if is_away else arg

    return (args[0], *map(route, args[1:])) if in_place else tuple(map(route, args))
