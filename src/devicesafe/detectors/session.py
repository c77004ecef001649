"""Starts the detectors: for a block and the processes that start in it, or in one process."""

import contextlib
import os
from collections.abc import Collection, Iterator
from unittest import mock

from ..errors import CannotSimulate, DeviceError
from ..simulator.events import stream
from ..simulator.rehearsal import rehearsal
from ..watching.hooks import hooked
from ..watching.link import MONITOR, link
from ..watching.monitor import Monitor
from ..watching.ranks import Exiting, RankProbe
from ..watching.report import RunReport
from . import JUDGES, make_probes
from .crashes import Crash, announce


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
    monitor = Monitor(JUDGES, ignore)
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


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Runs the probes, which report to the monitor in the environment. Needs virtual GPUs."""
    link.open()
    link.send(link.status())
    probes = [RankProbe(), *make_probes()]
    try:
        with stream.listening(*probes), hooked(*probes):
            try:
                yield
            finally:
                stream.emit(Exiting())
    finally:
        link.close()
