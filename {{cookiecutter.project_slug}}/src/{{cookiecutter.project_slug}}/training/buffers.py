"""Control over which micro-batches update buffers, such as BatchNorm's running statistics."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn


@contextlib.contextmanager
def scratch_buffers(module: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Gives the module copies of its buffers, so that what it writes to them is discarded."""
    layers = module.modules() if enabled else []
    originals = [
        (layer, name, buffer)
        for layer in layers
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False)
    ]
    copies = {id(buffer): buffer.clone() for _, _, buffer in originals}
    for layer, name, buffer in originals:
        setattr(layer, name, copies[id(buffer)])
    try:
        yield
    finally:
        for layer, name, buffer in originals:
            setattr(layer, name, buffer)


@torch.no_grad()
def broadcast_buffers(module: nn.Module) -> None:
    """Gives every rank the buffers of rank 0, in one broadcast for each dtype."""
    by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for buffer in module.buffers():
        by_dtype[buffer.dtype].append(buffer)
    for buffers in by_dtype.values():
        joined = torch.cat([buffer.flatten() for buffer in buffers])
        dist.broadcast(joined, src=0)
        parts = joined.split([buffer.numel() for buffer in buffers])
        for buffer, part in zip(buffers, parts, strict=True):
            buffer.copy_(part.view_as(buffer))
