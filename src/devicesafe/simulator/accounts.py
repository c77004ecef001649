"""Counts the live memory of each virtual GPU, as CUDA's allocator rounds it."""

import functools
import itertools
import os
import sys
from collections import Counter
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Literal

from ..errors import OutOfMemory
from ..places import Place, owner, torch_caller, user_line
from ..sizes import format_size

BLOCK = 512  # bytes
USUAL_CAPACITY = 16 * 2**30  # the capacity that a GPU without a limit reports
LINES_SHOWN = 5
MAKE_BUFFERS = ("/optim/", "/fsdp/", "/parallel/distributed.py", "/clip_grad.py", "/checkpoint/")
Purpose = Literal["weights", "gradients", "optimizer_state", "activations", "other"]
Peak = Counter[tuple[Purpose, Place]]  # in bytes
_numbers = itertools.count()


@dataclass(eq=False, slots=True)
class Block:
    number: int  # in the order of allocation
    size: int
    place: Place
    purpose: Purpose  # a first guess, which a probe corrects once it knows more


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
    live: set[Block] = field(default_factory=set)
    set_the_peak: int = -1  # the number of that block
    freed_since_peak: list[Block] = field(default_factory=list)

    @property
    def capacity(self) -> int:
        return self.limit or USUAL_CAPACITY

    def add(self, block: Block, requested: int) -> None:
        self.bytes.add(block.size)
        self.blocks.add(1)
        self.by_line[block.place] += requested
        self.live.add(block)
        if self.bytes.current > self.highest:
            self.highest, self.set_the_peak = self.bytes.current, block.number
            self.freed_since_peak = []

    def remove(self, block: Block, requested: int) -> None:
        self.bytes.remove(block.size)
        self.blocks.remove(1)
        self.by_line[block.place] -= requested
        self.live.discard(block)
        if block.number <= self.set_the_peak:
            self.freed_since_peak.append(block)

    def at_peak(self) -> Peak:
        """What was live when the most memory was."""
        earlier = {block for block in self.live.copy() if block.number <= self.set_the_peak}
        peak: Peak = Counter()
        for block in earlier.union(self.freed_since_peak):
            peak[block.purpose, block.place] += block.size
        return peak

    def require(self, size: int) -> None:
        """Raises CUDA's out-of-memory error unless `size` more bytes fit."""
        if self.limit is None or self.bytes.current + size <= self.limit * self.fraction:
            return
        self.refusals += 1
        here = _line_to_show()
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
            self.place = _line_to_show()
            self.block = Block(next(_numbers), size, self.place, _purpose_by_caller())
            account.add(self.block, requested)

    def __del__(self) -> None:
        if self.size:
            self.account.remove(self.block, self.requested)


def _line_to_show() -> Place:
    """A package's `__main__.py` often has one line for the whole run, which would say nothing."""
    place = user_line()
    return torch_caller() if place.file.endswith("__main__.py") else place


def _purpose_by_caller() -> Purpose:
    """What a new tensor is for, by the part of torch that makes it."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (purpose := _purpose_in(frame.f_code)) is None:
        frame = frame.f_back
    return purpose or "activations"


@functools.cache
def _purpose_in(code: CodeType) -> Purpose | None:
    whose, file = owner(code.co_filename), code.co_filename.replace(os.sep, "/")
    if whose != "torch":
        return None if whose in ("devicesafe", "python") else "activations"
    if file.endswith("nn/modules/module.py"):
        by_function: dict[str, Purpose] = {"_apply": "weights", "_call_impl": "activations"}
        return by_function.get(code.co_name)
    return "other" if any(part in file for part in MAKE_BUFFERS) else None
