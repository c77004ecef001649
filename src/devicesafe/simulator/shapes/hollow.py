"""Storages that take no RAM, and the marks on tensors that lack values.

A *hollow* storage is address space that is never written, and reads as zeros. A small result that
depends on one has bytes, so that the script can read it, but they are only stand-ins.
"""

import mmap
import sys

import torch
from torch import Tensor, UntypedStorage

from ...errors import unsupported
from ...internals import original
from ..placement import HOLLOW, storage_notes

LARGE = 2**16  # elements, from which a floating-point tensor is not computed
HUGE = 2**27  # the same for token ids and masks
LACKS_VALUES = "_lacks_values"
# Without MAP_NORESERVE, Linux refuses to map, or to fork with, more than the machine's RAM.
PRIVATE_PAGES = getattr(mmap, "MAP_PRIVATE", 0) | (0x4000 if sys.platform == "linux" else 0)
_swap_bytes = original("torch:UntypedStorage._swap_data_ptr_")


def is_large(dtype: torch.dtype, elements: int) -> bool:
    return elements >= (LARGE if dtype.is_floating_point or dtype.is_complex else HUGE)


def lacks_values(tensor: Tensor) -> bool:
    return LACKS_VALUES in storage_notes(tensor)


def is_hollow(tensor: Tensor) -> bool:
    return HOLLOW in storage_notes(tensor)


def mark(tensor: Tensor) -> Tensor:
    """Notes that the tensor's values, and those of its views, are not the real ones."""
    storage_notes(tensor)[LACKS_VALUES] = True
    return tensor


def hollow_out(storage: UntypedStorage, size: int) -> UntypedStorage:
    """Gives a storage `size` bytes of untouched pages, in place of those that it has."""
    if sys.platform == "win32":
        unsupported("tensors without values on Windows, which reserves RAM for every page")
    _swap_bytes(storage, UntypedStorage(0))
    if size:
        _swap_bytes(storage, storage_on(mmap.mmap(-1, size, flags=PRIVATE_PAGES)))
    vars(storage).update({HOLLOW: True, LACKS_VALUES: True})
    return storage


def storage_on(pages: mmap.mmap) -> UntypedStorage:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
