"""What stands in for a missing value. It is the same on every rank, so they take one branch."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..events import ValueAssumed, ValuesRead, stream
from ..ops.operation import Operation
from .hollow import LARGE, is_hollow, lacks_values
from .layouts import nested

ALL = {"all", "_is_all_true"}
INDICES = {"argmax", "argmin", "max", "min", "topk", "sort", "multinomial", "kthvalue", "median"}
# The arguments whose values decide the shape of an op's result. For other such ops, all do.
DECIDES_SHAPE = {"index": "indices", "masked_select": "mask", "nonzero": "self"}


def fill(call: Operation, result: Tensor) -> Tensor:
    """Gives a small result values that pass a script's sanity checks."""
    count = result.numel()
    if result.dtype == torch.bool:
        return result.fill_(call.name in ALL)
    if result.is_floating_point() and count > 1:
        return result.copy_(_noise()[:count].view(result.shape))
    if call.name in INDICES and count > 1:  # in turn, so that a router uses all of its experts
        choices = call.inputs[0].size(-1 if call.argument("dim") is None else call.argument("dim"))
        return result.copy_(torch.arange(count).remainder(choices).view(result.shape))
    return result.fill_(result.is_floating_point() or result.is_complex())


def tame(call: Operation, result: Tensor) -> None:
    """Corrects what was computed from stand-ins, where a script would take it for a failure."""
    if result.layout is not torch.strided or result.is_nested or result.is_meta:
        return
    if call.name in (*ALL, "any") and not result.dim() and call.inputs[0].numel() > 1:
        result.fill_(call.name in ALL)
    elif result.is_floating_point() and result.itemsize > 1 and result.numel() < LARGE:
        finite = result.isfinite()
        if not finite.all():
            result.masked_fill_(~finite, 1)


def with_known_shape(call: Operation) -> Operation:
    """Restates a selection by a mask for the meta kernel. A hollow mask selects everything."""
    if call.name == "index" and any(map(_is_mask, call.args[1])):
        indices = [index for each in call.args[1] for index in _as_indices(each)]
        return Operation(call.op, (call.args[0], indices), call.kwargs)
    if call.name == "masked_select" and not call.written:
        shape = torch.broadcast_shapes(call.args[0].shape, call.args[1].shape)
        size, dtype = [_selected(call.args[1].expand(shape))], call.args[0].dtype
    elif call.name == "nonzero" and not call.written:
        size, dtype = [_selected(call.args[0]), call.args[0].dim()], torch.long
    else:
        return call
    return Operation(torch.ops.aten.empty.memory_format, (size,), {"dtype": dtype})


def note_shape(call: Operation, result: Any) -> None:
    """Announces a shape that follows from missing values."""
    deciding = call.inputs
    if call.name in DECIDES_SHAPE:
        deciding = []
        nested(deciding.append, call.argument(DECIDES_SHAPE[call.name]))
    if call.name == "index":
        deciding = list(filter(_is_mask, deciding))
    if any(map(lacks_values, deciding)):
        first = result if isinstance(result, Tensor) else result[0]
        stream.emit(ValueAssumed(f"the shape {list(first.shape)} from {call.name}"))


def note_reading(tensor: Tensor) -> None:
    """Announces that the script takes a tensor's values into a list or an array."""
    stream.emit(ValuesRead(tensor))
    if lacks_values(tensor):
        values = "zeros" if is_hollow(tensor) else "stand-ins"
        stream.emit(ValueAssumed(f"{values} for {tensor.numel()} value(s)"))


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)


def _as_indices(index: Any) -> list:
    if not _is_mask(index):
        return [index]
    return [torch.empty(_selected(index), dtype=torch.long, device="meta")] * index.dim()


def _selected(mask: Tensor) -> int:
    return mask.numel() if is_hollow(mask) else int(mask.count_nonzero())


@functools.cache
def _noise() -> Tensor:
    """Numbers that are valid as probabilities, and have a variance."""
    generator = torch._C.Generator().manual_seed(0)
    return torch.empty(LARGE, dtype=torch.float32).uniform_(0.05, 0.95, generator=generator)
