"""Makes all ranks stop at the same step, when any one of them has a reason to."""

import contextlib
import multiprocessing
import os
import signal
import time
from enum import Enum

from ....failures import Failure, HungUp, Interrupted, Terminated
from ..devices.group import Group

REPEAT_SECONDS = 5  # launchers pass a Ctrl-C on, so one press arrives twice at once


class TimeIsUp(Failure):
    """A Timer's duration has passed. The user asked for that, so the exit status is 0."""

    status = 0


class Reason(Enum):
    """Why a run is interrupted. Each value is the error to raise, and the start of its message."""

    SIGTERM = Terminated, ""
    SIGINT = Interrupted, ""
    SIGHUP = HungUp, ""
    WORKER_DIED = Failure, "a data worker has died, perhaps for lack of memory. "
    TIME_IS_UP = TimeIsUp, "The Timer's duration has passed. "

    def error(self, step: int, fresh: bool) -> Failure:
        kind, cause = self.value
        return kind(f"{cause}Stopped and saved at step {step}. Run {command(fresh)} to continue.")


def command(fresh: bool) -> str:
    return "the command without --fresh" if fresh else "the same command"


REASONS = list(Reason)


class StopRequests:
    """Collects this process's reasons to stop, until the ranks vote on them between two steps."""

    def __init__(self) -> None:
        self.requested_at: dict[Reason, float] = {}
        self.torchrun_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self.own_launcher = multiprocessing.parent_process() if "RENDEZVOUS" in os.environ else None

    def request(self, reason: Reason) -> None:
        self.requested_at.setdefault(reason, time.monotonic())

    def agree(self, group: Group, finish: bool, after: float = 0) -> tuple[Reason | None, bool]:
        """Votes with the other ranks. Returns a reason to stop, and whether to finish early.

        One rank's vote is enough for either. A request counts once it is `after` seconds old.
        """
        if self._launcher_has_died():
            self.request(Reason.SIGTERM)  # nothing else would stop this orphaned rank
        now = time.monotonic()
        due = [
            reason in self.requested_at and now - self.requested_at[reason] >= after
            for reason in REASONS
        ]
        finish, *votes = group.any([finish, *due])
        return REASONS[votes.index(True)] if any(votes) else None, finish

    def on_signal(self, number: int, frame: object) -> None:
        """Requests a stop. A second Ctrl-C, some seconds later, ends the process at once."""
        reason = Reason[signal.Signals(number).name]
        if reason is Reason.SIGINT and reason not in self.requested_at and os.isatty(2):
            with contextlib.suppress(OSError):
                os.write(2, b"Saving after this step. If it hangs, press Ctrl-C again.\n")
        self.request(reason)
        waited = time.monotonic() - self.requested_at[reason]
        if reason is Reason.SIGINT and waited > REPEAT_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _launcher_has_died(self) -> bool:
        if self.own_launcher:  # on Windows, an orphan's getppid() does not change
            return not self.own_launcher.is_alive()
        return self.torchrun_pid not in (None, os.getppid())
