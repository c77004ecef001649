"""Runs collectives, and raises NCCL's errors for what only gloo would accept."""

import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...blame import pass_on
from ...errors import DeviceError, DeviceTypeError, DeviceValueError
from ..events import CollectiveIssued, CollectiveStarts, StillConnecting, stream
from ..ops.operation import Operation
from ..ops.rules import common_device
from ..placement import tensors_in
from ..simulation import CPU, is_known, simulations
from . import gloo, groups, without_data, works
from .distributed import IS_REWRITTEN, Nccl, nccl_groups

NO_DTYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
WrongDtype = DeviceError if IS_REWRITTEN else DeviceTypeError
# Before the rewrite these pass through a buffer, so the tensors in their lists may have any layout.
BUFFERED = {
    "allgather": "output_tensors",
    "reduce_scatter": "input_tensors",
    "scatter": "input_tensors",
}
POINT_TO_POINT = ("send", "recv", "recv_any_source")


def run(call: Operation) -> tuple[int, Any]:
    """Runs one of torch.distributed's ops, and returns its device and its result."""
    boxed = call.argument("process_group")
    group = None if boxed is None else dist.ProcessGroup.unbox(boxed)
    nccl = None if group is None else nccl_groups.get(group)
    if nccl and call.name == "monitored_barrier" and not nccl.takes_cpu:
        raise DeviceValueError("monitored_barrier is only implemented for GLOO", "collective")
    lists = None if IS_REWRITTEN else call.argument(BUFFERED.get(call.name, ""))
    buffered = {id(tensor) for row in lists or () for tensor in row}
    direct = [tensor for tensor in call.inputs if id(tensor) not in buffered]
    device_id = common_device(call.name, direct if nccl else call.inputs)
    through_nccl = False
    if nccl and "barrier" not in call.name:
        if device_id == CPU and is_known(device_id) and not nccl.takes_cpu:
            raise DeviceError("No backend type associated with device type cpu", "mix", direct)
        if through_nccl := device_id != CPU:
            _check_tensors(call, direct)
    if group is not None:
        for peer in filter(None, map(call.argument, ("src", "dst", "root_rank"))):
            if peer not in range(group.size()):
                message = f"There is no rank {peer} in a group of {group.size()}"
                raise DeviceValueError(message, "collective")
        is_first = bool(nccl and nccl.peers is None and through_nccl and is_known(device_id))
        blocks = is_first and call.name not in POINT_TO_POINT
        stream.emit(CollectiveStarts(call, group, device_id, blocks))
    if nccl and through_nccl:
        _check_device(call, group, nccl, device_id)
        _check_sizes(call, group)
    if simulations[-1].shapes_only and without_data.moves_no_data(call):
        result = without_data.run(call, group)
    elif through_nccl:
        result = _run_on_gloo(call, group)
    else:
        result = pass_on(call.op, *call.args, **call.kwargs)
    if simulations[-1].shapes_only:
        without_data.pass_on_marks(call)
    groups.add_to_batch(nccl, result)
    stream.emit(CollectiveIssued(result))
    return device_id, result


def _run_on_gloo(call: Operation, group: Any) -> Any:
    with works.standing_in():
        outcome = gloo.run_like_nccl(call, group)
    outputs, in_place = list(tensors_in(call.args[:1])), call.name in ("allreduce", "broadcast")
    works.present_as_nccl(works.work_of(outcome), outputs, has_future=in_place)
    return outcome


