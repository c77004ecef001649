"""Process groups. Gloo stands in for NCCL, and refuses CPU tensors wherever NCCL would."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from ..errors import DeviceError
from .placement import CPU

_init_process_group, _new_group = dist.init_process_group, dist.new_group
_gpu_only: weakref.WeakSet = weakref.WeakSet()


def _is_nccl_alone(backend: object) -> bool:
    return "nccl" in str(backend).lower() and "cpu:" not in str(backend).lower()


def init_process_group(
    backend: str | None = None, *args: Any, device_id: Any = None, **kwargs: Any
) -> None:
    _init_process_group("gloo", *args, **kwargs)
    if _is_nccl_alone(backend):
        _gpu_only.add(dist.group.WORLD)


def new_group(
    ranks: Any = None, timeout: Any = None, backend: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    kwargs.pop("device_id", None)
    group = _new_group(ranks, timeout, "gloo", *args, **kwargs)
    gpu_only = dist.group.WORLD in _gpu_only if backend is None else _is_nccl_alone(backend)
    if gpu_only and isinstance(group, dist.ProcessGroup):
        _gpu_only.add(group)
    return group


def object_device(group: Any = None) -> str:
    """Where collectives on Python objects put their bytes."""
    return "cuda" if (group or dist.group.WORLD) in _gpu_only else "cpu"


def check_collective(name: str, args: tuple, home: int) -> None:
    if home != CPU or type(home) is not int or "barrier" in name:
        return
    boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    if dist.ProcessGroup.unbox(boxed) in _gpu_only:
        operands = args[0] if isinstance(args[0], list) else args[:1]
        raise DeviceError("No backend type associated with device type cpu", "mix", operands)
