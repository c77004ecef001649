"""What the monitor knows of a run: its processes, their ranks, and the findings so far."""

import contextlib
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ..checker.report import Finding
from ..places import UNKNOWN
from ..simulator.events import Stream
from .link import Status, link
from .report import RunReport

TICK_SECONDS = 0.25


@dataclass(eq=False)
class World:
    """The processes that count each other as ranks. Those of another node are missing."""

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
    is_waiting: bool = False  # for other ranks
    failed: bool = False
    crashed: bool = False  # with an exception
    has_exited: bool = False  # its own code has ended, and it has said so
    ended: bool = False
    status: Status = Status([UNKNOWN], {})  # noqa: RUF009  # it is never changed
    questions: Connection | None = None

    def ask(self) -> Status:
        """Where it stands now, or failing that where it last stood."""
        if self.pid == os.getpid() and not self.ended:
            self.status = link.status()
        with contextlib.suppress(OSError, EOFError):
            if self.questions and not self.ended:
                self.questions.send_bytes(b"?")
                if self.questions.poll(2):
                    self.status = self.questions.recv()
        return self.status


class Tick(NamedTuple):
    """Comes every TICK_SECONDS, for what no message announces."""


class RunEnded(NamedTuple):
    failed: bool


class Run:
    def __init__(self) -> None:
        self.stream = Stream()  # each event comes with the process that it is about
        self.processes: list[Process] = []
        self.report = RunReport()
        self.stopped = False
        self.stopped_over: Finding | None = None

    def is_started_by_python(self, process: Process) -> bool:
        """Whether its parent has reported too, as a launcher does and a shell does not."""
        return process.parent in (os.getpid(), *(other.pid for other in self.processes))

    def add(self, finding: Finding) -> None:
        """All ranks run the same lines, so one finding of a kind on a line is enough."""
        known = ((other.kind, other.file, other.line) for other in self.report.findings)
        if (finding.kind, finding.file, finding.line) not in known:
            self.report.findings.append(finding)

    def stop(self, finding: Finding) -> None:
        """Reports what the run cannot get past. The monitor then ends every process."""
        self.stopped, self.stopped_over = True, self.stopped_over or finding


class Judge:
    def __init__(self, run: Run) -> None:
        self.run = run


class Meetings:
    """Brings together the messages that ranks send about the same thing."""

    KEPT = 256  # some never meet, as when one rank validates alone

    def __init__(self) -> None:
        self.open: dict[Hashable, dict[int, Any]] = {}

    def arrive(self, sender: Process, ranks: Sequence[int], key: Hashable, message: Any) -> list:
        """All their messages in the order of ranks once the last has come, and else none."""
        key = (sender.world, tuple(ranks), key)
        arrived = self.open.setdefault(key, {})
        arrived[sender.rank] = message
        if arrived.keys() >= set(ranks) and len(ranks) > 1:
            del self.open[key]
            return [arrived[rank] for rank in ranks]
        if len(self.open) > self.KEPT:
            del self.open[next(iter(self.open))]
        return []
