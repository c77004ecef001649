"""Checks that in each epoch every sample goes to exactly one rank."""

from ...findings import Finding
from ...watching.report import warning
from ...watching.run import Judge, Process
from .epochs import Epoch

SHARE = "Give the loader a DistributedSampler, with the same seed and dataset on every rank."
SHARE_STREAM = "In the dataset's __iter__, give each rank and each worker a part of its own."


class OverlapJudge(Judge):
    def on_epoch(self, event: Epoch, sender: Process) -> None:
        if event.trained_on and (finding := _repeated_by_workers(event)):
            self.run.add(finding)
        key = (event.loader, bool(event.trained_on), event.number)
        if epochs := self.collect(sender, event.ranks, key, event):
            checks = (_other_datasets, _overlap, _skipped) if event.trained_on else (_padding,)
            if finding := next(filter(None, (check(epochs) for check in checks)), None):
                self.run.add(finding)


def _repeats(lists: list[list[int]]) -> tuple[int, int]:
    """Counts the samples that are repeated across ranks, and those repeated within a rank."""
    sets = list(map(set, lists))
    distinct = sum(map(len, sets))
    return distinct - len(set().union(*sets)), sum(map(len, lists)) - distinct


def _is_one_dataset(epochs: list[Epoch]) -> bool:
    return len({epoch.dataset for epoch in epochs}) == 1 and all(e.indices for e in epochs)


def _is_padded(epochs: list[Epoch]) -> bool:
    """Whether a few samples are repeated only to give every rank the same number."""
    first, drawn = epochs[0], [index for epoch in epochs for index in epoch.order]
    extra = len(drawn) - (first.length or 0)
    most = min(first.batch_size * len(epochs), first.length or 0)
    is_alike = len({(epoch.selection, epoch.length) for epoch in epochs}) == 1
    return is_alike and len(set(drawn)) == first.length and 0 < extra < most


def _repeated_by_workers(epoch: Epoch) -> Finding | None:
    size, contents = epoch.batch_size, epoch.contents
    varies = len(set(contents)) > 1
    repeats_first_batch = contents[:size] == contents[size : 2 * size]
    if epoch.length is None and epoch.workers > 1 and varies and repeats_first_batch:
        message = f"Each of the {epoch.workers} workers gives the same samples."
        return warning("overlap", epoch.loader, message, SHARE_STREAM)
    return None


def _other_datasets(epochs: list[Epoch]) -> Finding | None:
    first = epochs[0]
    if first.sampler and len({(epoch.selection, epoch.length) for epoch in epochs}) > 1:
        message = (
            "The DistributedSampler assumes that all ranks have the same dataset, but "
            "each rank has different samples. Some are used twice or never, and may leak into "
            "validation."
        )
        fix = "Give all ranks the whole dataset, and split it with the same seed on each."
        return warning("overlap", first.subset or first.sampler, message, fix)
    return None


def _overlap(epochs: list[Epoch]) -> Finding | None:
    first = epochs[0]
    takes_a_part = any(epoch.trained_on < 0.6 * epoch.loaded for epoch in epochs)
    if takes_a_part or _is_padded(epochs):  # each rank may slice the same global batch
        return None
    if _is_one_dataset(epochs):
        lists, least = [epoch.indices for epoch in epochs], 1
    else:  # real data has a few duplicates, and a stream's last batch may be padded
        end = -first.batch_size if first.length is None else None
        lists = [epoch.contents[:end] for epoch in epochs]
        least = max(sum(map(len, lists)) // 10, len(epochs))
    across, within = _repeats(lists)
    is_identical = all(each == lists[0] for each in lists) and len(set(lists[0])) > 1
    if not is_identical and (across < least or within):  # it may draw with replacement
        return None
    total = sum(map(len, lists))
    message = f"{across} of {total} samples in one epoch are also trained on by another rank."
    fix = SHARE_STREAM if first.length is None else SHARE
    return warning("overlap", first.sampler or first.loader, message, fix)


def _skipped(epochs: list[Epoch]) -> Finding | None:
    first, drawn = epochs[0], {index for epoch in epochs for index in epoch.order}
    is_whole = all(epoch.is_complete and epoch.order for epoch in epochs)
    dropped = len(epochs) * first.batch_size  # drop_last leaves out fewer
    missing = (first.length or 0) - len(drawn)
    if first.sampler and is_whole and missing >= max(dropped, len(drawn)):
        message = f"The ranks together get only {len(drawn)} of {first.length} samples in an epoch."
        fix = "Use one DistributedSampler, whose num_replicas is the world size."
        return warning("skipped_data", first.sampler, message, fix)
    return None


def _padding(epochs: list[Epoch]) -> Finding | None:
    first = epochs[0]
    totals = [sum(column) for column in zip(*(epoch.sums for epoch in epochs), strict=False)]
    is_trimmed = any(epoch.is_trimmed for epoch in epochs) or first.length in totals
    if _is_one_dataset(epochs) and _is_padded(epochs) and not is_trimmed:
        drawn = sum(len(epoch.order) for epoch in epochs)
        message = (
            f"To give each rank equally many, this evaluation has {drawn} samples instead of "
            f"{first.length}. Unless the repeats are left out, its result depends on the GPU count."
        )
        fix = "Use `range(rank, len(dataset), world_size)` as the sampler, and all_reduce sums."
        return warning("padding", first.sampler or first.loader, message, fix)
    return None
