"""Simulates CUDA's autocast, whose own kernels cast only real CUDA tensors.

The replacements are registered in the dispatcher, so they also see the ops that a composite op
calls, such as cross_entropy's nll_loss.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...errors import DeviceError
from ...internals import original
from ..ops.tables import AUTOCAST
from ..placement import device_of, tensors_in
from ..simulation import CPU, simulations

KEY = torch._C.DispatchKey.AutocastCUDA
# These ops are missing from torch's autocast lists. Most of them call a listed op internally.
OTHERS = {
    "float32": [
        *("norm.Scalar", "norm.ScalarOpt_dim", "trace", "mvlgamma"),
        *("_safe_softmax", "linalg_matrix_sqrth"),
    ],
    "lower precision": ["affine_grid_generator"],
    "refused": ["binary_cross_entropy"],
}


class _Cache(threading.local):
    def __init__(self) -> None:
        # Each weight is kept beside its copy, so that no other tensor gets its id.
        self.copies: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}


_cache, _clear_cache = _Cache(), original("torch:clear_autocast_cache")


@contextlib.contextmanager
def kernels() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns about the overrides
            for policy, names in (*AUTOCAST.items(), *OTHERS.items()):
                for name, _, overload in (name.partition(".") for name in names):
                    op = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
                    if op and (op.has_kernel_for_dispatch_key(KEY) or names in OTHERS.values()):
                        library.impl(op, functools.partial(_kernel, op, policy), KEY.name)
        yield
    finally:
        library._destroy()


def for_this_thread() -> contextlib.AbstractContextManager:
    """Routes this thread's CPU tensors through the kernels. They act only under autocast."""
    return torch._C._IncludeDispatchKeyGuard(KEY)


def cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(cast(item, dtype) for item in value)
    if not _is_eligible(value):
        return value
    if not simulations[-1].autocasts:
        return value.float()
    if not _is_cached(value, dtype):
        return value.to(dtype)
    if (id(value), dtype) not in _cache.copies:
        _cache.copies[id(value), dtype] = value, value.to(dtype)
    return _cache.copies[id(value), dtype][1]


def clear_cache() -> None:
    """torch.clear_autocast_cache, which the outermost autocast block calls as it ends."""
    _cache.copies.clear()
    _clear_cache()


@contextlib.contextmanager
def overriding_cpu_autocast(borrow: bool) -> Iterator[None]:
    """Turns the CPU's autocast off for a call on a GPU, or with `borrow` gives it CUDA's settings.

    `borrow` is for other libraries' ops, which register the same casts for the CPU and for CUDA.
    """
    enabled, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", borrow and torch.is_autocast_enabled("cuda"))
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", enabled)
        torch.set_autocast_dtype("cpu", dtype)


def _kernel(op: Any, policy: str, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(KEY)):
        if dtype := _target(policy, (*args, *kwargs.values())):
            args, kwargs = cast(args, dtype), {key: cast(kwargs[key], dtype) for key in kwargs}
        return op(*args, **kwargs)


def _target(policy: str, arguments: tuple) -> torch.dtype | None:
    dtypes = {tensor.dtype for tensor in tensors_in(arguments) if _is_eligible(tensor)}
    lower = torch.get_autocast_dtype("cuda")
    if not dtypes:
        return None
    if policy == "refused":
        raise DeviceError("binary_cross_entropy and BCELoss are unsafe to autocast", "autocast")
    if policy == "float32 result" and any(isinstance(a, torch.dtype) for a in arguments):
        return None
    if policy == "widest" and torch.float32 not in dtypes and dtypes != {lower}:
        raise DeviceError("Unexpected floating ScalarType in at::autocast::prioritize", "dtype_mix")
    if policy == "lower precision" or (policy == "widest" and dtypes == {lower}):
        return lower
    return torch.float32


def _is_cached(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether autocast caches this cast. It casts a weight once per block, to save memory."""
    is_weight = tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
    is_on = torch.is_autocast_cache_enabled() and torch.is_grad_enabled()
    return is_weight and is_on and tensor.dtype == torch.float32 != dtype


def _is_eligible(value: object) -> bool:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return False
    return value.dtype != torch.float64 and device_of(value) != CPU
