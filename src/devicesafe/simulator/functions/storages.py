"""Storages on virtual GPUs: creating, saving and loading them, and sharing them with processes."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import UntypedStorage

from ...errors import DeviceError
from ...internals import original
from ..placement import HOLLOW, TAG, shows_virtual_devices, tag_memory
from ..shapes.hollow import hollow_out
from ..simulation import CPU, device_index, device_name, simulations, temporarily, thread

_BASE = original("torch._C:StorageBase")


def _new(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> UntypedStorage:
    index = None if device is None else device_index(device)
    if index in (None, CPU):
        return _BASE.__new__(cls, *args, **kwargs, **({"device": device} if device else {}))
    storage = _BASE.__new__(cls, *args, **kwargs)
    tag_memory(storage, index)
    return storage


def _device(storage: UntypedStorage) -> torch.device:
    index = getattr(storage, TAG, CPU)
    if index != CPU and shows_virtual_devices():
        return torch.device("cuda", index)
    return vars(_BASE)["device"].__get__(storage)


def _resize(storage: UntypedStorage, size: int) -> UntypedStorage:
    if hasattr(storage, HOLLOW):
        hollow_out(storage, size)
    else:
        _BASE.resize_(storage, size)
    tag_memory(storage, getattr(storage, TAG, CPU))
    return storage


def _send(storage: UntypedStorage) -> tuple:
    """Shares a storage with another process, through shared CPU memory instead of CUDA IPC."""
    with temporarily(thread, "shows_real_devices", True):
        handle = bytes(ForkingPickler.dumps(storage))
    return getattr(storage, TAG), handle, storage.nbytes(), 0, None, 0, None, False


def _receive(index: int, handle: bytes, *_: object) -> UntypedStorage:
    storage = ForkingPickler.loads(handle)
    tag_memory(storage, index)
    return storage


ATTRIBUTES = {
    "__new__": staticmethod(_new),
    "device": property(_device),
    "resize_": _resize,
    "_share_cuda_": _send,
    "_new_shared_cuda": staticmethod(_receive),
    "_release_ipc_counter_cuda": staticmethod(lambda *args: None),
}


def saved_location(storage: object) -> str | None:
    index = getattr(storage, TAG, CPU)
    return None if index == CPU else device_name(index)


def restore_location(storage: object, location: str) -> object:
    if not location.startswith("cuda"):
        return None
    count = len(simulations[-1].visible())
    if (index := torch.device(location).index or 0) >= count:
        raise DeviceError(
            f"Attempting to deserialize object on CUDA device {index} but "
            f"torch.cuda.device_count() is {count}. Please use torch.load with map_location to "
            "map your storages to an existing device."
        )
    tag_memory(storage, device_index(location) or 0)
    return storage
