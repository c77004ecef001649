"""The table of everything in torch that a simulation replaces."""

import sys
from typing import Any

import torch

from ..internals import find, original
from .collectives import distributed, groups, works
from .cuda import generators, runtime, streams
from .functions import calls, compilers, gradients, legacy_types, methods, storages, transfers
from .libraries import attention, autocast
from .stand_ins import refusing_class, returns

# These bind CUDA's functions on import, so they must see the real ones.
EARLY_IMPORTS = (
    "torch._dynamo",
    "torch.nn.attention.bias",
    "torch.nested._internal.ops",
    "torch.utils.flop_counter",
)


def load_patches() -> dict[str, object]:
    """Imports all that the simulation needs, and returns each replacement by its path."""
    for module in EARLY_IMPORTS:
        find(module)
    patches: dict[str, object] = {}
    for holder, values in (*_driver().items(), *_above_the_driver().items()):
        find(holder)  # an import must not see half of the patches
        separator = "." if ":" in holder else ":"
        patches |= {f"{holder}{separator}{name}": value for name, value in values.items()}
    return patches


def _driver() -> dict[str, dict[str, Any]]:
    """The patches for torch.cuda, and for the C++ functions under it."""
    driver = (name for name, value in vars(torch._C).items() if not isinstance(value, type))
    modules = [name for name in sys.modules.copy() if name.startswith("torch.cuda.")]
    return {
        "torch._C": {
            **{n: runtime.driver_call(n) for n in driver if n.startswith(runtime.DRIVER_PREFIXES)},
            "__getattr__": runtime.driver_call,
            **runtime.EXTENSION,
            "_scatter": transfers.scatter,
            "_broadcast": transfers.broadcast_one,
            "_gather": transfers.gather,
            "_broadcast_coalesced": transfers.broadcast,
        },
        **dict.fromkeys(modules, runtime.IMPORTED),
        "torch.cuda": runtime.CUDA,
        "torch.accelerator": {"Graph": refusing_class("CUDA graphs")},
    }


def _above_the_driver() -> dict[str, dict[str, Any]]:
    locations = (0, storages.saved_location, storages.restore_location)
    # In older releases, Function.apply is Python code that ends in its base class's.
    in_python = isinstance(vars(torch.autograd.Function).get("apply"), classmethod)
    applier = "_SingleLevelFunction" if in_python else "Function"
    return {
        "torch": {
            **legacy_types.ON_CPU,
            "set_default_tensor_type": legacy_types.set_default,
            "clear_autocast_cache": autocast.clear_cache,
            "Generator": generators.Generator,
            "set_rng_state": generators.set_cpu_state,
            "Stream": streams.AnyStream,
            "Event": streams.AnyEvent,
            "get_device_module": original("torch:get_device_module.__wrapped__"),  # with no cache
        },
        "torch:Tensor": methods.ATTRIBUTES,
        "torch:UntypedStorage": storages.ATTRIBUTES,
        "torch.random": {"set_rng_state": generators.set_cpu_state},
        "torch.version": {"cuda": find("torch.version:cuda") or "13.0"},
        "torch.cuda.nccl": {"is_available": returns(False)},  # so that torch sums without NCCL
        "torch.cuda.nvtx": runtime.NVTX,
        "torch.backends.cuda": {
            "is_built": returns(True),
            "can_use_flash_attention": attention.fits_flash,
            "can_use_efficient_attention": attention.fits_efficient,
            "can_use_cudnn_attention": attention.fits_cudnn,
        },
        "torch.backends.cudnn": {"is_acceptable": returns(False), "version": returns(91000)},
        "torch._C": {
            "_group_tensors_by_device_and_dtype": transfers.group_by_device,
            "_get_accelerator": returns(torch.device("cuda")),
            "_has_cudnn": True,
        },
        "torch._C:_autograd": {"_push_saved_tensors_default_hooks": calls.push_saved_tensor_hooks},
        "torch.autograd": {"_engine_run_backward": gradients.run_backward},
        f"torch.autograd.function:{applier}": {"apply": classmethod(gradients.apply_function)},
        "torch.autograd.function:BackwardCFunction": {
            "register_hook": gradients.register_node_hook
        },
        "torch.nn.parallel:DistributedDataParallel": {"__del__": distributed.free_reducer_first},
        "torch.nn.parallel.comm": {"reduce_add_coalesced": transfers.reduce_add},
        "torch.nn.parallel._functions": {"_get_stream": streams.Stream},
        "torch.serialization": {
            "_package_registry": [locations, *(find("torch.serialization:_package_registry") or ())]
        },
        "torch.distributed": distributed.GROUPS,
        "torch.distributed.distributed_c10d": distributed.GROUPS,
        "torch.distributed.device_mesh": distributed.MAKERS,
        "torch.distributed:ProcessGroup": groups.ATTRIBUTES,
        "torch.distributed:Work": works.ATTRIBUTES,
        "torch._C:Future": {"value": works.value},
        **compilers.PATCHES,
    }
