"""Checks that in each epoch every sample goes to exactly one rank."""

from ...findings import Finding
from ...watching.report import warning
from ...watching.run import Judge, Process
from .epochs import Epoch

SHARE = "Give the loader a DistributedSampler, with the same seed and dataset on every rank."
SHARE_STREAM = "In the dataset's __iter__, give each rank and each worker a part of its own."
WITHOUT_SAMPLER = "Remove the DistributedSampler: `prepare` splits a plain loader by itself."
WITHOUT_PADDING = "range(self.global_rank, len(dataset), self.trainer.world_size)"
PADDING_FIXES = {  # by the library that has split the loader
    "accelerate": "Collect the results with accelerator.gather_for_metrics, which drops them.",
    "lightning": (
        "Give the Trainer use_distributed_sampler=False, the training loader a DistributedSampler, "
        f"and this one `{WITHOUT_PADDING}` as its sampler. Log with sync_dist=True."
    ),
}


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
    share = SHARE_STREAM if first.length is None else SHARE
    cause, fix = _fault_of_the_samplers(epochs) or ("", share)
    return warning("overlap", first.sampler or first.loader, message + cause, fix)


def _fault_of_the_samplers(epochs: list[Epoch]) -> tuple[str, str] | None:
    """The cause and the fix, for a loader that has a DistributedSampler already."""
    shares = [epoch.share for epoch in epochs if epoch.share]
    if len(shares) < len(epochs):
        return None
    defaults = "Leave out the sampler's rank and num_replicas, which default to the job's."
    if shares[0].is_split_again:
        return " Accelerate has split the sampler's part again.", WITHOUT_SAMPLER
    if len({share.rank for share in shares}) < len(shares):
        if all(share.is_local_rank for share in shares):
            return " The sampler is given the local rank, which repeats on every node.", defaults
        return " Several samplers are given the same rank.", defaults
    if shares[0].replicas != len(shares):
        return (
            f" The sampler splits for {shares[0].replicas} ranks, and there are {len(shares)}.",
            defaults,
        )
    if len({share.seed for share in shares}) > 1:
        fix = "Give the sampler the same seed and the same epoch on every rank."
        return " Each rank's sampler shuffles in another way before it takes its part.", fix
    return None


def _skipped(epochs: list[Epoch]) -> Finding | None:
    first, drawn = epochs[0], {index for epoch in epochs for index in epoch.order}
    is_whole = all(epoch.is_complete and epoch.order for epoch in epochs)
    dropped = len(epochs) * first.batch_size  # drop_last leaves out fewer
    missing = (first.length or 0) - len(drawn)
    if first.sampler and is_whole and missing >= max(dropped, len(drawn)):
        message = f"The ranks together get only {len(drawn)} of {first.length} samples in an epoch."
        once = (
            "Split the data once, with a DistributedSampler whose num_replicas is the world size."
        )
        cause, fix = _fault_of_the_samplers(epochs) or ("", once)
        return warning("skipped_data", first.sampler, message + cause, fix)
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
        fix = PADDING_FIXES.get(first.library, fix)
        return warning("padding", first.sampler or first.loader, message, fix)
    return None
