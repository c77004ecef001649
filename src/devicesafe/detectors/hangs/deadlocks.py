"""Finds ranks that wait for each other, or for a rank that has exited."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from ...places import Place
from ...watching.ranks import RankLeft
from ...watching.report import error
from ...watching.run import TICK_SECONDS, Judge, Process, Run, Tick, World
from .branching import branch_line
from .collectives import Call
from .matching import LOG_EVERYWHERE, CallJoinsRound, Round, fix_for_branches, logged_by_some
from .waits import RankWaits

# A rank that disappears silently may have been killed. Its launcher gets this long to end the
# others.
LAUNCHER_SECONDS = 5


class Wait(NamedTuple):
    round: Round
    call: Call
    stack: list[Place]


class DeadlockJudge(Judge):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.open: dict[Process, dict[int, Round]] = defaultdict(dict)  # by call id
        self.waits: dict[Process, Wait] = {}
        self.ticks_since_end: Counter[Process] = Counter()
        self.suspects: set[Round] = set()

    def on_joined(self, event: CallJoinsRound, sender: Process) -> None:
        paired = event.round
        if paired.missing:
            self.open[sender][paired.calls[sender.rank].call_id] = paired
            return
        for rank, call in paired.calls.items():
            process = paired.world.members[rank]
            self.open[process].pop(call.call_id, None)
            if process in self.waits and self.waits[process].round is paired:
                self._end_wait(process)

    def on_wait(self, event: RankWaits, sender: Process) -> None:
        if event.call_id is None:
            self._end_wait(sender)
        elif paired := self.open[sender].get(event.call_id):
            self.waits[sender] = Wait(paired, paired.calls[sender.rank], event.stack)
            sender.is_waiting = True
            self._check_for_deadlock()

    def on_left(self, event: RankLeft, sender: Process) -> None:
        self._end_wait(sender)
        self._check_for_deadlock()
        self._check_for_abandoned_calls(sender.world)

    def on_tick(self, event: Tick, sender: None) -> None:
        for process in self.run.processes if self.waits else ():
            if process.ended and process.rank >= 0 and not (process.has_exited or process.failed):
                self.ticks_since_end[process] += 1
                if self.ticks_since_end[process] * TICK_SECONDS > LAUNCHER_SECONDS:
                    self.run.stream.emit(RankLeft([], failing=False), process)
        # A thread that has just been given work still looks idle, so wait for a second tick.
        stuck = self._stuck(lambda process: any(process.ask().threads))
        if stuck and {self.waits[process].round for process in stuck} == self.suspects:
            self._report(stuck)
        self.suspects = {self.waits[process].round for process in stuck}

    def _end_wait(self, process: Process) -> None:
        self.waits.pop(process, None)
        process.is_waiting = False

    def _check_for_deadlock(self) -> None:
        if stuck := self._stuck(lambda process: bool(process.ask().threads)):
            self._report(stuck)

    def _check_for_abandoned_calls(self, world: World) -> None:
        """Reports an async collective that some rank never joined.

        NCCL finishes every collective before it shuts down, even if the script never waited for it.
        """
        members = world.members.values()
        if all(process.has_left and not process.failed for process in members):
            for process in members:
                for paired in self.open[process].values():
                    call = paired.calls[process.rank]
                    if call.is_nccl and paired.missing and call.name not in ("send", "recv"):
                        self.waits[process] = Wait(paired, call, call.stack)
                        self._report({process})
                        return

    def _stuck(self, has_helper: Callable[[Process], bool]) -> set[Process]:
        """The deadlocked ranks: those left after removing every rank whose wait can still end."""
        stuck = {process for process in self.waits if not process.ended}
        stuck = self._remove_unblocked(stuck, helped=set())
        # Then ask the remaining ones whether another of their threads could make the missing call.
        return self._remove_unblocked(stuck, helped=set(filter(has_helper, stuck)))

    def _remove_unblocked(self, stuck: set[Process], helped: set[Process]) -> set[Process]:
        while free := {process for process in stuck if self._can_continue(process, stuck - helped)}:
            stuck = stuck - free
        return stuck

    def _can_continue(self, process: Process, stuck: set[Process]) -> bool:
        """Whether every rank that this process waits for could still make the matching call."""
        wait = self.waits[process]

        def can_still_call(other: Process) -> bool:
            if other.failed:  # its own error is the finding, and its launcher ends the run
                return True
            is_gone = other.has_exited or (other.has_left and not wait.call.connects)
            return not is_gone and other not in stuck

        for rank in wait.round.missing:
            launch = process.launched_with
            if rank in wait.round.world.members:
                candidates = [wait.round.world.members[rank]]
            # Any of them may still become that rank.
            elif launch and len(launch.members) == launch.size:
                candidates = list(launch.members.values())
            else:
                continue
            if not any(map(can_still_call, candidates)):
                return False
        return True

    def _report(self, stuck: set[Process]) -> None:
        first = min(stuck, key=lambda process: process.rank)
        launched = first.launched_with.members.values() if first.launched_with else ()
        gone = {p for p in (*first.world.members.values(), *launched) if p.has_left}
        lines, stacks = [], []
        for process in sorted(stuck | gone, key=lambda process: process.rank):
            places = self.waits[process].stack if process in stuck else process.left_at or []
            location = f" at {places[0]}: {places[0].source}" if places else ""
            if process in stuck:
                doing = f"waits in {self.waits[process].call}"
            else:
                doing = "has destroyed the process group" if places else "has ended"
            lines.append(f"rank {process.rank} {doing}{location}")
            stacks.append(places)
        name = self.waits[first].call.name
        message = "\n".join(["These ranks can never go on. On GPUs the run hangs here.", *lines])
        calls = [self.waits[process].call for process in stuck]
        logged = logged_by_some(calls)
        fix = LOG_EVERYWHERE if logged else FIXES.get(name) or fix_for_branches(calls)
        self.run.stop(error("deadlock", logged or branch_line(stacks), message, fix))


PAIR_MESSAGES = "Pair each send with a recv in the same order, or use batch_isend_irecv."
FIXES = {
    "init_process_group": (
        "Call it in every process, each with its own rank and the actual world size."
    ),
    "new_group": "Call new_group on every rank, members or not, and in the same order.",
    "send": PAIR_MESSAGES,
    "recv": PAIR_MESSAGES,
}
