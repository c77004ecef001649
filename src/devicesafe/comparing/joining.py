"""Packs a rank's batch, and builds from all ranks' the batch that one GPU would have had."""

import ctypes
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ..detectors.fingerprints import is_plain
from ..simulator.placement import device_of, unsimulated
from ..simulator.simulation import CPU


class Packed(NamedTuple):
    samples: list[bytes] | None  # as they were before the collate function
    batch: bytes | None  # left out where the samples say it all


class CannotJoin(Exception):
    """The batches have no dimension of samples that we could find."""


def pack(value: Any) -> bytes:
    """Like pickle, which would store all of a dataset's tensor for each view of it."""
    file = io.BytesIO()
    with unsimulated():
        _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or not is_plain(value):
            return NotImplemented
        dense = value.detach().contiguous()
        data = ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.numel() else b""
        return _tensor, (data, value.dtype, tuple(value.shape), device_of(value) != CPU)


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], is_on_gpu: bool) -> Tensor:
    with unsimulated():
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor.cuda() if is_on_gpu else tensor


def is_tensors(value: Any) -> bool:
    """Whether a batch that a dataset has made itself is one that `concatenate` understands."""
    if isinstance(value, Mapping | list | tuple):
        return all(map(is_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) or (isinstance(value, Tensor) and value.dim() > 0)


def join(parts: list[Packed], collate: Callable) -> Any:
    if any(part.samples is None for part in parts):
        return _concatenate([pickle.loads(part.batch or b"") for part in parts])
    by_rank = [part.samples or [] for part in parts]
    joint = collate([pickle.loads(sample) for samples in by_rank for sample in samples])
    whole = [part.batch for part in parts if part.batch]
    if collate is default_collate or len(whole) < len(parts):
        return joint
    batches = list(map(pickle.loads, whole))
    again = (collate(list(map(pickle.loads, samples))) for samples in by_rank)
    if not all(map(_are_equal, again, batches)):
        _lay_over(joint, batches)  # it draws noise, as masking tokens or mixing images does
    return joint


def reproduces(part: Packed, indices: list, dataset: Any, collate: Callable) -> bool:
    """Whether loading a rank's batch again gives the same, as it does without augmentation."""
    if not part.samples or not isinstance(indices, list):
        return False
    try:
        samples = [dataset[index] for index in indices]
    except (IndexError, KeyError, NotImplementedError):  # the rank had a dataset of its own
        return False
    recorded = (
        pickle.loads(part.batch) if part.batch else collate(list(map(pickle.loads, part.samples)))
    )
    return _are_equal(collate(samples), recorded)


def _are_equal(one: Any, other: Any) -> bool:
    return list(map(pack, _tensors(one))) == list(map(pack, _tensors(other)))


def _concatenate(batches: list[Any]) -> Any:
    first = batches[0]
    if isinstance(first, Tensor):
        if len({batch.shape[1:] for batch in batches}) > 1:
            raise CannotJoin
        return torch.cat(batches)
    if isinstance(first, Mapping):
        make: Any = type(first)
        return make({key: _concatenate([batch[key] for batch in batches]) for key in first})
    if isinstance(first, str) or all(isinstance(item, str) for item in first):
        return first if isinstance(first, str) else [item for batch in batches for item in batch]
    columns = [_concatenate(list(column)) for column in zip(*batches, strict=False)]
    return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)


def _lay_over(joint: Any, batches: list[Any]) -> None:
    """Copies each rank's rows into the joint batch, which supplies any further padding."""
    for target, *sources in zip(_tensors(joint), *map(_tensors, batches), strict=False):
        if not target.dim() or sum(map(len, sources)) != len(target):
            if any(not source.equal(sources[0]) for source in sources):
                raise CannotJoin
            target.data = sources[0]
            continue
        for rows, source in zip(target.split(list(map(len, sources))), sources, strict=True):
            rows[tuple(slice(size) for size in source.shape)] = source


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for item in items for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
