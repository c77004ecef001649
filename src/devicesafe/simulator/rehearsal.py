"""Extends a simulation to the Python processes that start inside it."""

import contextlib
import json
import os
from collections.abc import Iterator
from unittest import mock

from ..installation import LIBRARY
from . import session
from .simulation import VISIBLE, Simulation


@contextlib.contextmanager
def rehearsal(count: int, memory: int | str | None = None) -> Iterator[Simulation]:
    """Like `virtual_gpus`, but also for child processes: torchrun, mp.spawn, Lightning's ranks."""
    variables = environment(count, memory)
    with (
        session.virtual_gpus(count, memory=memory) as simulation,
        mock.patch.dict(os.environ, variables),
    ):
        yield simulation


def environment(count: int, memory: int | str | None) -> dict[str, str]:
    """The environment variables that give a new Python process virtual GPUs."""
    startup = str(LIBRARY / "startup")  # Python runs its sitecustomize.py
    others = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p and p != startup]
    # This value is about real GPUs, unlike one that a launcher sets later.
    visible = os.environ.get(VISIBLE)
    return {
        "PYTHONPATH": os.pathsep.join([startup, *others]),
        "DEVICESAFE_REHEARSAL": json.dumps([str(LIBRARY.parent), count, memory, visible]),
    }
