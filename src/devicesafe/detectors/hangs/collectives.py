"""Describes a rank's call of a collective, so that it can be compared with the other ranks'."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ...places import Place, stack, user_lines
from ...simulator.collectives import gloo
from ...simulator.ops.operation import Operation
from ...simulator.placement import tensors_in

NAMES = {  # from c10d's op names to torch.distributed's function names
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "gather": "gather",
    "alltoall": "all_to_all",
    "reduce_scatter": "reduce_scatter",
    "recv": "recv",
}
ANY_RANK = -1


class Call(NamedTuple):
    """One rank's call of a collective. The ranks on a channel must make equal calls, in order."""

    call_id: int  # numbers the calls of one process
    channel: tuple
    ranks: tuple[int, ...]
    name: str
    detail: str  # all else that the ranks must agree on
    stack: list[Place]
    remark: str = ""
    is_nccl: bool = False
    size: int = 0  # the bytes of a send or a recv
    connects: bool = False  # it creates a group, so some of its ranks may not have started yet
    splits: tuple[list[int], list[int]] | None = None  # what all_to_all sends to and gets from each
    within: str = ""  # a library's function that the script has called, such as state_dict
    synced_logs: frozenset[Place] = frozenset()  # Lightning reduces those later, on its own

    def __str__(self) -> str:
        return " ".join(filter(None, (self.name, self.detail, self.remark)))


def public_name(call: Operation) -> str:
    name = call.name.lstrip("_")
    return next((NAMES[start] for start in NAMES if name.startswith(start)), name)


def group_ranks(group: Any) -> tuple[int, ...]:
    """The group's global ranks. Empty for a group that torch.distributed does not know."""
    return tuple(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))


def sent_tensors(call: Operation) -> list[Tensor]:
    has_outputs = call.op._schema.arguments[0].name.startswith("output")
    return list(tensors_in((call.args[1 if has_outputs else 0],)))


def describe(call_id: int, call: Operation, group: Any, ranks: tuple[int, ...]) -> Call:
    name, lines, channel = public_name(call), user_lines(stack()), (group.group_name,)
    if name in ("send", "recv"):
        peer = call.argument("dst" if name == "send" else "src")
        other = ANY_RANK if peer is None else ranks[peer]
        own = ranks[group.rank()]
        pair = (own, other) if name == "send" else (other, own)  # the sender, then the receiver
        remark = f"{'to' if name == 'send' else 'from'} rank {other}"
        channel += (*pair, call.argument("tag"))
        detail, size = _amount(call.inputs), call.inputs[0].nbytes
        return Call(call_id, channel, pair, name, detail, lines, remark, size=size)
    if "barrier" in name:
        return Call(call_id, channel, ranks, name, "", lines)
    if name == "all_to_all":
        splits = tuple(_splits(call, side, len(ranks)) for side in ("input", "output"))
        dtype = str(call.inputs[0].dtype).removeprefix("torch.")
        return Call(call_id, channel, ranks, name, f"of {dtype}", lines, splits=splits)  # type: ignore[arg-type]

    # An all-gather's parts may differ in size, as long as every rank expects the same ones.
    received = list(tensors_in(call.args[:1]))
    detail = _amount(received if name in ("all_gather", "scatter") else sent_tensors(call))
    if reduction := gloo.reduction(call):
        detail += f" with {reduction}"
    if (root := call.argument("root_rank")) is not None:
        detail += f" {'to' if name in ('reduce', 'gather') else 'from'} rank {ranks[root]}"
    return Call(call_id, channel, ranks, name, detail, lines)


def _amount(tensors: list[Tensor]) -> str:
    sizes = [tensor.numel() for tensor in tensors]
    size = sum(sizes) if len(set(sizes)) == 1 else " + ".join(map(str, sizes))
    return f"of {size} {str(tensors[0].dtype).removeprefix('torch.')}" if tensors else ""


def _splits(call: Operation, side: str, ranks: int) -> list[int]:
    if (tensors := call.argument(f"{side}_tensors")) is not None:
        return [tensor.numel() for tensor in tensors]
    whole, rows = call.argument(side), call.argument(f"{side}_split_sizes")
    row_size = whole.shape[1:].numel()
    return [count * row_size for count in rows] or [whole.numel() // ranks] * ranks
