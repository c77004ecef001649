"""Counts the live memory of each virtual GPU, as CUDA's allocator rounds it."""

from collections import Counter
from dataclasses import dataclass, field

from ..errors import OutOfMemory
from ..places import Place, user_line
from ..sizes import format_size

BLOCK = 512  # bytes
USUAL_CAPACITY = 16 * 2**30  # the capacity that a GPU without a limit reports
LINES_SHOWN = 5


@dataclass
class Statistic:
    """One of torch.cuda.memory_stats' counters."""

    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        self.allocated += amount
        self.peak = max(self.peak, self.current)

    def remove(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount


@dataclass(eq=False)
class Account:
    """The memory that one process holds on one GPU."""

    index: int
    limit: int | None
    bytes: Statistic = field(default_factory=Statistic)
    blocks: Statistic = field(default_factory=Statistic)
    highest: int = 0  # a peak that the script cannot reset
    by_line: Counter[Place] = field(default_factory=Counter)  # the live bytes, before rounding
    fraction: float = 1.0
    refusals: int = 0
    in_use: bool = False

    @property
    def capacity(self) -> int:
        return self.limit or USUAL_CAPACITY

    def require(self, size: int) -> None:
        """Raises CUDA's out-of-memory error unless `size` more bytes fit."""
        if self.limit is None or self.bytes.current + size <= self.limit * self.fraction:
            return
        self.refusals += 1
        here = user_line()
        largest = (self.by_line + Counter({here: size})).most_common(LINES_SHOWN)
        lines = [f"{format_size(held):>12}  {place}  {place.source}" for place, held in largest]
        error = OutOfMemory(
            f"CUDA out of memory. Tried to allocate {format_size(size)}. GPU {self.index} has a "
            f"total capacity of {format_size(self.limit)} of which "
            f"{format_size(self.limit - self.bytes.current)} is free.\n"
            "These lines hold the most memory, including this request:\n" + "\n".join(lines),
            "out_of_memory",
        )
        error.place = largest[0][0]
        try:
            raise error
        finally:
            del error  # a cycle through this frame would keep the caller's tensors


class Allocation:
    """Counts a storage's bytes. It is attached to the storage, and freed with it."""

    size = 0

    def __init__(self, account: Account, requested: int) -> None:
        size = -(-requested // BLOCK) * BLOCK
        account.require(size)
        self.account, self.requested, self.size = account, requested, size
        if size:
            self.place = user_line()
            account.bytes.add(size)
            account.blocks.add(1)
            account.by_line[self.place] += requested
            account.highest = max(account.highest, account.bytes.current)

    def __del__(self) -> None:
        if self.size:
            self.account.bytes.remove(self.size)
            self.account.blocks.remove(1)
            self.account.by_line[self.place] -= self.requested
