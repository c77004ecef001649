"""Stand-ins for the C++ functions under torch.cuda and torch.accelerator.

torch's own Python code runs on top of them, and so checks each argument as it does on CUDA.
"""

import sys
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ...errors import unsupported
from ..functions import legacy_types
from ..simulation import gpu_index, simulations, start_cuda, synchronise, temporarily, thread
from ..stand_ins import Partial, refuses, refusing_class, returns
from . import generators, memory, streams

DRIVER_PREFIXES = ("_cuda_", "_nccl_", "_broadcast_out", "_scatter_out", "_gather_out")
GPU_PROPERTIES: dict[str, Any] = {  # the properties of an A100, except its memory
    "name": "Virtual GPU",
    "gcnArchName": "Virtual GPU",
    "major": 8,
    "minor": 0,
    "L2_cache_size": 40 * 2**20,
    "memory_bus_width": 5120,
    "clock_rate": 1_410_000,
    "memory_clock_rate": 1_215_000,
    "multi_processor_count": 108,
    "warp_size": 32,
    "max_threads_per_block": 1024,
    "max_threads_per_multi_processor": 2048,
    "regs_per_multiprocessor": 65536,
    "shared_memory_per_multiprocessor": 167936,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 166912,
    "is_integrated": 0,
    "is_multi_gpu_board": 0,
    "pci_device_id": 0,
    "pci_domain_id": 0,
}


def _properties(index: int) -> SimpleNamespace:
    slot = simulations[-1].visible()[index]
    total = memory.account(index).capacity
    return SimpleNamespace(
        **GPU_PROPERTIES, total_memory=total, pci_bus_id=slot, uuid=uuid.UUID(int=slot)
    )


def _device_count() -> int:
    return len(simulations[-1].visible(fix=False)) if simulations else 0


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before, thread.current = thread.current, gpu_index(index)
    return before


def _set_device(index: int) -> None:
    _exchange_device(index)


def _current_device() -> int:
    start_cuda()
    return thread.current


def _lazy_init() -> None:
    # Python callers name this function. Any other caller is C++ that is about to use the driver.
    if "_lazy_init" not in sys._getframe(1).f_code.co_names:
        unsupported("a call that needs the CUDA driver")
    start_cuda()


def _lazy_call(function: Callable[[], None], **options: bool) -> None:
    if _device_count():
        with temporarily(thread, "in_lazy_call", True):
            function()


def _synchronize(index: int | None = None) -> None:
    simulations[-1].use(gpu_index(thread.current if index is None else index))
    synchronise("synchronize")


def driver_call(name: str) -> Callable:
    """A stand-in that raises CannotSimulate, for each driver function that is not simulated."""
    if not name.startswith(DRIVER_PREFIXES):
        raise AttributeError(f"module 'torch._C' has no attribute {name!r}")
    return refuses(f"the CUDA driver's {name.removeprefix('_cuda_').lstrip('_')}")


NO_EFFECT = """init emptyCache ipc_collect clearCublasWorkspaces sleep set_cudnn_benchmark_limit
    cudaCachingAllocator_enable resetPeakHostMemoryStats resetAccumulatedHostMemoryStats
    record_memory_history record_memory_history_legacy""".split()  # noqa: SIM905

