"""Handles what is compiled, and so sees the real devices: TorchScript, torch.export and Triton."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn

import torch

from ...errors import unsupported
from ...internals import original
from ..placement import device_of, tensors_in
from ..simulation import CPU, GuessedDevice, device_index, simulations, temporarily, thread
from ..stand_ins import returns

_FAKE_CONVERTER = "torch._subclasses.fake_tensor:FakeTensorConverter"
_load = original("torch.jit:load")
_make_fake = original(f"{_FAKE_CONVERTER}.from_real_tensor")


def _load_script(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    on_gpu = map_location is not None and device_index(map_location) not in (CPU, None)
    module = _load(f, "cpu" if on_gpu else map_location, *args, **kwargs)
    return module.to(map_location) if on_gpu else module


def _script_call(call: Callable) -> Callable:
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


def _fake_on_cpu(converter: Any, mode: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Rejects fake tensors on a GPU. They would call the driver, which aborts the process."""
    if device_of(tensor) != CPU:
        unsupported("torch.export or fake tensors on a GPU: export from the CPU")
    return _make_fake(converter, mode, tensor, *args, **kwargs)


def _refuse_kernel(kernel: Any, *args: Any, **kwargs: Any) -> NoReturn:
    while hasattr(kernel, "fn"):  # the autotuner, the heuristics and the JIT each wrap the next
        kernel = kernel.fn
    unsupported(f"the Triton kernel {kernel.__name__}")


PATCHES: dict[str, dict[str, Any]] = {
    "torch.jit": {"load": _load_script},
    **{
        kind: {"__call__": _script_call(original(f"{kind}.__call__"))}
        for kind in ("torch._C:ScriptFunction", "torch._C:ScriptMethod")
    },
    _FAKE_CONVERTER: {"from_real_tensor": _fake_on_cpu},
    # It would warn that it is not compiled, which is the simulation's doing.
    "torch.nn.attention.flex_attention": {"_warn_once": returns(None)},
    "triton.runtime:JITFunction": {"run": _refuse_kernel},
    "triton.runtime:Autotuner": {"run": _refuse_kernel},
}
