"""Random generators. As on CUDA, each GPU has its own, whose state is a seed and an offset."""

import os
import secrets
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import DeviceError, DeviceTypeError
from ..ops.operation import Operation
from ..placement import device_of
from ..simulation import CPU, simulations

STATE = struct.Struct("<QQ")
_by_address: weakref.WeakValueDictionary = weakref.WeakValueDictionary()
_lock: Any = threading.RLock()
if hasattr(os, "register_at_fork"):  # another thread may hold it as a data worker starts
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _OnCpu(torch._C.Generator):
    def set_state(self, new_state: Tensor) -> torch._C.Generator:
        require_cpu_bytes(new_state)
        return super().set_state(new_state)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """Replaces torch.Generator. Only generators for a GPU are real instances of this class."""

    def __new__(cls, device: Any = "cpu") -> Any:
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
        if device.type != "cuda":
            return _OnCpu(device)
        generator = super().__new__(cls)
        vars(generator).update(device=device, state=(torch._C.Generator().initial_seed(), 0))
        _by_address[generator._cdata] = generator  # type: ignore[attr-defined]
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    device = property(lambda self: vars(self)["device"])  # type: ignore[assignment]
    state: tuple[int, int]

    def manual_seed(self, seed: int) -> "Generator":
        super().manual_seed(seed)  # it checks the seed, and makes it positive
        self.state = super().initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self.state[0]

    def get_offset(self) -> int:
        return self.state[1]

    def set_offset(self, offset: int) -> "Generator":
        if offset % 4:
            raise DeviceError("offset must be a multiple of 4", "generator")
        self.state = self.state[0], offset
        return self

    def get_state(self) -> Tensor:
        return torch.tensor(list(STATE.pack(*self.state)), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: Tensor) -> "Generator":
        require_cpu_bytes(new_state)
        if new_state.numel() not in (STATE.size, STATE.size // 2):  # an old state has no offset
            raise DeviceError("RNG state is wrong size", "generator")
        self.state = STATE.unpack(bytes(new_state.tolist()).ljust(STATE.size, b"\0"))
        return self

    def clone_state(self) -> "Generator":
        return Generator(self.device).set_state(self.get_state())

    def __reduce__(self) -> tuple:
        return Generator, (self.device,), self.state

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def start_draw(self) -> int:
        """Advances the offset, and returns a seed for the CPU kernel that does the drawing."""
        seed = hash(self.state) % 2**32
        self.set_offset(self.get_offset() + 4)
        return seed


class Defaults:
    """Replaces torch.cuda.default_generators with those of the innermost simulation."""

    def __len__(self) -> int:
        return len(simulations[-1].visible(fix=False))

    def __getitem__(self, index: Any) -> Any:
        return tuple(simulations[-1].generators[: len(self)])[index]


def require_cpu_bytes(state: Tensor) -> None:
    if not isinstance(state, Tensor) or state.dtype != torch.uint8 or device_of(state) != CPU:
        raise DeviceTypeError("RNG state must be a torch.ByteTensor", "cpu_argument", [state])


def set_cpu_state(new_state: Tensor) -> None:
    """torch.set_rng_state, which refuses a state that map_location has moved to a GPU."""
    require_cpu_bytes(new_state)
    torch.default_generator.set_state(new_state)


def run_with_generator(call: Operation, device_id: int, run: Callable[[Operation], Any]) -> Any:
    """Runs an op, with any random numbers taken from the generator of its device."""
    if not call.is_random or call.argument("dropout_p") == 0:
        return run(call)
    is_attention = call.name.startswith("_scaled_dot_product")
    has_dropout = call.argument("dropout_p") and not call.name.endswith("backward")
    if call.name.startswith("mkldnn_rnn") or (is_attention and not has_dropout):
        return run(call)
    given = call.argument("generator")
    own = given and _by_address.get(given._cdata)
    if given and bool(own) != (device_id != CPU):
        expected, found = ("cpu", "cuda") if own else ("cuda", "cpu")
        message = f"Expected a '{expected}' device type for generator but found '{found}'"
        raise DeviceError(message, "generator", [own or given])
    with _lock:
        if device_id == CPU:
            return run(call)
        # Not every kernel takes a generator, so the CPU's default one is borrowed.
        scratch = given or torch.default_generator
        on_cpu = torch._C.Generator  # `given` may be of our class, whose methods keep CUDA's state
        before = on_cpu.get_state(scratch)
        source: Any = own or simulations[-1].generators[device_id]
        on_cpu.manual_seed(scratch, source.start_draw())
        try:
            return run(call)
        finally:
            on_cpu.set_state(scratch, before)
