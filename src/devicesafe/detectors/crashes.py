"""Turns the exception that ends a process into one finding."""

import dataclasses
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..blame import reason_not_simulated
from ..errors import DeviceError
from ..findings import Finding
from ..places import Place, owner, traceback_frames, user_lines
from ..simulator.events import stream
from ..watching.forked import ProcessStarts
from ..watching.hooks import around
from ..watching.link import link
from ..watching.ranks import Exiting, Finishing, RankLeft
from ..watching.run import Judge, Process, Run, RunEnded
from .audit import Audited, start_auditing
from .causes import explain_exception
from .devices.strays import explain_device_error


class Crash(NamedTuple):
    finding: Finding | None
    is_certain: bool = False  # CUDA would raise it too, so a restart cannot help
    not_simulated: str | None = None
    is_spawned: bool = False  # a child of torch.multiprocessing, whose parent raises it again
    may_follow_from_values: bool = False


class Crashing(NamedTuple):
    """The process is about to report an exception from this line."""

    place: Place


def announce(exception: BaseException) -> None:
    """Reports an exception to the monitor. If the simulator raised it, the monitor ends the run."""
    crash = _describe(exception)
    stream.emit(Finishing())
    if crash.finding and not crash.is_certain:
        stream.emit(Crashing(Place(crash.finding.file, crash.finding.line)))
    link.send(link.status())
    link.send(crash, wait=True)


def _describe(exception: BaseException) -> Crash:
    cause: BaseException | None = exception
    while cause is not None:
        if hasattr(cause, "crash"):
            return cause.crash
        if reason := reason_not_simulated(cause):
            return Crash(None, True, f"{reason}, at {user_lines(traceback_frames(cause))[0]}")
        if isinstance(cause, DeviceError):
            return Crash(explain_device_error(cause), True)
        cause = cause.__cause__
    place = user_lines(traceback_frames(exception))[0]
    is_launcher = link.rank is None and (owner(place.file) != "user" or not place.line)
    if is_launcher or not isinstance(exception, Exception):
        return Crash(None)
    finding = explain_exception(exception)
    return Crash(finding, may_follow_from_values=_may_follow_from_values(exception))


def _may_follow_from_values(exception: Exception) -> bool:
    """Whether it could be the script's answer to a value, and not torch's to a wrong call."""
    if isinstance(exception, AttributeError | TypeError | NameError | ImportError):
        return False
    innermost = traceback_frames(exception)[:1]
    by_script = any(
        owner(frame.f_code.co_filename) in ("user", "library") for frame, _ in innermost
    )
    return by_script or isinstance(exception, FileNotFoundError)


class CrashProbe:
    """Sees an exception that is uncaught, ends a child process, or is followed by sys.exit."""

    def __init__(self) -> None:
        self.exit: tuple[object, Crash | None] = (0, None)
        self.pid = os.getpid()
        start_auditing()

    def on_start(self, event: ProcessStarts) -> None:
        self.pid = os.getpid()

    def on_audit(self, event: Audited) -> None:
        if event.name == "sys.excepthook":  # whichever hook the script has set
            announce(event.arguments[2])

    @around("multiprocessing.process:BaseProcess.run")
    def run_child(self, original: Callable, process: Any) -> None:
        try:
            original(process)
        except Exception as exception:
            announce(exception)
            raise
        finally:
            if os.getpid() != self.pid:  # a forked child skips atexit
                stream.emit(Exiting())

    @around("sys:exit")
    def exit_script(self, original: Callable, status: object = None) -> None:
        handled = sys.exc_info()[1]  # as in mp.spawn and Hydra, which print it themselves
        crash = _describe(handled) if handled else self.exit[1]  # multiprocessing exits twice
        self.exit = status, crash if status == 1 else None
        original(status)

    def on_exit(self, event: Exiting) -> None:
        (status, crash), self.exit = self.exit, (0, None)
        if link.has_reported or crash:  # skips data workers that never reported
            stream.emit(Finishing())
            link.send(link.status())
            if crash:
                is_spawned = multiprocessing.parent_process() is not None
                link.send(crash._replace(is_spawned=is_spawned), wait=True)
            link.send(RankLeft([], bool(status)), wait=True)

    @around("torch._utils:ExceptionWrapper.__init__")
    def wrap(self, original: Callable, wrapper: Any, exc_info: Any = None, **kwargs: Any) -> None:
        """Builds the finding in the data worker or replica thread, since only text leaves it."""
        original(wrapper, exc_info, **kwargs)
        if exception := (exc_info or sys.exc_info())[1]:
            wrapper.crash = _describe(exception)

    @around("torch._utils:ExceptionWrapper.reraise")
    def reraise(self, original: Callable, wrapper: Any) -> None:
        try:
            original(wrapper)
        except Exception as exception:
            if hasattr(wrapper, "crash"):
                vars(exception)["crash"] = wrapper.crash
            raise


class CrashJudge(Judge):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.first: Finding | None = None  # later crashes are its consequences
        self.first_is_the_cause = self.may_follow_from_values = False

    def on_crash(self, event: Crash, sender: Process) -> None:
        follows = any(member.failed for member in sender.world.members.values())
        sender.crashed = True
        # A script may try something in a child, such as a batch size, and handle its failure.
        is_child = sender.rank < 0 and any(sender.parent == p.pid for p in self.run.processes)
        if event.not_simulated:
            self.run.report.not_simulated, self.run.stopped = event.not_simulated, True
        elif event.finding and event.is_certain and (event.is_spawned or not is_child):
            self.run.stop(event.finding)
        elif event.finding and not follows and not self.first_is_the_cause:
            self.first, self.may_follow_from_values = event.finding, event.may_follow_from_values
            self.first_is_the_cause = sender.rank >= 0 or event.is_certain

    def on_end(self, event: RunEnded, sender: None) -> None:
        """Reports a crash only if the run failed, since a launcher may have restarted the rank."""
        if not (event.failed and self.first):
            return
        report, place = self.run.report, Place(self.first.file, self.first.line)
        findings = report.findings
        for number, finding in enumerate(findings):
            is_there = (finding.file, finding.line) == place
            if is_there and finding.kind in ("unordered_read", "two_writers"):
                findings[number] = dataclasses.replace(finding, severity="error")
                return
        if report.assumed and self.may_follow_from_values and place not in self.run.causes:
            read, what = list(report.assumed.items())[-1]
            report.not_simulated = (
                f"{self.first.message}, at {place}. That may follow from a missing value: {read} "
                f"got {what}. Run without --shapes-only, on a smaller model, to find out"
            )
        else:
            self.run.add(self.run.causes.get(place, self.first))
