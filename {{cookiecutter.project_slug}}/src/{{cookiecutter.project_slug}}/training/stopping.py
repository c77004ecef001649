"""Turns a signal to any rank into a decision that all ranks take at the same step."""

import multiprocessing
import os
import signal

import torch

from ..errors import Failure, Interrupted, Terminated
from .group import Group


class StopSignals:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.received: set[int] = set()
        parent = multiprocessing.parent_process()
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        self.launcher = parent.pid if parent else os.getppid() if under_torchrun else None

    def __enter__(self) -> None:
        self.handlers = {
            number: signal.signal(number, lambda number, _: self.received.add(number))
            for number in (signal.SIGTERM, signal.SIGINT)
        }

    def __exit__(self, *error: object) -> None:
        for number, handler in self.handlers.items():
            # Once the run is ending, a repeated signal must not cut its message short.
            signal.signal(number, signal.SIG_IGN if self.received else handler)

    def agree(self) -> type[Failure] | None:
        """How to end, if at all. Every rank must call it."""
        orphaned = self.launcher not in (None, os.getppid())  # nobody is left to stop this rank
        votes = [signal.SIGTERM in self.received or orphaned, signal.SIGINT in self.received]
        terminated, interrupted = self.group.sum(torch.tensor(votes, dtype=torch.int32)).tolist()
        return Terminated if terminated else Interrupted if interrupted else None
