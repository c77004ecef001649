"""Runs an op in a simulation of shapes alone: it is computed only if all of it is small."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from ...blame import pass_on
from ..events import ValueAssumed, stream
from ..ops.operation import Operation
from ..placement import storage_notes, tensors_in
from ..simulation import thread
from . import assumptions
from .hollow import LACKS_VALUES, LARGE, hollow_out, is_hollow, is_large, lacks_values, mark
from .layouts import Layout, Layouts, Operand, check_dtypes, layouts_of, nested

Compute = Callable[[Operation], Any]
OVERWRITING = {"copy", "fill", "zero", "normal", "uniform", "random"}  # if they work in place
READ_NO_VALUES = {"profiler", "_c10d_functional"}  # of the latter, only the waits come here
COMPARING = {"equal", "allclose"}


def run(call: Operation, compute: Compute) -> Any:
    tags = call.op.tags
    is_view = call.op.is_view or (torch.Tag.inplace_view in tags and "resize" not in call.name)
    if is_view or call.op.namespace in READ_NO_VALUES:
        return compute(call)
    missing = list(filter(lacks_values, _read_by(call)))
    if missing and torch.Tag.data_dependent_output in tags:
        is_comparison = call.name in COMPARING
        value = call.args[0].shape == call.args[1].shape if is_comparison else compute(call)
        stream.emit(ValueAssumed(str(round(value, 3) if type(value) is float else value)))
        return value

    has_open_shape = torch.Tag.dynamic_output_shape in tags
    layouts = None
    if (missing or not thread.loads_data or any(map(is_hollow, call.written))) and _is_dense(call):
        layouts = layouts_of(assumptions.with_known_shape(call) if has_open_shape else call)
    if layouts and _is_too_large(call, layouts, missing):
        check_dtypes(call, compute)
        result = _invent(call, layouts)
    elif not layouts and call.op.namespace != "aten" and any(map(is_hollow, call.inputs)):
        result = _compute(call, _cpu_kernel, None, True)  # such as FSDP's, which fills its buffers
    else:
        result = _compute(call, compute, layouts, bool(missing))
    if missing and has_open_shape:
        assumptions.note_shape(call, result)
    return result


class _InsideKernel(TorchDispatchMode):
    """Follows the ops that another library's kernel calls, if it has no meta kernel to ask."""

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        call = Operation(op, args, kwargs or {})
        return run(call, lambda call: pass_on(call.op, *call.args, **call.kwargs))


def _cpu_kernel(call: Operation) -> Any:
    below_python = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    with _InsideKernel():
        return pass_on(call.op.redispatch, below_python, *call.args, **call.kwargs)


def _read_by(call: Operation) -> list[Tensor]:
    """The operands whose values matter."""
    if call.name.endswith("_like") or call.name.startswith(("new_", "is_", "sym_")):
        return []
    if call.name in OVERWRITING and call.written and _fills_its_storage(call.written[0]):
        return [tensor for tensor in call.inputs if tensor is not call.written[0]]
    return call.inputs


def _is_dense(call: Operation) -> bool:
    return call.kwargs.get("device") != torch.device("meta") and all(
        tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and not torch.nn.parameter.is_lazy(tensor)
        for tensor in call.inputs
    )


def _is_too_large(call: Operation, layouts: Layouts, missing: list[Tensor]) -> bool:
    results = (*layouts.new, *layouts.written)
    return (
        any(is_large(each.dtype, each.shape.numel()) for each in results)
        or any(map(is_hollow, (*missing, *call.written)))
        or (bool(missing) and "backward" in call.name)  # it would trust what forward has saved
    )


def _compute(call: Operation, compute: Compute, layouts: Layouts | None, is_assumed: bool) -> Any:
    try:
        result = compute(call)
    except (RuntimeError, IndexError, ValueError):
        if not (is_assumed and layouts):
            raise
        check_dtypes(call, compute)
        return _invent(call, layouts)  # the stand-ins were at fault, as for a Cholesky factor
    if is_assumed:
        for tensor in tensors_in((result, call.written)):
            assumptions.tame(call, mark(tensor))
    elif call.written and call.name in OVERWRITING and _fills_its_storage(call.written[0]):
        storage_notes(call.written[0]).pop(LACKS_VALUES, None)
    return result


def _invent(call: Operation, layouts: Layouts) -> Any:
    """Makes results of the right shapes. What the op would write in place is only marked."""
    for tensor, layout in zip(call.written, layouts.written, strict=True):
        storage = tensor.untyped_storage()
        size = int(tensor.storage_offset()) * tensor.itemsize + layout.size
        frees_ram = storage.resizable() and tensor.numel() >= LARGE and _fills_its_storage(tensor)
        if frees_ram or size > storage.nbytes():
            hollow_out(storage, size)
        if tensor.shape != layout.shape:
            tensor.as_strided_(layout.shape, layout.strides)
        mark(tensor)

    def make(part: Any) -> Any:
        if type(part) is Operand:
            return call.written[part.position]
        return _new_tensor(call, part) if type(part) is Layout else part

    return nested(make, layouts.result)


def _new_tensor(call: Operation, layout: Layout) -> Tensor:
    if layout.shape.numel() < LARGE:
        small = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype)
        return mark(assumptions.fill(call, small))
    storage = hollow_out(UntypedStorage(0), layout.size)
    empty = torch.empty(0, dtype=layout.dtype)
    return torch._C.TensorBase.set_(empty, storage, 0, layout.shape, layout.strides)


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.nbytes == tensor.untyped_storage().nbytes()
