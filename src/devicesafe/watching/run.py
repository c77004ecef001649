"""What the monitor knows of a run: its processes, their ranks, and the findings so far."""

import contextlib
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ..findings import Finding
from ..places import UNKNOWN, Place
from ..simulator.events import Stream
from .link import Status, link
from .report import RunReport
from .setup import Setup

TICK_SECONDS = 0.25


@dataclass(eq=False)
class World:
    """The processes of one default process group, as far as they report to this monitor."""

    size: int = 0
    rendezvous: str = ""
    members: dict[int, "Process"] = field(default_factory=dict)


@dataclass(eq=False)
class Process:
    pid: int
    parent: int
    rank: int = -1
    world: World = field(default_factory=World)
    launched_with: World | None = None  # the world that torchrun started it in
    generation: int = 0  # how often it has called init_process_group in its world
    is_waiting: bool = False  # blocked in a collective
    crashed: bool = False  # it has reported an exception
    left_at: list[Place] | None = None  # its stack as it left its world. Empty if it just exited
    left_failing: bool = False  # it left during an exception, or with an error status
    has_exited: bool = False  # it has reported the end of its script
    ended: bool = False
    status: Status = Status([UNKNOWN], {})  # noqa: RUF009  # it is never changed
    status_connection: Connection | None = None

    @property
    def failed(self) -> bool:
        return self.crashed or self.left_failing

    @property
    def has_left(self) -> bool:
        return self.left_at is not None

    def ask(self) -> Status:
        """Asks the process for its status. If it does not answer, returns the last one known."""
        if self.pid == os.getpid() and not self.ended:
            self.status = link.status()
        with contextlib.suppress(OSError, EOFError):
            if self.status_connection and not self.ended:
                self.status_connection.send_bytes(b"?")
                if self.status_connection.poll(2):
                    self.status = self.status_connection.recv()
        return self.status


class Tick(NamedTuple):
    """Emitted every TICK_SECONDS, so that judges can notice what no message reports."""


class RunEnded(NamedTuple):
    failed: bool


class Run:
    def __init__(self) -> None:
        self.stream = Stream()  # each event comes with the process that it is about
        self.processes: list[Process] = []
        self.report = RunReport()
        self.stopped = False
        self.fatal_finding: Finding | None = None
        self.setup = Setup()
        self.causes: dict[Place, Finding] = {}  # what to report in place of a crash at that line

    def is_started_by_python(self, process: Process) -> bool:
        """Whether the parent process also reports here, as torchrun does and a shell does not."""
        return process.parent in (os.getpid(), *(other.pid for other in self.processes))

    def add(self, finding: Finding) -> None:
        """Adds a finding, once for each kind and line, since all ranks run the same code."""
        known = ((other.kind, other.file, other.line) for other in self.report.findings)
        if (finding.kind, finding.file, finding.line) not in known:
            self.report.findings.append(finding)

    def stop(self, finding: Finding) -> None:
        """Reports a fatal finding. The monitor then kills every process."""
        self.report.usage.has_overflowed |= finding.kind == "out_of_memory"
        self.stopped, self.fatal_finding = True, self.fatal_finding or finding


class Judge:
    """The part of a detector that runs in the monitor, and compares the ranks' messages."""

    KEPT = 256  # some keys never get every rank's message, as when one rank validates alone

    def __init__(self, run: Run) -> None:
        self.run = run
        self._incomplete: dict[Hashable, dict[int, Any]] = {}

    def collect(self, sender: Process, ranks: Sequence[int], key: Hashable, message: Any) -> list:
        """Collects one message from each rank for the same key, such as one step or one epoch.

        Returns all ranks' messages, in rank order, once the last has arrived.
        """
        key = (sender.world, tuple(ranks), key)
        arrived = self._incomplete.setdefault(key, {})
        arrived[sender.rank] = message
        if arrived.keys() >= set(ranks) and len(ranks) > 1:
            del self._incomplete[key]
            return [arrived[rank] for rank in ranks]
        if len(self._incomplete) > self.KEPT:
            del self._incomplete[next(iter(self._incomplete))]
        return []
