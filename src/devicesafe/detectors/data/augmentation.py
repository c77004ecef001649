"""Finds ranks whose datasets draw the same random numbers, with or without data workers."""

import os
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from ...places import Place
from ...simulator.placement import unsimulated
from ...watching.hooks import around
from ...watching.link import link
from ...watching.report import warning
from ...watching.run import Judge, Process, Run, RunEnded
from ..fingerprints import digest
from .epochs import Epoch, EpochProbe


class RandomDraw(NamedTuple):
    """Loading the first batch has advanced the global generators to these states."""

    rank_pid: int
    loader: Place
    states: dict[str, int]


class AugmentationProbe:
    def __init__(self, epochs: EpochProbe) -> None:
        self.epochs = epochs

    @around("torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch")
    def fetch(self, original: Callable, fetcher: Any, indices: Any) -> Any:
        epoch, worker = self.epochs.newest, get_worker_info()
        self.epochs.newest = None
        if not (epoch and epoch.sampler) or (worker.id if worker else epoch.workers):
            return original(fetcher, indices)
        before = _states()
        batch = original(fetcher, indices)
        if moved := {name: state for name, state in _states().items() if state != before.get(name)}:
            link.send(
                RandomDraw(os.getppid() if worker else os.getpid(), epoch.loader, moved), wait=True
            )
        return batch


def _states() -> dict[str, int]:
    with unsimulated():
        states = {"torch": torch.get_rng_state().tolist(), "random": random.getstate()}
    if "numpy.random" in sys.modules:
        states["NumPy"] = sys.modules["numpy.random"].get_state()
    return {name: digest(pickle.dumps(state)) for name, state in states.items()}


class AugmentationJudge(Judge):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        # The generators that were always equal on all ranks.
        self.shared: dict[Place, set[str]] = {}
        self.trained: set[Place] = set()

    def on_epoch(self, event: Epoch, sender: Process) -> None:
        if event.trained_on and len(event.ranks) == sender.world.size:
            self.trained.add(event.loader)

    def on_draw(self, event: RandomDraw, sender: Process) -> None:
        rank = next((p for p in self.run.processes if p.pid == event.rank_pid), sender)
        if draws := self.collect(rank, range(rank.world.size), event.loader, event):
            equal = set.intersection(*(set(draw.states.items()) for draw in draws))
            names = {name for name, _ in equal}
            self.shared[event.loader] = self.shared.get(event.loader, names) & names

    def on_end(self, event: RunEnded, sender: None) -> None:
        for loader, names in self.shared.items():
            if names and loader in self.trained:
                message = (
                    f"Every rank's dataset draws the same numbers from {min(names)}'s generator."
                )
                fix = "Seed each rank, and any generator of its loader, differently: seed + rank."
                self.run.add(warning("same_noise", loader, message, fix))
