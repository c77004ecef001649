"""The shapes, strides and dtypes of an op's results, from torch's meta kernels."""

import contextlib
import re
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ..ops.kernels import KERNELS
from ..ops.operation import Operation
from ..placement import tensors_in

KEPT = 2**14  # calls whose layouts are remembered. A network's layers and steps repeat them
ABOUT_DTYPES = re.compile(r"dtype|scalar type|[Ii]nput type|result type|implemented for '")
# These kernels refuse some dtypes. Others may trust their operands' sizes, and crash on small ones.
CHECK_THEIR_SIZES = """mm addmm bmm baddbmm addbmm mv addmv dot convolution embedding index put
    index_put index_add index_copy index_reduce index_select gather scatter scatter_add sort cat
    scatter_reduce masked_scatter masked_select masked_fill nll_loss_forward nll_loss2d_forward
    binary_cross_entropy native_layer_norm native_group_norm native_batch_norm grid_sampler_2d
    complex polar mean var std _softmax _log_softmax linalg_vector_norm""".split()  # noqa: SIM905
_META = torch.device("meta")


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    size: int  # of its storage, in bytes


class Layouts(NamedTuple):
    result: Any  # with a Layout for each new tensor, and an Operand for one that was passed in
    new: list[Layout]
    written: list[Layout]  # of the operands that the op changes, which it may resize


class Operand(NamedTuple):
    position: int  # in the call's `written`


_known: dict[Hashable, Layouts | None] = {}


def layouts_of(call: Operation) -> Layouts | None:
    """None if only the real kernel can tell, as for a view, a sparse result or a wrong shape."""
    any_float = torch.Tag.pointwise in call.op.tags or call.name.startswith("_foreach_")
    arguments = _signature((*call.args, *call.kwargs.items()), any_float)
    key = call.op, torch.get_default_dtype(), arguments
    if key not in _known:
        if len(_known) > KEPT:
            _known.clear()
        _known[key] = _ask_meta_kernel(call)
    return _known[key]


def nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to each item in an op's arguments or results."""
    if type(value) in (list, tuple):
        return type(value)([nested(function, item) for item in value])
    if type(value) is dict:
        return {key: nested(function, item) for key, item in value.items()}
    return function(value)


_accepted: set[Hashable] = set()


def check_dtypes(call: Operation, compute: Callable[[Operation], Any]) -> None:
    """Runs the kernel on one element of each operand, since meta kernels accept most dtypes."""
    key = call.op, *((tensor.dtype, tensor.dim()) for tensor in call.inputs)
    if key in _accepted or not (
        call.name in CHECK_THEIR_SIZES or torch.Tag.pointwise in call.op.tags
    ):
        return

    def shrunk(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return torch.zeros([min(size, 1) for size in value.shape], dtype=value.dtype)

    arguments = nested(shrunk, call.arguments())
    arguments |= {name: 1 for name in arguments.keys() & {"groups", "group", "N", "C", "HxW"}}
    for name in arguments.keys() & {"normalized_shape", "size"}:
        arguments[name] = [1] * len(arguments[name])
    if call.name == "convolution":
        arguments["padding"] = [0] * len(arguments["padding"])
    try:
        with warnings.catch_warnings(action="ignore"):
            compute(Operation(call.op, *call.by_position(arguments)))
    except Exception as error:
        if ABOUT_DTYPES.search(str(error)):
            raise
    _accepted.add(key)


def _signature(values: tuple | list, any_float: bool) -> tuple:
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, list | tuple):
            parts.append(_signature(value, any_float))
        elif isinstance(value, torch._C.Generator) or (any_float and type(value) is float):
            parts.append(type(value))  # such as Adam's step size, which is new in each step
        else:
            parts.append((type(value), value))
    return tuple(parts)


def _ask_meta_kernel(call: Operation) -> Layouts | None:
    args, kwargs = nested(_on_meta, (tuple(call.args), call.kwargs))
    if any(
        argument.name == "device" and argument.kwarg_only for argument in call.op._schema.arguments
    ):
        kwargs["device"] = _META
    meta = Operation(call.op, args, kwargs)
    for kernel in filter(None, (call.op, KERNELS.get(call.name))):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return _describe(meta, kernel(*args, **kwargs))
    return None


def _describe(meta: Operation, result: Any) -> Layouts | None:
    written = {id(tensor): Operand(position) for position, tensor in enumerate(meta.written)}
    made = [tensor for tensor in tensors_in((result,)) if id(tensor) not in written]
    operands = {tensor.untyped_storage()._cdata for tensor in meta.inputs}
    for tensor in made:
        is_view = tensor.layout is not torch.strided or tensor.untyped_storage()._cdata in operands
        if is_view or not tensor.is_meta:
            return None
    new = {id(tensor): _layout(_as_the_kernel_stores(meta, tensor)) for tensor in made}
    described = nested(lambda value: (written | new).get(id(value), value), result)
    return Layouts(described, list(new.values()), list(map(_layout, meta.written)))


def _as_the_kernel_stores(meta: Operation, result: Tensor) -> Tensor:
    """A convolution keeps channels_last, which its meta kernel forgets."""
    if meta.name not in ("convolution", "convolution_backward") or result.dim() < 4:
        return result
    weight = meta.argument("weight")
    for operand in (meta.argument("input"), weight):
        if (stored := suggest_memory_format(operand)) != torch.contiguous_format:
            result = result.contiguous(memory_format=stored)
    is_alike = result.shape == weight.shape and result.is_contiguous() and weight.is_contiguous()
    return torch.empty_like(weight) if is_alike else result  # sizes of 1 allow several strides


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
    return None if isinstance(value, torch._C.Generator) else value


def _layout(tensor: Tensor) -> Layout:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.itemsize if tensor.numel() else 0
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, size)
