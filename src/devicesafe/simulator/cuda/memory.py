"""The allocator's statistics. Nothing is cached, so all reserved memory is in use."""

from dataclasses import asdict
from typing import Any

from ...errors import DeviceError
from ..accounts import Account, Statistic
from ..simulation import gpu_index, simulations

IN_BYTES = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
IN_BLOCKS = ("allocation", "segment", "active")
EVENTS = ("num_alloc_retries", "num_sync_all_streams", "num_oom_rejections")


def account(index: int) -> Account:
    if not 0 <= index < len(simulations[-1].visible(fix=False)):
        raise DeviceError(f"Invalid device argument {index}")
    return simulations[-1].account(index)


def statistics(index: int) -> dict[str, Any]:
    def by_pool(counter: Statistic) -> dict[str, Any]:
        return {"all": asdict(counter), "large_pool": asdict(counter), "small_pool": zeros}

    used, zeros = account(index), asdict(Statistic())
    return {
        **dict.fromkeys(EVENTS, 0),
        "num_ooms": used.refusals,
        "max_split_size": -1,
        "num_device_alloc": used.blocks.allocated,
        "num_device_free": used.blocks.freed,
        **dict.fromkeys(IN_BYTES, by_pool(used.bytes)),
        **dict.fromkeys(IN_BLOCKS, by_pool(used.blocks)),
        **dict.fromkeys(("inactive_split", "inactive_split_bytes"), by_pool(Statistic())),
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), zeros),
    }


def reset_peaks(index: int) -> None:
    for counter in account(index).bytes, account(index).blocks:
        counter.peak = counter.current


def reset_totals(index: int) -> None:
    for counter in account(index).bytes, account(index).blocks:
        counter.allocated = counter.freed = 0


def free_and_total(index: int) -> tuple[int, int]:
    used = account(gpu_index(index))
    return max(used.capacity - used.bytes.current, 0), used.capacity


def set_fraction(fraction: float, index: int) -> None:
    account(index).fraction = fraction
