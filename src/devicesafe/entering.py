"""Puts a process on the virtual GPUs that its environment names, until it exits."""

import atexit
import contextlib
import json
import os

from .simulator.session import virtual_gpus
from .watching.link import MONITOR
from .watching.setup import Setup


def simulate_this_process() -> None:
    _, count, memory, visible = json.loads(os.environ["DEVICESAFE_REHEARSAL"])
    enter(count, memory, visible)


def enter(count: int, memory: int | str | None, visible: str | None) -> None:
    block = contextlib.ExitStack()
    block.enter_context(virtual_gpus(count, memory=memory)).outer_visible = visible
    if MONITOR in os.environ:
        from .detectors.session import probing  # an unwatched rehearsal starts sooner without

        further = []
        if (setup := Setup.of_this_process()).role:
            from .comparing.probes import make_probes

            further = make_probes(setup)
        block.enter_context(probing(*further))
    atexit.register(block.close)
