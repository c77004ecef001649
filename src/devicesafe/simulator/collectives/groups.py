"""Makes a ProcessGroup's attributes look like NCCL's, since libraries pick devices by them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..simulation import thread
from ..stand_ins import returns
from .distributed import Nccl, nccl_groups
from .works import Batch, work_of

_REAL = dict(vars(dist.ProcessGroup))


def add_to_batch(nccl: Nccl | None, outcome: Any) -> None:
    """Keeps a collective's work, if a coalesced block is open."""
    if nccl and nccl.batch is not None:
        nccl.batch.append(work_of(outcome))


def _start_coalescing(nccl: Nccl, device: torch.device) -> None:
    nccl.batch = []


def _end_coalescing(nccl: Nccl, device: torch.device) -> Batch:
    works, nccl.batch = nccl.batch or [], None
    return Batch(works)


def _device_types(nccl: Nccl) -> list[torch.device]:
    return [torch.device("cuda"), *([torch.device("cpu")] if nccl.takes_cpu else [])]


def _bound_device(nccl: Nccl) -> torch.device | None:
    return None if nccl.bound is None else torch.device("cuda", nccl.bound)


def _for_nccl(name: str, simulated: Callable) -> Any:
    """Wraps an attribute, so that `simulated` answers for the groups that stand in for NCCL."""
    real = _REAL[name]
    is_property = isinstance(real, property)

    def answer(group: Any, *args: Any, **kwargs: Any) -> Any:
        if group in nccl_groups and not thread.shows_real_devices:
            return simulated(nccl_groups[group], *args, **kwargs)
        return real.__get__(group) if is_property else real.__get__(group)(*args, **kwargs)

    return property(answer, real.fset) if is_property else answer


_SIMULATED: dict[str, Callable] = {
    "name": returns("nccl"),
    "_get_backend_name": returns("nccl"),
    "_device_types": _device_types,
    "bound_device_id": _bound_device,
    "_start_coalescing": _start_coalescing,
    "_end_coalescing": _end_coalescing,
}
ATTRIBUTES = {
    name: _for_nccl(name, simulated) for name, simulated in _SIMULATED.items() if name in _REAL
}
