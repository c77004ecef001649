"""Control over which micro-batches update buffers, such as BatchNorm's running statistics.

It concerns the buffers that checkpoints save. The others are constants and caches.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn


def saved_buffers(module: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Each with the layer that owns it, and its name there."""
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
            if getattr(getattr(layer, name), "shape", None) == buffer.shape:  # else a cache grew
                setattr(layer, name, buffer)


@torch.no_grad()
def broadcast_buffers(module: nn.Module) -> None:
    """Gives every rank the buffers of rank 0, in one broadcast for each dtype."""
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
    """A sparse or an expanded buffer is not, and so is a constant."""
    return buffer.layout == torch.strided and 0 not in buffer.squeeze().stride()
