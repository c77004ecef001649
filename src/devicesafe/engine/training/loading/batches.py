"""Plans which samples each step gets, and how they are cut into micro-batches.

Both follow from the seed and the step alone, so a resumed run needs no sampler state. A step's
batch runs in one or more passes (gradient accumulation), with one micro-batch per device in each.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch.utils.data._utils.pin_memory import pin_memory

from ...config import Config
from ..devices.layout import Layout
from ..randomness.seeding import SeedKey
from .order import Order
from .schedule import steps_per_epoch


class Place(NamedTuple):
    """Where a batch lies in its epoch, or in its validation set."""

    epoch: int = 0
    number: int = 0  # Lightning's `batch_idx`
    is_last: bool = False
    set_name: str = "val"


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

    def __init__(
        self, passes: list[list[MicroBatch]], total: int, seed: SeedKey, place: Place | None = None
    ) -> None:
        self.passes, self.place = passes, place or Place()
        self.total = total  # the samples of all processes
        self.seed = seed
        self.micro_batches = [micro_batch for one_pass in passes for micro_batch in one_pass]

    def map(self, convert: Callable[[Any], Any]) -> "Batch":
        """A batch with `convert` applied to each input and target."""
        passes = [
            [part.holding(convert(part.input), convert(part.target)) for part in one_pass]
            for one_pass in self.passes
        ]
        return Batch(passes, self.total, self.seed, self.place)

    def pin_memory(self) -> "Batch":
        return self.map(pin_memory)


@dataclass
class BatchPlan:
    """One process's part of a batch, before its samples are loaded."""

    indices: list[int]  # of the whole batch, in the dataset
    seed: SeedKey  # of the step
    sample_seed: SeedKey  # for augmentation
    passes: list[list[MicroBatch]]
    place: Place = field(default_factory=Place)
    may_repeat: bool = False  # then each draw of a sample needs augmentation of its own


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
            return chunk(parts, devices)
        if self.layout.strategy == "dp":  # consecutive samples, as DataParallel cuts a tensor
            passes = _round_robin(batch, self.accumulate)
            return [chunk(part, math.ceil(len(part) / devices)) for part in passes]
        if self.sync_batchnorm:  # each pass shares statistics: same samples on any devices
            return [_round_robin(part, devices) for part in _round_robin(batch, self.accumulate)]
        return chunk(_round_robin(batch, self.accumulate * devices), devices)

    def own_passes(self, size: int, seed: SeedKey) -> list[list[MicroBatch]]:
        """This process's micro-batches, by pass."""
        passes = []
        for number, parts in enumerate(self.cut(size)):
            micro_batches = [
                MicroBatch(part, (*seed, *self._seed_suffix(number, device)))
                for device, part in enumerate(parts)
            ]
            passes.append(own_part(micro_batches, self.layout))
        return passes

    def _seed_suffix(self, pass_number: int, device: int) -> SeedKey:
        """With `micro_batch_size`, seeds follow the micro-batch's number and not its device."""
        if self.micro_batch_size:
            return ("micro-batch", pass_number * self.layout.total_devices + device)
        return (pass_number, device) if self.seeds_by_pass else (device,)


@dataclass
class TrainingPlans:
    """The batches of the given steps."""

    config: Config
    layout: Layout
    samples: int  # in an epoch
    steps: range
    order: Order = field(default_factory=Order)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[BatchPlan]:
        config, epoch_steps = self.config, steps_per_epoch(self.config, self.samples)
        for step in self.steps:
            epoch, number = divmod(step, epoch_steps)
            if number == 0 or step == self.steps.start:
                batches = self.order.batches(self.samples, config.batch_size, config.seed, epoch)
            yield self.plan(step, batches(number), Place(epoch, number, number + 1 == epoch_steps))

    def plan(self, step: int, indices: list[int], place: Place) -> BatchPlan:
        seed, may_repeat = (self.config.seed, "step", step), self.order.may_repeat
        passes = training_split(self.config, self.layout).own_passes(len(indices), seed)
        sample_seed = seed if may_repeat else (self.config.seed, place.epoch)
        return BatchPlan(indices, seed, sample_seed, passes, place, may_repeat)


def training_split(config: Config, layout: Layout) -> Split:
    accumulate, synchronised = config.trainer.accumulate_grad_batches, config.trainer.sync_batchnorm
    return Split(layout, accumulate, config.micro_batch_size, bool(synchronised))


def own_part(micro_batches: list[MicroBatch], layout: Layout) -> list[MicroBatch]:
    """This process's part of a pass: one micro-batch, or under dp one for each replica."""
    if not layout.distributed:
        return micro_batches
    if layout.rank < len(micro_batches):
        return [micro_batches[layout.rank]]
    return [replace(micro_batches[0], stand_in=True)]


def _round_robin(positions: range, parts: int) -> list[range]:
    """Splits the positions round-robin, so that the parts' sizes differ by one at most."""
    return [positions[start::parts] for start in range(min(parts, len(positions)))]


def chunk(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]
