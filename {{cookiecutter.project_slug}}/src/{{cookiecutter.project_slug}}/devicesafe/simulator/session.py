"""Starts and ends a simulation. Everything that is patched is listed here."""

import contextlib
import pkgutil
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ..errors import BadInput, unsupported
from . import distributed, methods, runtime, transfers
from .calls import Calls
from .placement import Simulation, setting, simulations, thread
from .rules import Rules

# Private parts of torch that are used but not patched.
INTERNALS = (
    "torch._dynamo",  # it binds torch.cuda's functions on import, so it must see the real ones
    "torch._C:_push_on_torch_dispatch_stack",
    "torch._C:_pop_torch_dispatch_stack",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_is_torch_function_mode_enabled",
    "torch._C:_functorch.is_functorch_wrapped_tensor",
    "torch.overrides:_get_current_function_mode_stack",
    "torch.serialization:_package_registry",
    "torch.utils._device:_device_constructors",
    "torch.utils._device:DeviceContext",
)
# A CPU build of torch lacks the first four, and the last is our own.
MAY_BE_MISSING = {
    "_scatter",
    "_gather",
    "_broadcast_coalesced",
    "_cuda_clearCublasWorkspaces",
    "_virtual_block",
}

_start_thread = threading.Thread.start


def _patches() -> dict[str, dict[str, Any]]:
    locations = (0, runtime.saved_location, runtime.restore_location)
    # In older releases, Function.apply is Python code that ends in its base class's.
    in_python = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
    applier = "_SingleLevelFunction" if in_python else "Function"
    groups = {
        "init_process_group": distributed.init_process_group,
        "new_group": distributed.new_group,
    }
    return {
        "torch": {"Generator": runtime.Generator, "_virtual_block": _block},
        "torch:Tensor": methods.ATTRIBUTES,
        "torch.cuda": runtime.CUDA,
        "torch.cuda.random": runtime.RANDOM,
        "torch.accelerator": runtime.ACCELERATOR,
        "torch.backends.cudnn": {
            "is_acceptable": runtime.returns(False),
            "version": runtime.returns(None),
        },
        "torch._C": {
            "_scatter": transfers.scatter,
            "_gather": transfers.gather,
            "_broadcast_coalesced": transfers.broadcast,
            "_group_tensors_by_device_and_dtype": transfers.group_by_device,
            "_cuda_clearCublasWorkspaces": runtime.returns(None),
        },
        "torch.nn.parallel.comm": {"reduce_add_coalesced": transfers.reduce_add},
        "torch.nn.parallel._functions": {"_get_stream": runtime.Stream},
        f"torch.autograd.function:{applier}": {"apply": classmethod(transfers.apply_function)},
        "torch.serialization": {
            "_package_registry": [locations, *torch.serialization._package_registry]
        },
        "torch.distributed": groups,
        "torch.distributed.distributed_c10d": {
            **groups,
            "_get_object_coll_device": distributed.object_device,
        },
        "torch.distributed.device_mesh:DeviceMesh": {
            "__init__": runtime.refuses("FSDP or a device mesh")
        },
        "torch.distributed.fsdp:FullyShardedDataParallel": {"__init__": runtime.refuses("FSDP")},
        "torch.jit._state:_enabled": {"enabled": False},  # TorchScript would see the real device
        "torch._C:ScriptFunction": {"__call__": transfers.scripted(torch.ScriptFunction.__call__)},
        "torch._C:ScriptMethod": {"__call__": transfers.scripted(torch.ScriptMethod.__call__)},
        "threading:Thread": {"start": _start_with_modes},
    }


@contextlib.contextmanager
def virtual_gpus(count: int, record: bool = False) -> Iterator[Simulation]:
    """Runs CUDA code on the CPU, with real values and CUDA's rules for where tensors may be.

    With `record`, the yielded object lists in `synchronisations` each point where the host would
    have waited for a GPU.
    """
    if type(count) is not int or count < 1:
        raise BadInput(f"the number of virtual GPUs must be 1 or more, not {count!r}")
    with contextlib.ExitStack() as undo:
        # The mark is on torch, since the outer block may belong to another copy of this package.
        if not hasattr(torch, "_virtual_block"):
            _install(undo)
        yield undo.enter_context(vars(torch)["_virtual_block"](count, record))


@contextlib.contextmanager
def _block(count: int, record: bool) -> Iterator[Simulation]:
    simulations.append(Simulation(count, record))
    try:
        with setting(thread, "current", thread.current if thread.current < count else 0):
            yield simulations[-1]
    finally:
        simulations.pop()


def load_internals() -> list[tuple[object, str, object]]:
    """Imports all that the simulation needs, and returns each patch's target, name and value."""
    patches = []
    try:
        for name in INTERNALS:
            pkgutil.resolve_name(name)
        for path, values in _patches().items():
            target = pkgutil.resolve_name(path)
            for name in values.keys() - MAY_BE_MISSING:
                getattr(target, name)
            patches += [(target, name, value) for name, value in values.items()]
    except (ImportError, AttributeError, KeyError) as error:
        unsupported(f"torch {torch.__version__}, whose internals have moved: {error}")
    return patches


def _install(undo: contextlib.ExitStack) -> None:
    for target, name, value in load_internals():
        undo.enter_context(mock.patch.object(target, name, value, create=True))
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    undo.enter_context(_modes())


@contextlib.contextmanager
def _modes() -> Iterator[None]:
    with Rules().applied(), Calls():
        yield


def _start_with_modes(self: threading.Thread) -> None:
    """Modes belong to a thread, so each new thread has to enter them."""
    target = getattr(getattr(self, "_target", None), "__qualname__", "")
    vars(self)["run"] = _modes()(self.run)
    _start_thread(self)
    # DataParallel's replicas share the CPU's generator, so a race would not be repeatable.
    if target.startswith("parallel_apply.") and simulations[-1].replicas_in_turn:
        self.join()
