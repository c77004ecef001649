"""Turns a reason to stop on any rank into a decision that all ranks take at the same step."""

import contextlib
import multiprocessing
import os
import signal
import time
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


class StopRequests:
    """Collects this process's reasons to stop, until the ranks vote on them between two steps."""

    def __init__(self) -> None:
        self.since: dict[Reason, float] = {}
        self.torchrun_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self.own_launcher = multiprocessing.parent_process() if "RENDEZVOUS" in os.environ else None

    def request(self, reason: Reason) -> None:
        self.since.setdefault(reason, time.monotonic())

    def agree(self, group: Group, finish: bool, after: float = 0) -> tuple[Reason | None, bool]:
        """Any rank's request that is `after` seconds old, and whether any rank wants to finish."""
        if self._launcher_has_died():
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

    def _launcher_has_died(self) -> bool:
        if self.own_launcher:  # on Windows, an orphan's getppid() does not change
            return not self.own_launcher.is_alive()
        return self.torchrun_pid not in (None, os.getppid())
