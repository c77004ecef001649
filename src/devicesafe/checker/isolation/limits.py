"""Notices that a run needs too much RAM or time, which is no fault of the module's."""

import _thread
import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor, nn

from ...simulator.events import OpRan, stream
from ...simulator.simulation import simulations

MOST_WEIGHTS = 2**27  # bytes. With values, the settings need about 60 times as much RAM
MOST_ON_A_GPU = 2**31
IDLE_SHARE = 0.05  # of the time, below which a process that runs no op is waiting


class Limits:
    """Calls `give_up`, which ends the process, once the module proves too large to compute."""

    def __init__(self, give_up: Callable[[], object]) -> None:
        self.give_up = give_up
        self.weights: dict[tuple[int, str], int] = {}
        self.total = self.ops = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        register = nn.modules.module.register_module_parameter_registration_hook
        with register(self._count), stream.listening(self):
            yield

    def on_op(self, event: OpRan) -> None:
        self.ops += 1
        accounts = simulations[-1].accounts.values()
        if sum(account.bytes.current for account in list(accounts)) > MOST_ON_A_GPU:
            self.give_up()

    def built(self, module: nn.Module) -> None:
        """Counts again, since copied and unpickled layers register nothing."""
        self.weights.clear()
        self.total = 0
        if sum(map(_size, (*module.parameters(), *module.buffers()))) > MOST_WEIGHTS:
            self.give_up()

    def note_whether_busy(self, file: Path, timeout: float) -> None:
        """Makes the file if the process still computes in the second half of its time."""

        def look() -> None:
            time.sleep(timeout / 2)
            ops, used = self.ops, time.process_time()
            while self.ops == ops and time.process_time() - used < IDLE_SHARE * timeout:
                time.sleep(timeout / 50)
            file.touch()

        _thread.start_new_thread(look, ())

    def _count(self, layer: nn.Module, name: str, parameter: Tensor) -> None:
        """Runs before the layer initialises the parameter, and so before that takes RAM."""
        self.total += (size := _size(parameter)) - self.weights.get((id(layer), name), 0)
        self.weights[id(layer), name] = size
        if self.total > MOST_WEIGHTS:
            self.give_up()


def is_out_of_ram(message: str) -> bool:
    return "MemoryError" in message or "DefaultCPUAllocator" in message


def _size(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.itemsize
