"""Control over which micro-batches update buffers, such as BatchNorm's running statistics.

Only persistent buffers, which checkpoints save, are handled. The others are constants and caches.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn


def saved_buffers(module: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """The persistent buffers, as (the layer that owns it, its name there, the buffer)."""
    return [
        (layer, name, buffer)
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False)
        if name not in layer._non_persistent_buffers_set
    ]


@contextlib.contextmanager
def scratch_buffers(module: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Gives the module copies of its buffers, so that what it writes to them is discarded."""
    originals = saved_buffers(module) if enabled else []
    copies = {buffer: buffer.clone() for _, _, buffer in originals}
    for layer, name, buffer in originals:
        setattr(layer, name, copies[buffer])
    try:
        yield
    finally:
        for layer, name, buffer in originals:
            current = getattr(layer, name)
            # A buffer whose shape has changed is a cache that grew, and keeps its new value.
            if current is not None and current.shape == buffer.shape:
                setattr(layer, name, buffer)


@torch.no_grad()
def broadcast_buffers(module: nn.Module) -> None:
    """Broadcasts rank 0's buffers to every rank, in one collective for each dtype."""
    by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for _, _, buffer in saved_buffers(module):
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