EXTENSION = {
    **{f"_cuda_{name}": returns(None) for name in NO_EFFECT},
    "_cuda_exchangeDevice": _exchange_device,
    "_cuda_maybeExchangeDevice": _exchange_device,
    "_cuda_getDeviceCount": lambda: len(simulations[-1].visible()),
    "_cuda_getDevice": _current_device,
    "_cuda_setDevice": _set_device,
    "_cuda_synchronize": _synchronize,
    "_cuda_canDeviceAccessPeer": lambda index, peer: index != peer,
    "_cuda_getArchFlags": returns("sm_80"),
    "_cuda_getCompiledVersion": returns(13000),
    "_cuda_isInBadFork": returns(False),
    "_cuda_hasPrimaryContext": lambda index: torch.cuda.is_initialized(),
    "_cuda_get_cudnn_benchmark_limit": returns(10),
    "_cuda_get_sync_debug_mode": lambda: simulations[-1].sync_debug_mode,
    "_cuda_set_sync_debug_mode": lambda mode: setattr(simulations[-1], "sync_debug_mode", mode),
    "_cuda_getCurrentStream": streams.current,
    "_cuda_getDefaultStream": streams.default,
    "_cuda_setStream": streams.make_current,
    "_cuda_memoryStats": memory.statistics,
    "_cuda_resetPeakMemoryStats": memory.reset_peaks,
    "_cuda_resetAccumulatedMemoryStats": memory.reset_totals,
    "_cuda_setMemoryFraction": memory.set_fraction,
    "_cuda_getMemoryFraction": lambda index: memory.account(index).fraction,
    "_cuda_memorySnapshot": lambda *args: {"segments": [], "device_traces": []},
    "_cuda_hostMemoryStats": dict,
    "_cuda_getAllocatorBackend": returns("native"),
    "_cuda_cudaCachingAllocator_is_enabled": returns(True),
    "_nccl_version": returns(2 << 32 | 28 << 16),
    "_nccl_version_suffix": returns(b""),
    "_accelerator_getAccelerator": returns(torch.device("cuda")),
    "_accelerator_exchangeDevice": _exchange_device,
    "_accelerator_maybeExchangeDevice": _exchange_device,
    "_accelerator_getDeviceIndex": _current_device,
    "_accelerator_setDeviceIndex": _set_device,
    "_accelerator_synchronizeDevice": _synchronize,
    "_accelerator_getStream": lambda index: torch.cuda.current_stream(index),
    "_accelerator_setStream": lambda stream: torch.cuda.set_stream(stream),
    "_accelerator_getDefaultGenerator": lambda index: torch.cuda.default_generators[index],
    "_accelerator_getDeviceCapability": refuses("torch.accelerator.get_device_capability"),
    "_accelerator_isAllocatorInitialized": lambda: torch.cuda.is_initialized(),
    "_accelerator_emptyCache": returns(None),
    "_accelerator_emptyHostCache": returns(None),
    "_accelerator_getDeviceStats": memory.statistics,
    "_accelerator_getMemoryInfo": memory.free_and_total,
    "_accelerator_resetPeakStats": memory.reset_peaks,
    "_accelerator_resetAccumulatedStats": memory.reset_totals,
    "_host_emptyCache": returns(None),
    "_is_flash_attention_available": returns(True),
}

# Each of torch.cuda's modules has imported these by name.
IMPORTED = {
    "_lazy_init": _lazy_init,
    "_lazy_call": _lazy_call,
    "device_count": _device_count,
    "CUDAGraph": refusing_class("CUDA graphs"),
    "graph": refusing_class("CUDA graphs"),
    "graph_pool_handle": refuses("CUDA graphs"),
    "make_graphed_callables": refuses("CUDA graphs"),
    "is_current_stream_capturing": returns(False),
    "MemPool": refusing_class("memory pools"),
    "HostMemPool": refusing_class("memory pools"),
    "LocalizedAllocator": refusing_class("another allocator"),
    "use_mem_pool": refuses("memory pools"),
    "CUDAPluggableAllocator": refusing_class("another allocator"),
    "change_current_allocator": refuses("another allocator"),
    "Stream": streams.Stream,
    "Event": streams.Event,
    "ExternalStream": refusing_class("another library's stream"),
}
SENSORS = ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate")

CUDA = {
    **IMPORTED,
    **legacy_types.ON_CUDA,
    **dict.fromkeys(SENSORS, returns(0)),
    "device_memory_used": lambda device=None: torch.cuda.memory_reserved(device),
    "GreenContext": refusing_class("green contexts"),
    "default_generators": generators.Defaults(),
    "_initialized": False,
    "_cached_device_count": None,
    "_device_count_nvml": _device_count,
    "_is_in_bad_fork": returns(False),
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": _exchange_device,
    "_get_device_properties": _properties,
    "_cudart": Partial(
        "cudart()",
        cudaMemGetInfo=memory.free_and_total,
        cudaError=SimpleNamespace(success=0),
        **dict.fromkeys(("cudaProfilerStart", "cudaProfilerStop"), returns(0)),
        **dict.fromkeys(("cudaHostRegister", "cudaHostUnregister"), returns(0)),
    ),
}

MARKERS = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
NVTX = {"_nvtx": Partial("nvtx", **dict.fromkeys(MARKERS, returns(0)))}
