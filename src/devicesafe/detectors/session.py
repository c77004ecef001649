"""Starts the detectors: for a block and the processes that start in it, or in one process."""

import contextlib
import os
from collections.abc import Collection, Iterator
from unittest import mock

from ..errors import BadInput, CannotSimulate, DeviceError
from ..simulator.events import stream
from ..simulator.rehearsal import rehearsal
from ..simulator.shapes.session import shapes_only
from ..sizes import parse_size
from ..watching.files.functions import hiding_files
from ..watching.files.view import scratch_folder
from ..watching.hooks import hooked
from ..watching.link import MONITOR, link
from ..watching.monitor import Monitor
from ..watching.nodes import HostNames
from ..watching.ranks import Exiting, RankProbe
from ..watching.report import RunReport
from ..watching.setup import Setup
from ..watching.torchrun import Torchrun
from . import JUDGES, make_probes
from .crashes import Crash, announce


@contextlib.contextmanager
def watch(
    count: int,
    memory: int | str | None = None,
    ignore: Collection[str] = (),
    *,
    nodes: int = 1,
    shapes_only: bool = False,
) -> Iterator[RunReport]:
    """Runs a block as `rehearsal` does, with the detectors of `devicesafe run`.

    The yielded report is complete after the block. On a deadlock the other processes are killed, so
    this process's wait for them raises.
    """
    if MONITOR in os.environ:  # an outer `watch` already covers this process, and reports
        if shapes_only and not Setup.of_this_process().shapes_only:
            raise BadInput("give --shapes-only to `devicesafe run`, which watches this process")
        with rehearsal(count, memory):
            try:
                yield RunReport()
            except Exception:
                link.send(Crash(None), wait=True)  # the ranks that wait for it are not deadlocked
                raise
        return
    monitor = Monitor(JUDGES, ignore)
    try:
        with scratch_folder() as scratch, monitor.serving() as variables:
            setup = Setup(str(scratch / "run"), nodes, shapes_only)
            monitor.expect(count, None if memory is None else parse_size(memory), setup)
            with (
                mock.patch.dict(os.environ, variables | setup.variables()),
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
def probing(*further: object) -> Iterator[None]:
    """Runs the probes, which report to the monitor in the environment. Needs virtual GPUs."""
    setup = Setup.of_this_process()
    with contextlib.ExitStack() as stack:
        link.open()
        stack.callback(link.close)
        if setup.hides_files:
            stack.enter_context(hiding_files(setup.folder))
        if setup.shapes_only:
            stack.enter_context(shapes_only())
        hosts = [HostNames()] if setup.nodes > 1 else []
        probes = [RankProbe(), Torchrun(setup), *hosts, *make_probes(setup, *further)]
        stack.enter_context(stream.listening(*probes))
        stack.enter_context(hooked(*probes))
        stack.callback(stream.emit, Exiting())
        yield
