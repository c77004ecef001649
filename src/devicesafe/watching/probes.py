"""Starts and ends the probes of one process."""

import contextlib
from collections.abc import Iterator

from ..detectors import make_probes
from ..simulator.events import stream
from .hooks import hooked
from .link import link
from .ranks import Exiting, RankProbe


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
