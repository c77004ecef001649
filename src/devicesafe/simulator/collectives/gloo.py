"""Adds what NCCL has and gloo lacks: stacked and uneven shapes, and more reduce ops."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import DeviceError, unsupported
from ...places import stack
from ..ops.operation import Operation
from ..placement import tensors_in
from .works import finished, work_of

OPS = torch.ops.c10d
_KINDS: Any = dist.ReduceOp.RedOpType
REDUCTIONS = {int(kind): name for name, kind in _KINDS.__members__.items()}


def reduction(call: Operation) -> str | None:
    boxed = call.argument("reduce_op")
    return None if boxed is None else REDUCTIONS[boxed.op()]


def run_like_nccl(call: Operation, group: Any) -> Any:
    """Runs a collective on gloo, with the result that NCCL would give."""
    arguments = call.arguments()
    arguments.pop("config", None)  # it tunes NCCL
    if any(tensor.is_floating_point() and tensor.itemsize == 1 for tensor in call.inputs):
        unsupported("collectives on 8-bit floats")
    if call.name in ("_allgather_base", "_reduce_scatter_base"):
        arguments |= {"output_tensor": _flat(call.args[0]), "input_tensor": _flat(call.args[1])}
    if call.name.endswith("_tensor_coalesced"):
        arguments |= {name: list(map(_flat, arguments[name])) for name in ("outputs", "inputs")}
    if call.argument("dst" if call.name == "send" else "src") == group.rank():
        unsupported("a message from a rank to itself")
    if call.name == "alltoall_base" and not (call.args[3] or call.args[4]):  # no split sizes
        _require_equal_sizes(*call.args[:2])
    if call.name == "reduce_scatter":
        _require_equal_sizes(call.args[0][0], _own_part(call.args[1][0], group))
        flattened = [source.reshape(-1) for source in call.args[1][0]]
        arguments |= {"output_tensors": [_flat(call.args[0][0])], "input_tensors": [flattened]}
    if call.name == "allgather" and any(t.shape != call.args[1][0].shape for t in call.args[0][0]):
        return call.args[0], _exchange(call.args[0][0], call.args[1] * group.size(), group)
    if call.name == "gather_into_tensor":
        root = call.argument("root_rank")
        parts = [_flat(call.args[0]).tensor_split(group.size())] if root == group.rank() else []
        return call.args[0], OPS.gather_(parts, [_flat(call.args[1])], group.boxed(), root)
    if call.name == "alltoall":
        return call.args[0], _exchange(call.args[0], call.args[1], group)

    kind, results = reduction(call), list(tensors_in(call.args[:1]))
    is_integer = bool(results) and not (results[0].is_floating_point() or results[0].is_complex())
    by_hand = kind == "PREMUL_SUM" or (kind == "AVG" and is_integer)
    if by_hand:
        arguments["reduce_op"] = torch.classes.c10d.ReduceOp()  # a sum
    outcome = call.op(**arguments)
    if by_hand or (kind == "SUM" and results[0].dtype == torch.bool):
        work_of(outcome).wait()
        is_root = call.argument("root_rank") in (None, group.rank())
        for result in results if is_root else ():
            if kind == "PREMUL_SUM":
                result.mul_(_factor())
            elif kind == "AVG":
                result.div_(group.size(), rounding_mode="trunc")
            else:  # gloo has added up the bytes
                result.view(torch.uint8).clamp_(max=1)
        # Return finished work: waiting again on gloo's reduce-scatter would overwrite the result.
        done = finished(results)
        return (*outcome[:-1], done) if isinstance(outcome, tuple) else done
    return outcome


def _own_part(parts: list[Tensor], group: Any) -> Tensor:
    if len(parts) != group.size():
        message = (
            f"The list has {len(parts)} tensors, and needs one for each of {group.size()} ranks"
        )
        raise DeviceError(message, "collective")
    return parts[group.rank()]


def _require_equal_sizes(output: Tensor, source: Tensor) -> None:
    if output.numel() != source.numel():
        message = f"An output of size {output.numel()} cannot take {source.numel()} values"
        raise DeviceError(message, "collective")


def _flat(tensor: Tensor) -> Tensor:
    """A flat view in memory order, which is how NCCL reads a tensor."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _exchange(outputs: list[Tensor], sources: list[Tensor], group: Any) -> Any:
    """all_to_all, for tensors of any sizes. It returns the finished work."""
    sizes = [[tensor.numel() for tensor in tensors] for tensors in (outputs, sources)]
    _require_equal_sizes(_own_part(outputs, group), _own_part(sources, group))
    sent = torch.cat([source.reshape(-1) for source in sources])
    received = sent.new_empty(sum(sizes[0]))
    work = OPS.alltoall_base_(received, sent, group.boxed(), *sizes)
    work_of(work).wait()
    for output, values in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(values.view(output.shape))
    return finished(outputs)


def _factor() -> Any:
    """The factor of PREMUL_SUM, read from the calling frame because the dispatcher hides it."""
    options: Any = (frame.f_locals.get("opts") for frame, _ in stack())
    return next(each for each in options if hasattr(each, "reduceOp")).reduceOp.__getstate__()[1]
