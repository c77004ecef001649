"""Hashes of tensors and datasets, so that ranks can be compared without sending their data."""

import ctypes
import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..simulator.placement import unsimulated
from ..simulator.shapes.hollow import lacks_values

SAMPLED = 1024  # about this many values of each row are hashed


def is_plain(value: object) -> bool:
    """Whether it is a dense tensor with values of its own: not sharded, sparse or being traced."""
    with torch._C.DisableTorchFunction():
        return (
            isinstance(value, Tensor)
            and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
            and not torch.nn.parameter.is_lazy(value)
            and value.layout is torch.strided
            and not (value.is_meta or value.is_nested or value.is_quantized)
            and not (torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state())
            and (value.untyped_storage().nbytes() > 0 or not value.numel())
        )


def has_values(value: Any) -> bool:
    """Whether it is plain, and its values are not stand-ins, as under --shapes-only."""
    return is_plain(value) and not lacks_values(value)


def batched(value: object, depth: int = 3) -> Iterator[Tensor]:
    """Yields the tensors in a nested batch that have at least one dimension."""
    if isinstance(value, Tensor):
        if is_plain(value) and value.dim() and value.numel():
            yield value
    elif isinstance(value, Mapping | list | tuple) and depth:
        for item in itertools.islice(value.values() if isinstance(value, Mapping) else value, 16):
            yield from batched(item, depth - 1)


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def row_digests(batch: object) -> list[int]:
    """One hash per sample, over all tensors that have as many rows as the first."""
    with unsimulated():
        tensors = list(batched(batch))
        if not all(map(has_values, tensors)):
            return []
        parts = [_rows(tensor) for tensor in tensors if len(tensor) == len(tensors[0])]
    return [digest(b"".join(row)) for row in zip(*parts, strict=True)]


def batch_digest(batch: object) -> int:
    with unsimulated():
        return digest(b"".join(_rows(tensor.reshape(1, -1))[0] for tensor in batched(batch)))


def _rows(tensor: Tensor) -> list[bytes]:
    rows = tensor.detach().reshape(len(tensor), -1)
    sample = rows[:, :: rows.shape[1] // SAMPLED | 1].clone(memory_format=torch.contiguous_format)
    data, width = ctypes.string_at(sample.data_ptr(), sample.nbytes), sample[0].nbytes
    return [data[start : start + width] for start in range(0, len(data), width)]


def object_digest(value: object) -> int:
    """A hash of a dataset's settings and data. It reads only the start of each list."""
    return digest(repr(list(itertools.islice(_traits(value, 4), 2000))).encode())


def _traits(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, str | bytes):
        yield value[:200]
    elif isinstance(value, int | float | range | os.PathLike):
        yield value
    elif isinstance(value, Tensor):
        yield batch_digest(value) if has_values(value) else None
    elif type(value).__name__ in ("ndarray", "memmap"):
        yield value.shape, repr(value.flat[:: value.size // 64 | 1].tolist())
    elif depth and isinstance(value, dict | list | tuple):
        yield len(value)
        for item in itertools.islice(value.values() if isinstance(value, dict) else value, 32):
            yield from _traits(item, depth - 1)
    elif depth and not callable(value):
        yield type(value).__name__
        yield from _traits(getattr(value, "__dict__", None), depth - 1)
