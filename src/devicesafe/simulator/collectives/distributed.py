"""Creates process groups. A group that asks for NCCL runs on gloo, and reports itself as NCCL."""

import atexit
import inspect
import os
import time
import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from urllib.parse import parse_qsl

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ...errors import DeviceError, DeviceValueError
from ...internals import original
from ..events import WorldConnects, stream
from ..simulation import device_index, simulations, start_driver, temporarily, thread
from ..stand_ins import refuses, returns

_init_process_group = original("torch.distributed:init_process_group")
_new_group = original("torch.distributed:new_group")
# torch 2.16 has rewritten ProcessGroupNCCL, and the new one is stricter.
IS_REWRITTEN = torch.__version__ >= (2, 16)  # type: ignore[operator]


@dataclass
class Nccl:
    """A group whose GPU tensors would go through NCCL."""

    takes_cpu: bool  # it has a second back end for CPU tensors
    bound: int | None  # the only GPU that it takes
    was_given_gpu: bool  # by a device_id
    peers: dict[str, int] | None = None  # the other ranks, by the GPU that each first used
    batch: list[Any] | None = None  # the work begun since _start_coalescing


nccl_groups: weakref.WeakKeyDictionary[Any, Nccl] = weakref.WeakKeyDictionary()
_splits: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # counted by parent


def init_process_group(
    backend: str | None = None, *args: Any, device_id: Any = None, **kwargs: Any
) -> None:
    device = torch.device("cuda", device_id) if type(device_id) is int else device_id
    if device is not None and device.type == "cuda" and device.index is None:
        raise DeviceValueError("Please use a device_id with index.")
    with temporarily(thread, "in_lazy_call", True):  # C++ connects, and torch.cuda does not start
        bound = device_index(device) if device is not None and device.type == "cuda" else None
    if bound is not None:
        start_driver()
    backend = dist.Backend(backend or ("undefined" if bound is None else "nccl"))
    _announce(backend, *args, **kwargs)
    atexit.unregister(let_gloo_finish)  # once is enough
    atexit.register(let_gloo_finish)
    if not _uses_nccl(backend):
        return _init_process_group(backend, *args, **kwargs)
    kwargs.pop("pg_options", None)
    _init_process_group("gloo", *args, **kwargs)
    _present_as_nccl(dist.group.WORLD, backend, bound)


def new_group(
    ranks: Any = None,
    timeout: Any = None,
    backend: str | None = None,
    pg_options: Any = None,
    *args: Any,
    device_id: Any = None,
    **kwargs: Any,
) -> Any:
    backend = dist.Backend(backend or dist.get_backend())
    # If torch saw the bound GPU, it would try to split that GPU's NCCL communicator.
    with temporarily(thread, "shows_real_devices", True):
        if not _uses_nccl(backend):
            return _new_group(ranks, timeout, backend, pg_options, *args, **kwargs)
        group = _new_group(ranks, timeout, "gloo", None, *args, **kwargs)
    if isinstance(group, dist.ProcessGroup):
        world = nccl_groups.get(dist.group.WORLD)
        inherited = world.bound if world and world.was_given_gpu else None
        _present_as_nccl(group, backend, device_id.index if device_id else inherited)
    return group


def split_group(
    parent_pg: Any = None,
    split_ranks: list[list[int]] | None = None,
    timeout: Any = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """Creates this rank's subgroup with new_group, without waiting for ranks outside it."""
    if not split_ranks or not all(split_ranks):
        raise ValueError("split_ranks cannot be None or empty")
    if c10d._get_default_group().bound_device_id is None:
        message = "No device associated with the default pg, not safe to split any process groups"
        raise DeviceError(message, "collective")
    parent = parent_pg or c10d._get_default_group()
    members = dist.get_process_group_ranks(parent)
    _splits[parent] = _splits.get(parent, 0) + 1
    part = next((part for part in split_ranks if parent.rank() in part), None)
    if part is None:
        return None
    # torch's own name would count this rank's groups, of which the others may have fewer.
    name = f"{parent.group_name}:split{_splits[parent]}:{min(part)}"
    with temporarily(c10d, "_process_group_name", returns(name)):
        return new_group(
            [members[rank] for rank in part],
            timeout,
            backend or dist.get_backend(parent),
            use_local_synchronization=True,
            group_desc=group_desc,
        )


def free_reducer_first(model: torch.nn.Module) -> None:
    """DDP's finalizer, which keeps the C++ reducer from being the last to hold the group.

    The last holder joins gloo's threads, which may need the GIL. The group's Python object
    releases the GIL for that, and the reducer does not, so it would hang.
    """
    for name in ("logger", "reducer"):  # the logger holds the reducer
        vars(model).pop(name, None)


def _announce(*args: Any, **kwargs: Any) -> None:
    """Emits WorldConnects with the rank, size and address that init_process_group will use."""
    given = inspect.signature(_init_process_group).bind(*args, **kwargs).arguments
    address, _, query = (given.get("init_method") or "env://").partition("?")
    known = {key.lower(): os.environ.get(key, -1) for key in ("RANK", "WORLD_SIZE")}
    known |= dict(parse_qsl(query)) | {key: given[key] for key in known if given.get(key, -1) != -1}
    rank, size = int(known["rank"]), int(known["world_size"])
    if address == "env://":
        address = os.environ.get("MASTER_PORT", "")
    if 0 <= rank < size and given["backend"] != "fake" and not dist.is_initialized():
        stream.emit(WorldConnects(rank, size, address if given.get("store") is None else "store"))


def let_gloo_finish() -> None:
    """Gives gloo's threads time to free their last collective, which holds the simulator's modes.

    That takes the GIL, and a thread that asks for it once Python is shutting down aborts the
    process. torch has no way to wait for these threads while the group lives.
    """
    time.sleep(0.2)


def _uses_nccl(backend: str) -> bool:
    return "nccl" in str(c10d.BackendConfig(backend))  # type: ignore[arg-type]


def _present_as_nccl(group: Any, backend: Any, bound: int | None) -> None:
    config = c10d.BackendConfig(backend)
    was_given_gpu, gpus = bound is not None, simulations[-1].visible(fix=False)
    if IS_REWRITTEN and not was_given_gpu and gpus:
        bound = int(os.environ.get("LOCAL_RANK", dist.get_rank())) % len(gpus)
    nccl_groups[group] = Nccl("cpu" in config.device_backend_map, bound, was_given_gpu)
    c10d._world.pg_map[group] = backend, c10d._world.pg_map[group][1]
    c10d._world.pg_backend_config[group] = str(config)


class _ProcessGroupNCCL:
    """A stand-in for CPU builds, which lack the class. A script may still set its options."""

    __init__ = refuses("a ProcessGroupNCCL made by hand")

    class Options(SimpleNamespace):
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.config, self.is_high_priority_stream = SimpleNamespace(), is_high_priority_stream
            self._timeout = None  # a device mesh passes it on


NCCL_CLASS = getattr(dist, "ProcessGroupNCCL", _ProcessGroupNCCL)
MAKERS = {
    "init_process_group": init_process_group,
    "new_group": new_group,
    "split_group": split_group,
}
GROUPS = {**MAKERS, "is_nccl_available": lambda: True}
