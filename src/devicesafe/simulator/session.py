"""Starts and ends a simulation."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from ..blame import raise_if_slip
from ..errors import BadInput
from ..internals import original, replace
from ..sizes import parse_size
from .collectives.distributed import NCCL_CLASS
from .cuda.generators import Generator
from .dispatch import Dispatch
from .functions.calls import Calls, intercepting
from .libraries import autocast
from .patches import load_patches
from .simulation import Simulation, simulations, temporarily, thread
from .turns import start_in_turn, wait_out_of_turn

_start_thread = threading.Thread.start
_then = original("torch._C:Future.then")
_add_done_callback = original("torch._C:Future.add_done_callback")


@contextlib.contextmanager
def virtual_gpus(
    count: int, record: bool = False, memory: int | str | None = None
) -> Iterator[Simulation]:
    """Runs CUDA code on the CPU, with real values and CUDA's rules for devices and dtypes.

    With `record`, the yielded object lists in `synchronisations` each point where the host would
    have waited for a GPU. With `memory`, such as "24GB", a full GPU raises CUDA's error.
    """
    if type(count) is not int or count < 1:
        raise BadInput(f"the number of virtual GPUs must be 1 or more, not {count!r}")
    limit = None if memory is None else parse_size(memory)
    with contextlib.ExitStack() as undo:
        try:
            # The marker is on torch, where an older project's own copy of the simulator looks too.
            if not hasattr(torch, "_virtual_block"):
                _install(undo)
            yield undo.enter_context(vars(torch)["_virtual_block"](count, record, limit))
        except Exception as error:
            raise_if_slip(error)
            raise


@contextlib.contextmanager
def _block(count: int, record: bool, memory: int | None) -> Iterator[Simulation]:
    outer = simulations[-1] if simulations else Simulation()
    simulation = Simulation(count, record, memory=memory or outer.memory)
    simulation.shapes_only, simulation.autocasts = outer.shapes_only, outer.autocasts
    simulation.host = outer.host
    for index in range(count):  # on CUDA, an earlier torch.manual_seed would have seeded them
        simulation.generators.append(Generator(index).manual_seed(torch.initial_seed()))
    simulations.append(simulation)
    try:
        with temporarily(thread, "current", thread.current if thread.current < count else 0):
            yield simulation
    finally:
        simulations.pop()


def _install(undo: contextlib.ExitStack) -> None:
    own = {
        "torch:_virtual_block": _block,
        "threading:Thread.start": _start_with_modes,
        "threading:Barrier.wait": wait_out_of_turn,
        "torch._C:Future.then": lambda future, callback: _then(future, _with_modes(callback)),
        "torch._C:Future.add_done_callback": lambda future, callback: _add_done_callback(
            future, _with_modes(callback)
        ),
    }
    for path, value in (load_patches() | own).items():
        replace(undo, path, value)
    for module in (torch.distributed, torch.distributed.distributed_c10d):
        undo.enter_context(mock.patch.object(module, "ProcessGroupNCCL", NCCL_CLASS, create=True))
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    undo.enter_context(autocast.kernels())
    undo.enter_context(_modes())


@contextlib.contextmanager
def _modes() -> Iterator[None]:
    with autocast.for_this_thread(), Dispatch().applied(), Calls():
        yield


def _with_modes(callback: Callable) -> Callable:
    """Simulates a future's callback too, such as a DDP hook that runs on one of gloo's threads."""
    current = thread.current

    def with_modes(done: Any) -> Any:
        is_on = torch._C._len_torch_dispatch_stack()
        with (
            temporarily(thread, "current", current),
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False),
            contextlib.nullcontext() if is_on else Dispatch().applied(),
            intercepting(),
        ):
            return callback(done)

    return with_modes


def _start_with_modes(self: threading.Thread) -> None:
    """Thread.start, which also enters torch's modes in the new thread: they are thread-local."""
    target = getattr(getattr(self, "_target", None), "__qualname__", "")
    vars(self)["run"] = _modes()(self.run)
    if target.startswith("parallel_apply.") and simulations[-1].replicas_in_turn:
        start_in_turn(self, _start_thread)
    else:
        _start_thread(self)