def _check_tensors(call: Operation, direct: list[Tensor]) -> None:
    for tensor in direct:
        if tensor.is_sparse:
            raise DeviceError("NCCL does not support sparse tensors", "collective", [tensor])
        is_dense = call.name in POINT_TO_POINT and torch._debug_has_internal_overlap(tensor) == 0
        if not (is_dense or tensor.is_contiguous(memory_format=_layout(tensor))):
            raise DeviceValueError("Tensors must be contiguous", "collective", [tensor])
        lacks_complex = IS_REWRITTEN and "reduce_scatter" in call.name
        if tensor.dtype in NO_DTYPES or (lacks_complex and tensor.is_complex()):
            message = f"Input tensor data type is not supported for NCCL: {tensor.dtype}"
            raise WrongDtype(message, "collective", [tensor])
    if call.name.endswith("_base") and len({tensor.dtype for tensor in direct}) > 1:
        raise DeviceTypeError("output tensor must have the same type as input tensor", "collective")
    reduction = gloo.reduction(call)
    if reduction in ("BAND", "BOR", "BXOR"):
        raise DeviceValueError(f"Cannot use ReduceOp.{reduction} with NCCL", "collective")
    if reduction == "PREMUL_SUM" and not direct[0].is_floating_point():
        raise WrongDtype("PreMulSum needs a floating dtype", "collective")
    if reduction == "AVG" and direct[0].dtype == torch.bool:
        raise DeviceTypeError("Cannot use ReduceOp.AVG with boolean inputs", "collective")


def _check_sizes(call: Operation, group: Any) -> None:
    if call.name in ("_allgather_base", "_reduce_scatter_base"):
        output, source = call.args[:2]
        whole, part = (output, source) if "gather" in call.name else (source, output)
        if whole.numel() != part.numel() * group.size():
            message = "one tensor's size must be equal to world_size times the other's"
            raise DeviceValueError(message, "collective")


def _layout(tensor: Tensor) -> torch.memory_format:
    """The memory format to test for contiguity. NCCL accepts channels_last too."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    usual = tensor.is_contiguous() or tensor.dim() not in formats
    return torch.contiguous_format if usual else formats[tensor.dim()]


def _check_device(call: Operation, group: Any, nccl: Nccl, device_id: int) -> None:
    if not is_known(device_id):
        return
    if not nccl.was_given_gpu and call.name not in POINT_TO_POINT:  # all ranks take part
        _require_own_gpu(call, group, nccl, device_id)
    if nccl.bound not in (None, device_id):
        message = (
            f"Tensor found on device cuda:{device_id} but backend constrained to cuda:{nccl.bound}"
        )
        if not nccl.was_given_gpu:
            message += ". Without a device_id, a group takes the GPU of LOCAL_RANK, or of the rank"
        raise DeviceError(message, "collective", call.inputs[:1])
    if nccl.was_given_gpu and call.name not in POINT_TO_POINT:
        _require_own_gpu(call, group, nccl, device_id)


def _require_own_gpu(call: Operation, group: Any, nccl: Nccl, device_id: int) -> None:
    gpu = f"GPU {simulations[-1].visible()[device_id]} of node {node()}"
    if nccl.peers is None:
        store = dist.PrefixStore("first gpu", group.get_group_store())
        store.set(str(group.rank()), gpu)
        others = (rank for rank in range(group.size()) if rank != group.rank())
        timeout = group._get_backend(torch.device("cpu")).options._timeout
        keys = [str(rank) for rank in range(group.size())]
        deadline = time.monotonic() + timeout.total_seconds()
        while not store.check(keys) and time.monotonic() < deadline:
            stream.emit(StillConnecting())
            time.sleep(0.01)
        store.wait(keys, timedelta(seconds=1))  # it raises torch's own error
        nccl.peers = {store.get(str(rank)).decode(): rank for rank in others}
    if gpu in nccl.peers:
        ranks = f"rank {group.rank()} and rank {nccl.peers[gpu]}"
        message = f"ncclInvalidUsage: Duplicate GPU detected: {ranks} both on {gpu}"
        raise DuplicateGpu(message, "collective", call.inputs[-1:])


def node() -> str:
    """The simulated node's id. Nodes share this machine, but each has its own virtual GPUs."""
    names = ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID")
    return next((os.environ[name] for name in names if name in os.environ), "0")


class DuplicateGpu(DeviceError, dist.DistBackendError):
    """Two ranks of a group are on one GPU."""
