"""Turns a signal to any rank into a decision that all ranks take at the same step."""

import multiprocessing
import os
import signal
import time

import torch

from ..errors import Failure, Interrupted, Terminated
from .group import Group

PATIENCE = 5  # seconds; launchers pass a Ctrl-C on, so it arrives twice at once


class StopSignals:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.received: dict[int, float] = {}
        parent = multiprocessing.parent_process()
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        self.launcher = parent.pid if parent else os.getppid() if under_torchrun else None

    def __enter__(self) -> None:
        self.handlers = {n: signal.signal(n, self._note) for n in (signal.SIGTERM, signal.SIGINT)}

    def _note(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number not in self.received and os.isatty(2):
            os.write(2, b"Saving after this step. If it hangs, press Ctrl-C again.\n")
        first = self.received.setdefault(number, time.monotonic())
        if number == signal.SIGINT and time.monotonic() - first > PATIENCE:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def __exit__(self, *error: object) -> None:
        for number, handler in self.handlers.items():
            # Once the run is ending, a repeated signal must not cut its message short.
            signal.signal(number, signal.SIG_IGN if self.received else handler)

    def agree(self, after: float = 0) -> type[Failure] | None:
        """How to end, if a signal came at least `after` seconds ago. Every rank must call it."""
        due = [n for n, then in self.received.copy().items() if time.monotonic() - then >= after]
        orphaned = self.launcher not in (None, os.getppid())  # nobody is left to stop this rank
        votes = [signal.SIGTERM in due or orphaned, signal.SIGINT in due]
        terminated, interrupted = self.group.sum(torch.tensor(votes, dtype=torch.int32)).tolist()
        return Terminated if terminated else Interrupted if interrupted else None
