"""Plans a validation's batches. Its micro-batches are the same on any devices."""

import itertools
import math
from dataclasses import replace

from ...config import Config
from ..devices.layout import Layout
from .batches import BatchPlan, MicroBatch, Place, Split, chunk, own_part, training_split

MAX_VALIDATION_ROWS = 8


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
    for indices in chunk(range(samples), size):
        micro_batches = [
            MicroBatch(part, (config.seed, "val", "micro-batch", indices[part.start]))
            for part in chunk(range(len(indices)), rows)
        ]
        passes = [own_part(each, layout) for each in chunk(micro_batches, layout.total_devices)]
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
    for number, indices in enumerate(chunk(range(samples), size)):
        seed = (config.seed, "step", "val", number)
        passes = split.own_passes(len(indices), seed)
        plans.append(BatchPlan(list(indices), seed, (config.seed, "val", 0), passes))
    return plans


def whole_batch_plans(
    config: Config, layout: Layout, sizes: list[int], shared: bool
) -> list[BatchPlan]:
    """Plans batches of these sizes that are never cut, as a LightningModule's are.

    If they are `shared`, the ranks take turns. Otherwise each rank gets all of them.
    """
    ends = list(itertools.accumulate(sizes))
    plans = []
    for numbers in chunk(range(len(sizes)), layout.processes if shared else 1):
        start = ends[numbers[0]] - sizes[numbers[0]]
        micro_batches = [
            MicroBatch(range(ends[n] - sizes[n] - start, ends[n] - start), (config.seed, "val", n))
            for n in numbers
        ]
        (own,) = own_part(micro_batches, layout) if shared else micro_batches
        indices, place = list(range(start, ends[numbers[-1]])), Place(number=int(own.seed[-1]))
        seed = (config.seed, "val")
        plans.append(BatchPlan(indices, seed, (*seed, 0), [[own]], place))
    return plans
