"""Looks up and replaces parts of torch, any of which another release may lack.

A path is written as `module:Class.name`. A missing name is never an error until it is needed.
"""

import contextlib
import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from .errors import unsupported
from .late_imports import after_import

_LOADING = ["torch.utils.data:DataLoader.__iter__"]
# Without these names, a feature would run unchecked, and its bugs would go unreported.
NEEDED_BY = {
    "_engine_run_backward": ["torch.autograd:backward", "torch.autograd:grad"],
    "_push_saved_tensors_default_hooks": ["torch.autograd.graph:saved_tensors_hooks.__enter__"],
    "reduce_add_coalesced": ["torch.nn.parallel._functions:ReduceAddCoalesced.forward"],
    "_package_registry": ["torch:save", "torch:load"],
    "_open_zipfile_writer_file": ["torch:save"],
    "_new_process_group_helper": ["torch.distributed:new_group"],
    "_optimizer_step_code": ["torch.optim:Optimizer.__init__"],
    "_MapDatasetFetcher": _LOADING,
    "_BaseDataLoaderIter": _LOADING,
}


def find(path: str) -> Any:
    """The object at this path, or None if there is none."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def original(path: str) -> Any:
    """torch's own function, for a replacement to call. If it has gone, calling this refuses."""
    return find(path) or _refusal(path)


def replace(undo: contextlib.ExitStack, path: str, value: object) -> None:
    """Replaces a name until `undo` closes.

    A public name that torch has dropped stays dropped, since libraries test for it. A private one
    is added, since the CPU build lacks many that torch's Python code for CUDA calls.
    """
    module, _, attributes = path.partition(":")
    parent, _, name = attributes.rpartition(".")
    holder = find(f"{module}:{parent}")
    exists = holder is not None and hasattr(holder, name)
    if exists or (holder is not None and name.startswith("_")):
        undo.enter_context(mock.patch.object(holder, name, value, create=True))
    for part in () if exists else attributes.split("."):
        for feature in NEEDED_BY.get(part, ()):
            replace(undo, feature, _refusal(path))


def wrap(undo: contextlib.ExitStack, path: str, wrapper: Callable) -> None:
    """Has `wrapper` called in place of a function, with that function and the call's arguments.

    A module that is not loaded yet, such as another library's, is wrapped once it is imported.
    """
    module, _, attributes = path.partition(":")

    is_open = [True]  # a module that is imported meanwhile may keep the wrapper by its name
    undo.callback(is_open.clear)

    def install() -> None:
        function = original(path)

        @functools.wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(function, *args, **kwargs) if is_open else function(*args, **kwargs)

        if "." not in attributes:
            wrapped.__module__ = module  # so that pickle can find it
        for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if module == "os" and function in functions:  # shutil checks these sets
                functions.add(wrapped)
        replace(undo, path, wrapped)

    if module.partition(".")[0] in sys.stdlib_module_names:
        install()
    else:
        after_import(undo, module, install)


def _refusal(path: str) -> Callable:
    name = path.replace(":", ".")
    return lambda *args, **kwargs: unsupported(
        f"this call on torch {torch.__version__}, which lacks {name}"
    )
