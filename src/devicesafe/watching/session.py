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
    """Runs a block as `rehearsal` does, with the detectors of `devicesafe run`.

    The yielded report is complete after the block. On a deadlock the other processes are killed, so
    this process's wait for them raises.
    """
    if MONITOR in os.environ:  # an outer `watch` already covers this process, and reports
        with rehearsal(count, memory):
            try:
                yield RunReport()
            except Exception:
                link.send(Crash(None), wait=True)  # the ranks that wait for it are not deadlocked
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
