"""Turns a reason to stop on any rank into a decision that all ranks take at the same step."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from enum import Enum

from ...errors import Failure, HungUp, Interrupted, Terminated
from ..devices.group import Group

REPEAT_SECONDS = 5  # launchers pass a Ctrl-C on, so one press arrives twice at once


class TimeIsUp(Failure):
    """A Timer's duration has passed. That was asked for, so the command succeeds."""

    status = 0


class Reason(Enum):
    """Why a run is interrupted: the error that ends it, and what its message adds."""

    SIGTERM = Terminated, ""
    SIGINT = Interrupted, ""
    SIGHUP = HungUp, ""
    WORKER_DIED = Failure, "a data worker has died, perhaps for lack of memory. "
    TIME_IS_UP = TimeIsUp, "The Timer's duration has passed. "

    def error(self, step: int, fresh: bool) -> Failure:
        kind, cause = self.value
        command = "the command without --fresh" if fresh else "the same command"
        return kind(f"{cause}Stopped and saved at step {step}. Run {command} to continue.")


REASONS = list(Reason)
STOP_SIGNALS = [getattr(signal, reason.name) for reason in REASONS if hasattr(signal, reason.name)]


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can handle signals. An ignored SIGHUP, as under nohup, stays so."""
    previous = {}
    for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []:
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
            previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class StopRequests:
    def __init__(self) -> None:
        self.since: dict[Reason, float] = {}
        parent = multiprocessing.parent_process()
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        self.launcher = os.getppid() if under_torchrun else None
        if parent and "RENDEZVOUS" in os.environ:
            self.launcher = parent.pid

    def request(self, reason: Reason) -> None:
        self.since.setdefault(reason, time.monotonic())

    def agree(self, group: Group, finish: bool, after: float = 0) -> tuple[Reason | None, bool]:
        """Any rank's request that is `after` seconds old, and whether any rank wants to finish."""
        if self.launcher not in (None, os.getppid()):
            self.request(Reason.SIGTERM)  # nobody is left to stop this rank
        now = time.monotonic()
        due = [reason in self.since and now - self.since[reason] >= after for reason in REASONS]
        finish, *votes = group.any([finish, *due])
        return REASONS[votes.index(True)] if any(votes) else None, finish

    def on_signal(self, number: int, frame: object) -> None:
        reason = Reason[signal.Signals(number).name]
        if reason is Reason.SIGINT and reason not in self.since and os.isatty(2):
            with contextlib.suppress(OSError):
                os.write(2, b"Saving after this step. If it hangs, press Ctrl-C again.\n")
        self.request(reason)
        if reason is Reason.SIGINT and time.monotonic() - self.since[reason] > REPEAT_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
