"""Plans which samples each step gets, and how they are cut into micro-batches.

Both follow from the seed and the step alone, so a resumed run needs no sampler state. A step's
batch runs in one or more passes (gradient accumulation), with one micro-batch per device in each.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data._utils.pin_memory import pin_memory

from ...config import Config
from ..devices.layout import Layout
from ..randomness.seeding import SeedKey, seeds
from .schedule import steps_per_epoch

MAX_VALIDATION_ROWS = 8


@dataclass
class MicroBatch:
    """The samples of one forward pass on one device.

    A rank that a short batch leaves without samples runs a stand-in: a copy of another rank's
    micro-batch, with weight zero. It must still take part in every collective.
    """

    positions: range  # in the step's batch
    seed: SeedKey  # for dropout and other noise in the objective
    stand_in: bool = False
    input: Any = None
    target: Any = None
    weight: float = 0.0  # its share of the batch's loss
    unrounded: tuple[Any, Any] | None = None  # input and target for metrics, under bf16-true

    @property
    def rows(self) -> int:
        """The number of samples that count: none for a stand-in."""
        return 0 if self.stand_in else len(self.positions)

    def holding(self, input: Any, target: Any) -> "MicroBatch":
        return MicroBatch(self.positions, self.seed, self.stand_in, input, target, self.weight)


class Batch:
    """One process's part of a step's batch, as callbacks get it.

    It is no dataclass, since Lightning would convert the precision of everything in one.
    """

    def __init__(self, passes: list[list[MicroBatch]], total: int, seed: SeedKey) -> None:
        self.passes = passes
        self.total = total  # the samples of all processes
        self.seed = seed
        self.micro_batches = [micro_batch for one_pass in passes for micro_batch in one_pass]

    def map(self, convert: Callable[[Any], Any]) -> "Batch":
        """A batch with `convert` applied to each input and target."""
        passes = [
            [part.holding(convert(part.input), convert(part.target)) for part in one_pass]
            for one_pass in self.passes
        ]
        return Batch(passes, self.total, self.seed)

    def pin_memory(self) -> "Batch":
        return self.map(pin_memory)


@dataclass
class BatchPlan:
    """One process's part of a batch, before its samples are loaded."""

    indices: list[int]  # of the whole batch, in the dataset
    seed: SeedKey  # of the step
    sample_seed: SeedKey  # for augmentation
    passes: list[list[MicroBatch]]


@dataclass(frozen=True)
class Split:
    """How batches are cut into micro-batches."""

    layout: Layout
    accumulate: int = 1
    micro_batch_size: int | None = None
    sync_batchnorm: bool = False
    seeds_by_pass: bool = True

    def cut(self, size: int) -> list[list[range]]:
        """Returns the positions in a batch of `size` samples, by pass and then by device."""
        batch, devices = range(size), self.layout.total_devices
        if self.micro_batch_size:  # the devices decide only where each micro-batch runs
            parts = _round_robin(batch, math.ceil(size / self.micro_batch_size))
            return _chunk(parts, devices)
        if self.layout.strategy == "dp":  # consecutive samples, as DataParallel cuts a tensor
            passes = _round_robin(batch, self.accumulate)
            return [_chunk(part, math.ceil(len(part) / devices)) for part in passes]
        if self.sync_batchnorm:  # each pass shares statistics: same samples on any devices
            return [_round_robin(part, devices) for part in _round_robin(batch, self.accumulate)]
        return _chunk(_round_robin(batch, self.accumulate * devices), devices)

    def own_passes(self, size: int, seed: SeedKey) -> list[list[MicroBatch]]:
        """This process's micro-batches, by pass."""
        passes = []
        for number, parts in enumerate(self.cut(size)):
            micro_batches = [
                MicroBatch(part, (*seed, *self._seed_suffix(number, device)))
                for device, part in enumerate(parts)
            ]
            passes.append(_own(micro_batches, self.layout))
        return passes

    def _seed_suffix(self, pass_number: int, device: int) -> SeedKey:
        """With `micro_batch_size`, seeds follow the micro-batch's number and not its device."""
        if self.micro_batch_size:
            return ("micro-batch", pass_number * self.layout.total_devices + device)
        return (pass_number, device) if self.seeds_by_pass else (device,)


