"""The state that a forward pass may update and checkpoints save: buffers, and plain attributes.

Buffers that are not persistent are constants and caches, and are left alone. An attribute, such as
a counter, is part of the state once the preflight has seen it change with every pass.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from ..devices.group import Group


def saved_buffers(module: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """The persistent buffers, as (the layer that owns it, its name there, the buffer)."""
    return [
        (layer, name, buffer)
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False)
        if name not in layer._non_persistent_buffers_set
    ]


def save_attributes(objective: nn.Module, names: Iterable[str]) -> None:
    """Makes the attributes with these dotted names part of the objective's state."""
    vars(objective)["saved_attributes"] = list(names)


def get_attributes(objective: nn.Module) -> dict[str, Any]:
    """Copies the saved attributes. One that only `forward` sets may not exist yet."""
    values = {}
    for path in vars(objective).get("saved_attributes", ()):
        layer, _, name = path.rpartition(".")
        value = getattr(objective.get_submodule(layer), name, None)
        if value is not None:
            values[path] = value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)
    return values


def set_attributes(objective: nn.Module, values: dict[str, Any], device: Any = None) -> None:
    for path in vars(objective).get("saved_attributes", ()):
        if path in values:
            layer, _, name = path.rpartition(".")
            value = move_data_to_device(values[path], device) if device else values[path]
            setattr(objective.get_submodule(layer), name, value)


@contextlib.contextmanager
def scratch_state(objective: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Gives the objective a copy of its state, so that what it writes there is discarded."""
    originals = saved_buffers(objective) if enabled else []
    attributes = get_attributes(objective) if enabled else {}
    copies = {
        buffer: buffer.clone() for _, _, buffer in originals if not nn.parameter.is_lazy(buffer)
    }
    for layer, name, buffer in originals:
        setattr(layer, name, copies.get(buffer, buffer))
    try:
        yield
    finally:
        set_attributes(objective, attributes)
        for layer, name, buffer in originals:
            current = getattr(layer, name)
            # A buffer whose shape has changed is a cache that grew, and keeps its new value.
            if buffer in copies and current is not None and current.shape == buffer.shape:
                setattr(layer, name, buffer)


def take_state(objective: nn.Module, replica: nn.Module) -> None:
    """Keeps what DataParallel's first replica has assigned. It shares only in-place updates."""
    set_attributes(objective, get_attributes(replica))
    for layer, twin in zip(objective.modules(), replica.modules(), strict=True):
        for name in layer._buffers.keys() - layer._non_persistent_buffers_set:
            layer._buffers[name] = twin._buffers[name]


@torch.no_grad()
def broadcast_state(objective: nn.Module, group: Group, device: torch.device) -> None:
    """Broadcasts rank 0's state to every rank. Buffers take one collective for each dtype."""
    if vars(objective).get("saved_attributes"):
        set_attributes(objective, group.all_gather(get_attributes(objective))[0], device)
    by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for _, _, buffer in saved_buffers(objective):
        if _is_writable(buffer):
            by_dtype[buffer.dtype].append(buffer)
    for buffers in by_dtype.values():
        joined = torch.cat([buffer.flatten() for buffer in buffers])
        dist.broadcast(joined, src=0)
        parts = joined.split([buffer.numel() for buffer in buffers])
        for buffer, part in zip(buffers, parts, strict=True):
            buffer.copy_(part.view_as(buffer))


def _is_writable(buffer: Tensor) -> bool:
    """Sparse and expanded buffers cannot be written in place, so they are taken as constants."""
    return buffer.layout == torch.strided and 0 not in buffer.squeeze().stride()
