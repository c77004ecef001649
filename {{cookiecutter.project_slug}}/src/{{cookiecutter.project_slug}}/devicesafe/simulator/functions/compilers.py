"""Handles TorchScript and torch.export, which see the real devices."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from ...errors import unsupported
from ..placement import device_of, tensors_in
from ..simulation import CPU, GuessedDevice, device_index, simulations, temporarily, thread

_load = torch.jit.load


def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    on_gpu = map_location is not None and device_index(map_location) not in (CPU, None)
    module = _load(f, "cpu" if on_gpu else map_location, *args, **kwargs)
    return module.to(map_location) if on_gpu else module


def wrap_script_call(call: Callable) -> Callable:
    """Wraps TorchScript's call: a scripted function runs as Python, a compiled module unchecked.

    Compiled code sees only the CPU, so its moves are invisible and mixed devices must be allowed.
    """

    def run(script: object, *args: Any, **kwargs: Any) -> Any:
        if isinstance(source := getattr(script, "_torchdynamo_inline", None), FunctionType):
            return source(*args, **kwargs)
        device_id = max(map(device_of, tensors_in((*args, *kwargs.values()))), default=CPU)
        with (
            temporarily(thread, "call_device", GuessedDevice(device_id)),
            temporarily(simulations[-1], "on_mix", lambda error: None),
            torch._C.DisableTorchFunction(),
        ):
            return call(script, *args, **kwargs)

    return run


def rejecting_gpu_tensors(make_fake: Callable) -> Callable:
    """Rejects fake tensors on a GPU. They would call the driver, which aborts the process."""

    def convert(converter: Any, mode: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if device_of(tensor) != CPU:
            unsupported("torch.export or fake tensors on a GPU: export from the CPU")
        return make_fake(converter, mode, tensor, *args, **kwargs)

    return convert
