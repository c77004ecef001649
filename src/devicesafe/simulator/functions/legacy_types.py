"""torch.FloatTensor, torch.cuda.FloatTensor and their siblings."""

from typing import Any

import torch
from torch import Tensor

from ...errors import DeviceTypeError
from ...internals import find, original
from ..placement import device_of, move
from ..simulation import CPU, device_index, temporarily, thread

KINDS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_set_default = original("torch:set_default_tensor_type")


class LegacyType(type):
    real: Any  # torch's own class for the CPU
    is_cuda: bool

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        if args and isinstance(args[0], Tensor):
            if (device_of(args[0]) != CPU) != cls.is_cuda:
                raise DeviceTypeError(
                    f"expected TensorOptions(device={'cuda' if cls.is_cuda else 'cpu'}) "
                    f"(got device={args[0].device})",
                    "legacy_constructor",
                )
            return cls.real(*args)
        with temporarily(thread, "call_device", CPU):
            if not cls.is_cuda:  # given a storage, torch warns of `device=None`
                return cls.real(*args) if device is None else cls.real(*args, device=device)
            return move(cls.real(*args), device_index("cuda" if device is None else device) or 0)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.real) and (device_of(instance) != CPU) == cls.is_cuda

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)


def _types(module: str) -> dict[str, type]:
    real = {f"{kind}Tensor": find(f"torch:{kind}Tensor") for kind in KINDS}
    shared = {"__module__": module, "is_cuda": module == "torch.cuda"}
    return {
        name: LegacyType(name, (), {**shared, "real": real[name]}) for name in real if real[name]
    }


def set_default(kind: Any) -> None:
    """torch.set_default_tensor_type."""
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    on_cpu: Any = ON_CPU.get(name.rpartition(".")[2])
    _set_default(on_cpu.real if on_cpu else kind)  # given a name, torch would find our class
    torch.set_default_device("cuda" if ".cuda." in name else None)


ON_CPU, ON_CUDA = _types("torch"), _types("torch.cuda")
