"""Replaces the C++ scatter, gather and broadcast under DataParallel. The rest is torch's own."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import DeviceError
from ..placement import device_of, move
from ..simulation import CPU, gpu_index, thread


def scatter(tensor: Tensor, devices: Sequence[int], sizes: Any, dim: int, streams: Any) -> list:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [_send(c, i, non_blocking=True) for c, i in zip(chunks, devices, strict=False)]


def gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    index = thread.current if destination is None else destination
    with torch.autocast("cuda", enabled=False):  # C++ copies, which autocast leaves alone
        return torch.cat([_send(t, index).to(tensors[0].dtype) for t in tensors], dim)


def broadcast(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int = 0) -> list:
    """As in C++, the first device gets the originals, so its in-place updates are kept."""
    if any(device_of(tensor) != devices[0] for tensor in tensors):
        raise DeviceError(f"All tensors must be on devices[0]: {devices[0]}")
    copies = [[_send(t.detach(), index, copy=True) for t in tensors] for index in devices[1:]]
    return [list(tensors), *copies]


def broadcast_one(tensor: Tensor, devices: Sequence[int]) -> list:
    return [_send(tensor, index) for index in devices]


def reduce_add(rows: Sequence[Sequence[Tensor]], destination: int, buffer_size: int = 0) -> tuple:
    columns = ([_send(t, destination) for t in column] for column in zip(*rows, strict=True))
    return tuple(functools.reduce(torch.add, column) for column in columns)


def group_by_device(lists: Sequence[Sequence[Any]], with_indices: bool = False) -> dict:
    """Groups tensors for foreach optimizers. C++ would put all virtual GPUs in one group."""
    groups: dict[tuple, list[int]] = {}
    for position, tensor in enumerate(lists[0]):
        groups.setdefault((tensor.device, tensor.dtype), []).append(position)
    grouped = {}
    for key, positions in groups.items():
        tensors = [[row[i] for i in positions] if row else [] for row in lists]
        grouped[key] = tensors, positions if with_indices else []
    return grouped


def _send(tensor: Tensor, index: int, **options: Any) -> Tensor:
    """Moves the tensor, after checking that such a GPU exists."""
    return move(tensor, index if index == CPU else gpu_index(index), **options)
