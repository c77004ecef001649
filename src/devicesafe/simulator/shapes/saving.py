"""Saves tensors that lack values without their bytes, and maps large files in place of reading."""

import json
import mmap
import os
import struct
import zipfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..placement import is_wrapper, unsimulated
from ..simulation import simulations, temporarily, thread
from .hollow import LARGE, PRIVATE_PAGES, lacks_values, mark, storage_on

MAPPED_FROM = 2**26  # bytes


def tensor_without_values(sample: Tensor, shape: list[int], strides: list[int]) -> Tensor:
    """Unpickles a tensor. `sample` has its dtype and device, and its stand-ins if it is small."""
    if not (simulations and simulations[-1].shapes_only):
        raise RuntimeError("this tensor was saved by a run with --shapes-only, and has no values")
    return mark(sample if list(sample.shape) == shape else sample.new_empty_strided(shape, strides))


def reduce(original: Callable, tensor: Tensor, protocol: int) -> tuple:
    if is_wrapper(tensor) or tensor.layout is not torch.strided or not lacks_values(tensor):
        return original(tensor, protocol)
    sample = tensor.new_zeros(tensor.shape if tensor.numel() < LARGE else 0).as_subclass(Tensor)
    if sample.numel():
        with unsimulated():
            sample.copy_(tensor)
    return tensor_without_values, (sample, list(tensor.shape), list(tensor.stride()))


def load(original: Callable, f: Any, *args: Any, **kwargs: Any) -> Any:
    """torch.load. A real run's weights are mapped, and take no RAM unless they are read."""
    with temporarily(thread, "maps_a_file", bool(kwargs.get("mmap"))):
        is_path = isinstance(f, str | os.PathLike) and os.path.isfile(f)
        if is_path and os.path.getsize(f) > MAPPED_FROM and zipfile.is_zipfile(f):
            kwargs["mmap"] = True
        return original(f, *args, **kwargs)


def map_file(original: Callable, filename: Any, shared: bool = False, nbytes: int = 0) -> Any:
    """UntypedStorage.from_file, also for a file that is larger than the machine's RAM."""
    if shared or nbytes < MAPPED_FROM:
        return original(filename, shared, nbytes)
    with open(filename, "rb") as file:
        return storage_on(mmap.mmap(file.fileno(), nbytes, flags=PRIVATE_PAGES))


def save_safetensors(
    original: Callable, tensors: dict[str, Tensor], filename: Any, metadata: Any = None
) -> None:
    """Leaves holes in the file for the large tensors, which would fill the disk with zeros."""
    large = {name for name, t in tensors.items() if t.numel() >= LARGE and lacks_values(t)}
    empty = {name: tensors[name].new_empty(0) for name in large}
    original(tensors | empty, filename, metadata)
    with open(filename, "r+b") as file:
        header = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
        small = file.read()
        end = len(small)
        for name in sorted(large, key=lambda name: (-tensors[name].itemsize, name)):
            start, end = end, end + tensors[name].nbytes
            header[name] |= {"shape": list(tensors[name].shape), "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        file.seek(0)
        file.write(struct.pack("<Q", len(text)) + text + small)
        file.truncate(8 + len(text) + end)
