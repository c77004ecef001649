"""Watches a block of Python code, and the processes that start in it."""

import contextlib
import os
from collections.abc import Collection, Iterator
from unittest import mock

from ..detectors.crashes import Crash, announce
from ..errors import CannotSimulate, DeviceError
from ..simulator.rehearsal import rehearsal
from .link import MONITOR, link
from .monitor import Monitor
from .probes import probing
from .report import RunReport


@contextlib.contextmanager
def watch(
    count: int, memory: int | str | None = None, ignore: Collection[str] = ()
) -> Iterator[RunReport]:
    """`rehearsal`, with the detectors of `devicesafe run`. The report is complete after the block.

    A hang ends the other processes, which makes this one's wait for them fail.
    """
    if MONITOR in os.environ:  # an outer watch has this process already, and will report
        with rehearsal(count, memory):
            try:
                yield RunReport()
            except Exception:
                link.send(Crash(None), wait=True)  # so the ranks that wait for it are in no hang
                raise
        return
    monitor = Monitor(ignore)
    try:
        with (
            monitor.serving() as variables,
            mock.patch.dict(os.environ, variables),
            rehearsal(count, memory),
            probing(),
        ):
            try:
                yield monitor.report
            except Exception as error:
                monitor.failed = True
                if isinstance(error, DeviceError):
                    announce(error)
                raise
    finally:
        if monitor.report.not_simulated:
            raise CannotSimulate(monitor.report.not_simulated)
