"""Checks that a file has one writer, and that its readers wait for that writer.

Vector clocks tell whether anything synchronizes two accesses, so a race is found whichever rank
happened to come first.
"""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ...findings import Finding
from ...watching.report import error, warning
from ...watching.run import Judge, Process, Run, RunEnded, World
from ..hangs.branching import polls
from ..hangs.matching import CallJoinsRound, Unpaired
from .accesses import Access, Mode, TestsPath
from .signalling import Synchronizes

VERBS = {"write": "writes", "append": "appends to", "update": "changes"}
VERBS |= {"replace": "replaces", "remove": "removes", "make": "makes"}
# Two accesses of one of these modes do not conflict: reads, updates of parts, and atomic renames.
SHARED = ("read", "update", "replace")
FORGET_ABOVE = 4096  # the number of tracked files above which old accesses are dropped


class TimedAccess(NamedTuple):
    access: Access
    rank: int
    time: int  # on that rank's clock


Table = dict[tuple[int, Mode], TimedAccess]  # one file's latest accesses, by rank and mode


@dataclass
class Files:
    """The file accesses of one world's ranks, and each rank's vector clock."""

    clocks: dict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    accesses: dict[str, Table] = field(default_factory=dict)
    published: dict[str, Counter[int]] = field(default_factory=dict)  # the writers' clocks, by path
    users: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # ranks, by lock
    limit: int = FORGET_ABOVE

    def follow(self, rank: int, others: set[int]) -> None:
        """Orders a rank after everything that the others have done so far."""
        for other in others - {rank}:
            self.clocks[rank] |= self.clocks[other]

    def forget(self, ranks: list[int]) -> None:
        """Drops accesses that precede every rank, and files that are only read, to save memory."""
        for path, table in list(self.accesses.items()):
            is_past = all(self.clocks[r][p.rank] >= p.time for p in table.values() for r in ranks)
            is_data = (
                all(mode == "read" for _, mode in table) and len(self.accesses) > FORGET_ABOVE / 2
            )
            if is_past or is_data:
                del self.accesses[path]
                self.published.pop(path, None)
                self.users.pop(path, None)
        self.limit = max(FORGET_ABOVE, 2 * len(self.accesses))


class RaceJudge(Judge):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.files: dict[World, Files] = defaultdict(Files)
        # Each with its path, in case that turns out to be a lock.
        self.found: dict[tuple, tuple[str, Finding]] = {}
        self.locks: set[str] = set()

    def on_joined(self, event: CallJoinsRound, sender: Process) -> None:
        files, arrived = self.files[sender.world], set(event.round.calls)
        for rank in arrived:
            files.follow(rank, arrived)

    def on_unpaired(self, event: Unpaired, sender: Process) -> None:
        self.files[sender.world].follow(event.receiver, set(sender.world.members))

    def on_synchronizing(self, event: Synchronizes, sender: Process) -> None:
        files = self.files[sender.world]
        files.follow(sender.rank, files.users[event.name])
        files.users[event.name].add(sender.rank)
        if any(path == event.name for path, _ in self.found.values()):
            self.locks.add(event.name)

    def on_path_test(self, event: TestsPath, sender: Process) -> None:
        files = self.files[sender.world]
        clock, table = files.clocks[sender.rank], files.accesses.get(event.path, {})
        for past in list(table.values()):
            # Had this rank tested sooner, it would have made or removed the path too.
            if past.access.tested_at == event.place and past.access.mode in ("make", "remove"):
                self._compare(past, TimedAccess(past.access, sender.rank, 0), clock, table)
        if event.is_there:
            clock |= files.published.get(event.path, Counter())

    def on_access(self, event: Access, sender: Process) -> None:
        files, rank, path = self.files[sender.world], sender.rank, event.path
        clock = files.clocks[rank]
        if event.mode == "create" and path.endswith(".lock"):
            self.on_synchronizing(Synchronizes(path), sender)
        if path.endswith(".lock") or path in files.users:
            return
        before = clock.copy()
        clock[rank] += 1
        if event.mode != "read":  # only a renamed file is complete as soon as it exists
            known = clock.copy() if event.mode == "replace" else before
            for seen in (path, os.path.dirname(path)):
                files.published[seen] = files.published.get(seen, Counter()) | known
        table, now = files.accesses.setdefault(path, {}), TimedAccess(event, rank, clock[rank])
        for past in table.values():
            self._compare(past, now, clock, table)
        table[rank, event.mode] = now
        if event.mode == "read":
            clock |= files.published.get(path, Counter())
        if len(files.accesses) > files.limit:
            files.forget(list(sender.world.members))

    def on_end(self, event: RunEnded, sender: None) -> None:
        for path, finding in self.found.values():
            if path not in self.locks:
                self.run.add(finding)

    def _compare(
        self, past: TimedAccess, now: TimedAccess, clock: Counter[int], table: Table
    ) -> None:
        is_unordered = past.rank != now.rank and past.time > clock[past.rank]
        if is_unordered and (finding := _conflict(past, now, table)):
            key = finding.kind, finding.file, finding.line
            self.found.setdefault(key, (now.access.path, finding))


def _conflict(one: TimedAccess, other: TimedAccess, table: Table) -> Finding | None:
    modes = {one.access.mode, other.access.mode}
    if "create" in modes or (len(modes) == 1 and one.access.mode in SHARED):
        return None
    name = os.path.basename(one.access.path)
    if "read" not in modes:
        first, second = sorted((one, other), key=lambda past: past.rank)
        there = "" if first.access.place == second.access.place else f" at {first.access.place}"
        message = (
            f"Rank {second.rank} {VERBS[second.access.mode]} {name} here, while rank {first.rank} "
            f"{VERBS[first.access.mode]} it{there}. Nothing synchronizes them, so they can collide."
        )
        fix = "Let only rank 0 do it, or put the rank in the file's name."
        fix = "Pass exist_ok=True, or let only rank 0 do it." if "make" in modes else fix
        return warning("two_writers", second.access.place, message, fix)
    reader, writer = (one, other) if one.access.mode == "read" else (other, one)
    if writer.access.mode == "replace" and (reader.rank, "replace") in table:
        return None
    message = (
        f"Rank {reader.rank} reads {name} here, and rank {writer.rank} {VERBS[writer.access.mode]} "
        f"it at {writer.access.place}. Nothing synchronizes them, so it may be missing or half "
        "written."
    )
    fix = "Let one rank write it, and call dist.barrier() on every rank between the two lines."
    in_library = reader.access.by_library and reader.access.place == writer.access.place
    may_be_intended = in_library or any(map(polls, (reader.access.place, reader.access.tested_at)))
    report = error if writer.access.mode in ("write", "remove") and not may_be_intended else warning
    return report("unordered_read", reader.access.place, message, fix)
