"""Switches the innermost simulation to shapes alone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...internals import wrap
from ..simulation import simulations, temporarily, thread
from . import saving


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """The caller must keep the block's files apart from real ones: see `watching/files/`."""
    with contextlib.ExitStack() as undo:
        if not simulations[-1].shapes_only:
            undo.enter_context(temporarily(simulations[-1], "shapes_only", True))
            undo.enter_context(torch.serialization.safe_globals([saving.tensor_without_values]))
            for path, wrapper in WRAPPERS.items():
                wrap(undo, path, wrapper)
        yield


def _fetch(original: Callable, *args: Any) -> Any:
    """A dataset's own work is computed at any size, since it often branches on its values."""
    with temporarily(thread, "loads_data", True):
        return original(*args)


WRAPPERS: dict[str, Callable] = {
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch": _fetch,
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch": _fetch,
    "torch:Tensor._reduce_ex_internal": saving.reduce,
    "torch:load": saving.load,
    "torch:UntypedStorage.from_file": saving.map_file,
    "safetensors.torch:save_file": saving.save_safetensors,
}
