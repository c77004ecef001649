"""Collectives under --shapes-only. Large ones wait for their ranks, and move no data."""

from typing import Any

import torch

from ...errors import DeviceError
from ..ops.operation import Operation
from ..placement import tensors_in
from ..shapes.hollow import is_large, lacks_values, mark
from . import works
from .gloo import OPS


def moves_no_data(call: Operation) -> bool:
    """Decides by sizes that every rank knows, since all of them must decide alike."""
    if not call.inputs or call.argument("process_group") is None:
        return False
    dtype = call.inputs[0].dtype
    if call.name.startswith("alltoall"):  # no rank knows what the others exchange
        return dtype.is_floating_point
    if call.name in ("gather", "scatter", "gather_into_tensor"):  # only the root has all parts
        return is_large(dtype, min(filter(None, map(torch.numel, call.inputs)), default=0))
    sides = (sum(t.numel() for t in tensors_in((side,))) for side in call.args[:2])
    return is_large(dtype, max(sides))


def run(call: Operation, group: Any) -> Any:
    """Exchanges one number in the collective's place."""
    outputs, token = list(tensors_in(call.args[:1])), [torch.zeros(1)]
    if call.name in ("send", "recv", "recv_any_source"):
        boxed = call.op(token, *call.args[1:], **call.kwargs)
    else:
        _check_sizes(call, group)
        _, boxed = OPS.allreduce_(token, group.boxed(), torch.classes.c10d.ReduceOp(), None)
        boxed = works.giving(works.work_of(boxed), outputs)
    for tensor in outputs if call.name != "send" else ():
        mark(tensor)
    works.present_as_nccl(works.work_of(boxed), outputs)
    return (call.args[0], boxed) if len(call.op._schema.returns) > 1 else boxed


def pass_on_marks(call: Operation) -> None:
    """Marks what a small collective receives, if what this rank sends lacks values."""
    has_outputs = call.op._schema.arguments[0].name.startswith("output")
    if has_outputs and any(map(lacks_values, tensors_in(call.args[1:2]))):
        for tensor in tensors_in(call.args[:1]):
            mark(tensor)


def _check_sizes(call: Operation, group: Any) -> None:
    """What gloo would have checked: a list has a tensor for each rank."""
    for rows in filter(lambda side: isinstance(side, list), call.args[:2]):
        for row in filter(lambda row: isinstance(row, list), rows):
            if len(row) != group.size():
                message = f"The list has {len(row)} tensors, and there are {group.size()} ranks"
                raise DeviceError(message, "collective")
