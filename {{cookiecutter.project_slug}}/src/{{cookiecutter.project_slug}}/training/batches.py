"""Batches that follow from the seed and the step alone, whatever the devices and workers.

Each step's batch is dealt out like cards, to every rank and accumulation step. Shares may be
uneven, so each knows its rows. A rank with none runs a stand-in that counts for nothing: it must
still take part in every collective.
"""

import math
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset, default_collate

from ..config import Config
from ..errors import InputError
from .layout import Layout
from .seeding import seed_all, seeds


@dataclass
class Share:
    indices: list[int]
    rows: int  # 0 for a stand-in
    total: int  # rows of the whole batch
    epoch: int


class Batch(NamedTuple):
    input: Any
    target: Any
    rows: int
    total: int


@dataclass
class Shares:
    """One rank's shares of the given steps. With no seed the order is the dataset's own."""

    samples: int
    batch_size: int
    steps: range
    rank: int = 0
    ranks: int = 1
    accumulate: int = 1
    seed: int | None = None
    drop_last: bool = False

    def __len__(self) -> int:
        return len(self.steps) * self.accumulate

    def __iter__(self) -> Iterator[Share]:
        hands = self.ranks * self.accumulate
        order = np.arange(self.samples)
        per_epoch = (math.floor if self.drop_last else math.ceil)(self.samples / self.batch_size)
        for step in self.steps:
            epoch, position = divmod(step, per_epoch)
            if self.seed is not None and (position == 0 or step == self.steps.start):
                order = np.random.default_rng(seeds(self.seed, epoch)).permutation(self.samples)
            batch = order[position * self.batch_size :][: self.batch_size].tolist()
            for hand in range(self.rank, hands, self.ranks):
                mine = batch[hand::hands]
                yield Share(mine or batch[:1], len(mine), len(batch), epoch)


def collate(dataset: Any, indices: Sequence[int], key: tuple[int | str, ...]) -> tuple[Any, Any]:
    samples = []
    for index in indices:
        seed_all(*key, index)
        samples.append(sample := dataset[index])
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise InputError(f"{type(dataset).__name__} must give (input, target) pairs.")
    try:
        input, target = default_collate(samples)
    except RuntimeError as error:
        raise InputError(
            f"samples of {type(dataset).__name__} cannot share a batch ({error}). Crop them to "
            "one size, or validate with val_batch_size=1."
        ) from None
    return input, target


@dataclass
class _Batches(Dataset):
    dataset: Any
    key: tuple[int | str, ...]

    def __getitem__(self, share: Share) -> Batch | InputError:
        try:
            input, target = collate(self.dataset, share.indices, (*self.key, share.epoch))
        except InputError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback
        return Batch(input, target, share.rows, share.total)


def train_loader(dataset: Any, config: Config, layout: Layout, start: int) -> DataLoader:
    """All remaining steps in one pass, so that Lightning has no epoch boundary to get wrong."""
    steps = range(start, config.trainer.max_steps)
    split = layout.rank, layout.processes, config.trainer.accumulate_grad_batches
    shares = Shares(len(dataset), config.batch_size, steps, *split, config.seed, config.drop_last)
    return _loader(_Batches(dataset, (config.seed,)), shares, config, layout)


def val_loader(dataset: Any, config: Config, layout: Layout) -> DataLoader:
    hands = layout.processes * config.trainer.accumulate_grad_batches
    size = (config.val_batch_size or math.ceil(config.batch_size / hands)) * layout.processes
    steps = range(math.ceil(len(dataset) / size))
    shares = Shares(len(dataset), size, steps, layout.rank, layout.processes)
    return _loader(_Batches(dataset, (config.seed, "val")), shares, config, layout)


def _loader(batches: _Batches, shares: Shares, config: Config, layout: Layout) -> DataLoader:
    return DataLoader(
        batches,
        sampler=shares,
        batch_size=None,
        num_workers=config.workers,
        persistent_workers=config.workers > 0,
        pin_memory=layout.accelerator == "cuda",
        worker_init_fn=partial(_outlive_signals, config.trainer.timeout),
    )


def _outlive_signals(seconds: int, worker: int) -> None:
    """Launchers signal workers too, but the rank needs them until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(seconds))