@dataclass
class TrainingPlans:
    """The batches of the given steps. Each epoch has every sample once, in a new order."""

    config: Config
    layout: Layout
    samples: int
    steps: range

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[BatchPlan]:
        config, size = self.config, self.config.batch_size
        split = training_split(config, self.layout)
        for step in self.steps:
            epoch, position = divmod(step, steps_per_epoch(config, self.samples))
            if position == 0 or step == self.steps.start:
                order = np.random.default_rng(seeds(config.seed, epoch)).permutation(self.samples)
            indices = order[position * size : (position + 1) * size].tolist()
            seed = (config.seed, "step", step)
            yield BatchPlan(
                indices, seed, (config.seed, epoch), split.own_passes(len(indices), seed)
            )


def validation_plans(
    config: Config, layout: Layout, samples: int, loss_of_batch: bool
) -> list[BatchPlan]:
    """Plans the validation batches: every sample once, in the dataset's order.

    The micro-batches and their noise are the same on any devices, which only share them out.
    `loss_of_batch` says that the loss is no mean over samples, so the batches are fixed too.
    """
    if config.has_first_rules:
        return _first_validation_plans(config, layout, samples, loss_of_batch)
    rows = validation_rows(config)
    one_pass = rows * layout.total_devices
    # A batch is in memory at once. Whoever sets val_batch_size may have large images.
    size = one_pass * (1 if config.val_batch_size else math.ceil(config.batch_size / one_pass))
    if loss_of_batch:
        size = config.val_batch_size or config.batch_size
        rows = min(rows, validation_rows(replace(config, val_batch_size=None)))
    plans = []
    for indices in _chunk(range(samples), size):
        micro_batches = [
            MicroBatch(part, (config.seed, "val", "micro-batch", indices[part.start]))
            for part in _chunk(range(len(indices)), rows)
        ]
        passes = [_own(each, layout) for each in _chunk(micro_batches, layout.total_devices)]
        plans.append(
            BatchPlan(list(indices), (config.seed, "val"), (config.seed, "val", 0), passes)
        )
    return plans


def validation_rows(config: Config) -> int:
    """The samples of a validation micro-batch. By default few, so that they fit any one device."""
    of_one_pass = math.ceil(config.batch_size / config.trainer.accumulate_grad_batches)
    return config.val_batch_size or config.micro_batch_size or min(of_one_pass, MAX_VALIDATION_ROWS)


def _first_validation_plans(
    config: Config, layout: Layout, samples: int, loss_of_batch: bool
) -> list[BatchPlan]:
    """For a stored run of the first rules, whose best score must stay comparable."""
    split = training_split(config, layout)
    if loss_of_batch:
        size = config.val_batch_size or config.batch_size
    elif config.micro_batch_size:
        split = replace(split, micro_batch_size=config.val_batch_size or config.micro_batch_size)
        micro_batches = math.ceil(config.batch_size / config.micro_batch_size)
        size = micro_batches * (config.val_batch_size or config.micro_batch_size)
    else:
        share = math.ceil(config.batch_size / (layout.processes * split.accumulate))
        size = (config.val_batch_size or share) * layout.processes
        split = Split(layout, seeds_by_pass=False)  # each batch is a single pass
    plans = []
    for number, indices in enumerate(_chunk(range(samples), size)):
        seed = (config.seed, "step", "val", number)
        passes = split.own_passes(len(indices), seed)
        plans.append(BatchPlan(list(indices), seed, (config.seed, "val", 0), passes))
    return plans


def training_split(config: Config, layout: Layout) -> Split:
    accumulate, synchronised = config.trainer.accumulate_grad_batches, config.trainer.sync_batchnorm
    return Split(layout, accumulate, config.micro_batch_size, bool(synchronised))


def _own(micro_batches: list[MicroBatch], layout: Layout) -> list[MicroBatch]:
    """This process's part of a pass: one micro-batch, or under dp one for each replica."""
    if not layout.distributed:
        return micro_batches
    if layout.rank < len(micro_batches):
        return [micro_batches[layout.rank]]
    return [replace(micro_batches[0], stand_in=True)]


def _round_robin(positions: range, parts: int) -> list[range]:
    """Splits the positions round-robin, so that the parts' sizes differ by one at most."""
    return [positions[start::parts] for start in range(min(parts, len(positions)))]


def _chunk(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]
