"""The table of everything in torch that a simulation replaces."""

import pkgutil
import sys
from typing import Any

import torch

from ..errors import unsupported
from .collectives import distributed, groups
from .cuda import generators, runtime, streams
from .functions import (
    autocast,
    calls,
    compilers,
    gradients,
    legacy_types,
    methods,
    storages,
    transfers,
)
from .libraries import attention
from .stand_ins import refusing_class, returns

# Private parts of torch that are used but not patched.
INTERNALS = (
    # These bind CUDA's functions on import, so they must see the real ones.
    "torch._dynamo",
    "torch.nn.attention.bias",
    "torch.nested._internal.ops",
    "torch.utils.flop_counter",
    "torch._C:_push_on_torch_dispatch_stack",
    "torch._C:_pop_torch_dispatch_stack",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_get_dispatch_mode",
    "torch._C._distributed_c10d:_create_work_from_future",
    "torch._C:_is_torch_function_mode_enabled",
    "torch._C:_functorch.is_functorch_wrapped_tensor",
    "torch._C:_IncludeDispatchKeyGuard",
    "torch.cuda:_parse_visible_devices",
    "torch.distributed.distributed_c10d:_process_group_name",
    "torch.overrides:_get_current_function_mode_stack",
    "torch.serialization:_package_registry",
    "torch.utils._device:_device_constructors",
    "torch.utils._device:DeviceContext",
)


def load_internals() -> list[tuple[object, str, object]]:
    """Imports all that the simulation needs, and returns each patch's target, name and value."""
    patches = []
    try:
        for name in INTERNALS:
            pkgutil.resolve_name(name)
        for table, required in ((_cuda_only(), False), (_in_every_build(), True)):
            for path, values in table.items():
                target = pkgutil.resolve_name(path)
                for name in values if required else ():
                    getattr(target, name)
                patches += [(target, name, value) for name, value in values.items()]
    except (ImportError, AttributeError, KeyError) as error:
        unsupported(f"torch {torch.__version__}, whose internals have moved: {error}")
    return patches


def _cuda_only() -> dict[str, dict[str, Any]]:
    """The patches for names that a CPU build, or an older release, may lack."""
    driver = (name for name, value in vars(torch._C).items() if not isinstance(value, type))
    modules = {
        name: vars(module)
        for name, module in sys.modules.copy().items()
        if name.startswith("torch.cuda.")
    }
    imported = runtime.STARTING | runtime.GRAPHS | runtime.POOLS | runtime.STREAMS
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
        **{
            name: {key: imported[key] for key in imported.keys() & names}
            for name, names in modules.items()
        },
        "torch.cuda": runtime.CUDA,
        "torch.distributed": distributed.NCCL_CLASS,
        "torch.distributed.distributed_c10d": distributed.NCCL_CLASS,
        "torch.accelerator": {"Graph": refusing_class("CUDA graphs")},
    }


def _in_every_build() -> dict[str, dict[str, Any]]:
    locations = (0, storages.saved_location, storages.restore_location)
    # In older releases, Function.apply is Python code that ends in its base class's.
    in_python = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
    applier = "_SingleLevelFunction" if in_python else "Function"
    make_fake = torch._subclasses.fake_tensor.FakeTensorConverter.from_real_tensor
    return {
        "torch": {
            **legacy_types.ON_CPU,
            "set_default_tensor_type": legacy_types.set_default,
            "clear_autocast_cache": autocast.clear_cache,
            "Generator": generators.Generator,
            "set_rng_state": generators.set_cpu_state,
            "Stream": streams.AnyStream,
            "Event": streams.AnyEvent,
            "get_device_module": torch.get_device_module.__wrapped__,  # without its cache
        },
        "torch:Tensor": methods.ATTRIBUTES,
        "torch:UntypedStorage": storages.ATTRIBUTES,
        "torch.random": {"set_rng_state": generators.set_cpu_state},
        "torch.version": {"cuda": torch.version.cuda or "13.0"},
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
        "torch.nn.parallel.comm": {"reduce_add_coalesced": transfers.reduce_add},
        "torch.nn.parallel._functions": {"_get_stream": streams.Stream},
        "torch.serialization": {
            "_package_registry": [locations, *torch.serialization._package_registry]
        },
        "torch.distributed": distributed.GROUPS,
        "torch.distributed.distributed_c10d": distributed.GROUPS,
        "torch.distributed.device_mesh": distributed.MAKERS,
        "torch.distributed:ProcessGroup": groups.ATTRIBUTES,
        "torch.jit": {"load": compilers.load},
        "torch._C:ScriptFunction": {
            "__call__": compilers.wrap_script_call(torch.ScriptFunction.__call__)
        },
        "torch._C:ScriptMethod": {
            "__call__": compilers.wrap_script_call(torch.ScriptMethod.__call__)
        },
        "torch._subclasses.fake_tensor:FakeTensorConverter": {
            "from_real_tensor": compilers.rejecting_gpu_tensors(make_fake)
        },
    }
