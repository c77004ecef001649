"""Tells the monitor which rank each process is, and when it leaves."""

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from ..places import Place, stack, user_lines
from ..simulator.events import WorldConnects, stream
from .forked import Forked, ProcessStarts
from .hooks import around
from .link import link
from .run import Judge, Process, Run, World

CLAIMED = "DEVICESAFE_CLAIMED_RANK"  # child processes inherit RANK, but are not ranks


class Finishing(NamedTuple):
    """The process is leaving its process group or exiting, so probes must send their results."""


class Exiting(NamedTuple):
    """The process's script has ended."""


class Launched(NamedTuple):
    """A launcher such as torchrun has started this process as a rank."""

    rank: int
    size: int
    rendezvous: str


class RankLeft(NamedTuple):
    """The rank will take part in no more collectives."""

    stack: list[Place]  # empty if its script has ended
    failing: bool


class RankProbe:
    def __init__(self) -> None:
        self.on_start(ProcessStarts())

    def on_start(self, event: ProcessStarts) -> None:
        link.send(link.status())
        names = ("RANK", "WORLD_SIZE", "MASTER_PORT")
        rank, size, port = (os.environ.get(name, "") for name in names)
        if rank.isdigit() and size.isdigit() and CLAIMED not in os.environ:
            self._set_rank(Launched(int(rank), int(size), port))

    def on_world(self, event: WorldConnects) -> None:
        self._set_rank(event)

    @around(
        "torch.distributed:destroy_process_group",
        "torch.distributed.distributed_c10d:destroy_process_group",
    )
    def destroy(self, original: Callable, group: Any = None) -> None:
        if dist.is_initialized() and group in (None, dist.group.WORLD):
            error = sys.exc_info()[1]  # set if this is called from a `finally`
            failing = bool(error.code if isinstance(error, SystemExit) else error)
            stream.emit(Finishing())
            link.send(RankLeft(user_lines(stack()), failing), wait=True)
        original(group)

    @around("os:fork")
    def fork(self, original: Callable) -> int:
        if (pid := original()) == 0 and sys._getframe(3).f_code is not Forked.__init__.__code__:
            link.register()
        return pid

    def _set_rank(self, event: Launched | WorldConnects) -> None:
        os.environ[CLAIMED] = "1"
        link.send(link.status())  # which names its node
        link.send(event, wait=True)
        link.rank, link.ranks = event.rank, tuple(range(event.size))


class RankJudge(Judge):
    """Keeps each Process's rank and world up to date. It sees a message before any detector."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.worlds: list[World] = []

    def on_launched(self, event: Launched, sender: Process) -> None:
        if self.run.is_started_by_python(sender):  # a shell may run several scripts for one rank
            self._join(sender, event)
            sender.launched_with = sender.world

    def on_world(self, event: WorldConnects, sender: Process) -> None:
        world = sender.world
        has_lost_one = any(member.ended for member in world.members.values())
        if (sender.rank, world.size) != (event.rank, event.size) or has_lost_one:
            self._join(sender, event)
        sender.generation += 1
        sender.left_at, sender.left_failing, sender.crashed = None, False, False

    def on_left(self, event: RankLeft, sender: Process) -> None:
        sender.left_at = event.stack or sender.left_at or []
        sender.left_failing, sender.has_exited = event.failing, not event.stack

    def _join(self, process: Process, event: Launched | WorldConnects) -> None:
        """Adds the process to the latest matching world that lacks its rank, or to a new world."""
        for world in reversed(self.worlds):
            is_alike = (world.size, world.rendezvous) == (event.size, event.rendezvous)
            is_live = any(not member.ended for member in world.members.values())
            lacks_rank = is_alike and event.rank not in world.members
            if lacks_rank and (is_live or isinstance(event, Launched)):
                break
        else:
            self.worlds.append(world := World(event.size, event.rendezvous))
        process.rank, process.world, process.generation = event.rank, world, 0
        world.members[event.rank] = process
