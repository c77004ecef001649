"""Records which samples each pass over a DataLoader gives a rank."""

import contextlib
import itertools
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset
from torch.utils.weak import WeakIdKeyDictionary

from ...places import Place, calling_library, user_line
from ...simulator.events import CollectiveStarts, OpRan
from ...simulator.placement import unsimulated
from ...simulator.simulation import simulations
from ...watching.hooks import around
from ...watching.link import link
from ...watching.ranks import Finishing
from ...watching.report import warning
from ..fingerprints import batched, digest, is_plain, object_digest, row_digests
from ..hangs.collectives import public_name
from ..training import BackwardPass, ParametersAdded, Training

RECORDED = 2**14  # how many samples of each pass are recorded, to bound the memory
ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"


class Share(NamedTuple):
    """How a DistributedSampler was set up."""

    rank: int
    replicas: int
    seed: tuple[int, int]  # with its epoch
    is_local_rank: bool  # `rank` is the process's rank on its node
    is_split_again: bool  # by accelerate


@dataclass(eq=False)
class Epoch:
    """One pass over a loader, on one rank."""

    loader: Place  # the lines that created the loader, the sampler and the Subset
    sampler: Place | None  # None unless it is a DistributedSampler
    subset: Place | None
    loop: Place
    dataset: int  # a digest of the dataset under any Subset
    selection: int  # a digest of the Subset's indices
    length: int | None  # None for an IterableDataset
    workers: int
    shuffles: bool  # it is an IterableDataset whose __iter__ calls a shuffle
    share: Share | None = None
    library: str = ""  # that has made the loader, as a copy of the script's
    order: list[int] = field(default_factory=list)  # the indices that the sampler yields
    indices: list[int] = field(default_factory=list)  # the same, mapped through any Subset
    contents: list[int] = field(default_factory=list)  # a hash of each sample
    batch_size: int = 0
    loaded: int = 0
    trained_on: int = 0  # the rows that reached a model before a backward pass
    is_complete: bool = False
    last_rows: int = 0  # of the latest batch
    is_gathered: bool = False  # the ranks have gathered something since then
    is_trimmed: bool = False  # the script has dropped the sampler's padding
    sums: list[float] = field(default_factory=list)  # all-reduced values, to find a count
    ranks: tuple[int, ...] = ()  # the ranks that should split the data between them
    number: int = 0  # counts this loader's training or evaluation passes

    @property
    def sequence(self) -> list[int]:
        return self.order or self.contents


class EpochProbe:
    def __init__(self, training: Training) -> None:
        self.training = training
        self.made: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.libraries: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.iterators: WeakIdKeyDictionary = WeakIdKeyDictionary()  # each iterator's Epoch
        self.newest: Epoch | None = None  # the latest to start, which forked workers inherit
        self.unsent: list[Epoch] = []
        # The one that yielded a batch since the last backward pass.
        self.latest: Epoch | None = None
        self.numbers: Counter[tuple] = Counter()
        self.orders: dict[tuple, tuple[Epoch, int]] = {}  # the first order, and its repeats or -1

    @around(
        "torch.utils.data:DataLoader.__init__",
        "torch.utils.data:DistributedSampler.__init__",
        "torch.utils.data:Subset.__init__",
    )
    def note_line(self, original: Callable, made: object, /, *args: Any, **kwargs: Any) -> None:
        self.made[made] = user_line()
        if library := calling_library():
            self.libraries[made] = library
            # A library's copy of a loader, and its sampler, stand for the loader of the script.
            dataset = (*args, kwargs.get("dataset"))[0]
            lines = (
                self.made[each]
                for each in self.made
                if isinstance(each, DataLoader) and getattr(each, "dataset", None) is dataset
            )
            self.made[made] = next(lines, user_line())
        original(made, *args, **kwargs)

    @around(f"{ITERATOR}.__init__", f"{ITERATOR}._reset")
    def start(
        self, original: Callable, iterator: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(iterator, loader, *args, **kwargs)
        if len(link.ranks) > 1:
            self.iterators[iterator] = self.newest = self._new_epoch(loader)

    @around(f"{ITERATOR}._next_index")
    def next_index(self, original: Callable, iterator: Any) -> Any:
        drawn, epoch = original(iterator), self.iterators.get(iterator)
        if epoch and epoch.length is not None and len(epoch.order) < RECORDED:
            keys = drawn if isinstance(drawn, list | tuple) else [drawn]
            order = [operator.index(key) for key in keys if _is_index(key)]
            epoch.order += order
            epoch.batch_size = max(epoch.batch_size, len(order))
            for subset in _subsets(iterator._dataset):
                order = [_as_index(subset.indices[i]) for i in order if 0 <= i < len(subset)]
            epoch.indices += order
        return drawn

    @around(f"{ITERATOR}.__next__")
    def next_batch(self, original: Callable, iterator: Any) -> Any:
        epoch = self.iterators.get(iterator)
        try:
            batch = original(iterator)
        except StopIteration:
            if epoch:
                epoch.is_complete = len(epoch.order) < RECORDED
            raise
        if epoch:
            if not epoch.loaded:
                epoch.loop = user_line()
                self._send_finished(keep=8)
                self.unsent.append(epoch)
            # A worker's batch arrives without the marks on stand-ins.
            may_be_assumed = epoch.workers and simulations[-1].shapes_only and _has_floats(batch)
            is_read = len(epoch.contents) < RECORDED and not may_be_assumed
            rows = row_digests(batch) if is_read else []
            epoch.contents += rows
            epoch.batch_size = max(epoch.batch_size, len(rows))
            with torch._C.DisableTorchFunction():
                epoch.last_rows = next(map(len, batched(batch)), 0) or epoch.batch_size or 1
            epoch.loaded += epoch.last_rows
            epoch.is_gathered = False
            self.latest = epoch
        return batch

    def on_backward(self, event: BackwardPass) -> None:
        if self.latest and self.latest in self.iterators.values():
            self.latest.trained_on += self.training.rows or self.latest.batch_size
            self.training.shares_data |= self.latest.sampler is not None
        self._send_finished(keep=0)

    def on_op(self, event: OpRan) -> None:
        """Notices a script that drops the sampler's padding by cutting a tensor to size."""
        epoch = self.latest
        if not (epoch and epoch.length and event.inputs and event.outputs) or epoch.trained_on:
            return
        ranks, result = len(link.ranks), event.outputs[0]
        padding = epoch.loaded * ranks - epoch.length
        if padding <= 0 or result.is_nested or not (result.dim() and event.inputs[0].dim()):
            return
        before, after = len(event.inputs[0]), len(result)
        if event.name in ("slice", "index", "index_select", "masked_select") and after < before:
            own = epoch.last_rows, epoch.loaded
            joint = [rows * ranks for rows in own]
            own_padding = epoch.loaded - len(range(link.rank or 0, epoch.length, ranks))
            is_own = before in own and 0 < before - after <= (
                own_padding if epoch.sampler else padding
            )
            epoch.is_trimmed |= is_own or (
                epoch.is_gathered and before in joint and before - after == padding
            )
        elif after == epoch.length:  # such as a table of results, by each sample's index
            epoch.is_trimmed |= epoch.is_gathered or event.name.startswith(("index_", "scatter"))

    def on_collective(self, event: CollectiveStarts) -> None:
        epoch = self.latest
        if epoch and "gather" in public_name(event.call):
            epoch.is_gathered = True
        if epoch and not epoch.trained_on and public_name(event.call) == "all_reduce":
            with unsimulated():
                small = [t for t in event.call.inputs if is_plain(t) and t.numel() <= 16]
                epoch.sums += [value for t in small for value in t.flatten().tolist()]
            del epoch.sums[:-64]

    def on_optimizer(self, event: ParametersAdded) -> None:
        self._judge_orders()  # a new optimizer starts a new experiment, which may repeat the order

    def on_finish(self, event: Finishing) -> None:
        self.iterators.clear()
        self._judge_orders()

    def _judge_orders(self) -> None:
        self._send_finished(keep=0)
        for first, repeats in self.orders.values():
            if repeats > 0:
                message = f"Each of {repeats + 1} epochs had the same samples in the same order."
                fix = "Call sampler.set_epoch(epoch) before each epoch, or seed it with the epoch."
                link.send(warning("same_order", first.loop, message, fix))
        self.orders.clear()

    def _new_epoch(self, loader: DataLoader) -> Epoch:
        subsets = list(_subsets(loader.dataset))
        base = subsets[-1].dataset if subsets else loader.dataset
        length = None
        if not isinstance(base, IterableDataset):
            with contextlib.suppress(TypeError, NotImplementedError):
                length = len(loader.dataset)  # type: ignore[arg-type]
        kept = [list(map(_as_index, itertools.islice(s.indices, 1024))) for s in subsets]
        sampler = _distributed_sampler(loader, depth=4)
        return Epoch(
            loader=self.made.get(loader, user_line()),
            sampler=None if sampler is None else self.made.get(sampler, user_line()),
            subset=self.made.get(subsets[0]) if subsets else None,
            loop=user_line(),
            dataset=object_digest(base),
            selection=digest(repr(kept).encode()),
            length=length,
            workers=loader.num_workers,
            shuffles=length is None and _calls_a_shuffle(base),
            library=self.libraries.get(loader, ""),
            share=None if sampler is None else _share(sampler, loader),
        )

    def _send_finished(self, keep: int) -> None:
        running = [epoch for epoch in self.iterators.values() if not epoch.is_complete]
        finished = [epoch for epoch in self.unsent if epoch not in running]
        for epoch in finished[: max(len(finished) - keep, 0)]:
            self.unsent.remove(epoch)
            self.latest = None if self.latest is epoch else self.latest
            kind = (epoch.loader, bool(epoch.trained_on))
            epoch.ranks = self.training.peers if epoch.trained_on else link.ranks
            epoch.number = self.numbers[kind]
            self.numbers[kind] += 1
            link.send(epoch)
            if epoch.trained_on:
                self._compare_order(epoch)

    def _compare_order(self, epoch: Epoch) -> None:
        is_shuffled = epoch.shuffles or sum(map(operator.gt, epoch.order, epoch.order[1:])) > 1
        if not is_shuffled or len(epoch.sequence) < 6:  # a shorter order may repeat by chance
            return
        first, repeats = self.orders.get((epoch.loader, epoch.length), (epoch, -1))
        is_same = all(map(operator.eq, first.sequence, epoch.sequence)) and (
            first is epoch or repeats >= 0
        )
        self.orders[epoch.loader, epoch.length] = first, repeats + 1 if is_same else -1


def _share(sampler: DistributedSampler, loader: DataLoader) -> Share:
    seed = getattr(sampler, "seed", 0), getattr(sampler, "epoch", 0)
    is_local_rank = str(sampler.rank) == os.environ.get("LOCAL_RANK")
    is_split_again = getattr(loader.batch_sampler, "num_processes", 1) > 1
    return Share(sampler.rank, sampler.num_replicas, seed, is_local_rank, is_split_again)


def _has_floats(batch: object) -> bool:
    return any(tensor.is_floating_point() for tensor in batched(batch))


def _calls_a_shuffle(stream: object) -> bool:
    code = getattr(getattr(type(stream), "__iter__", None), "__code__", None)
    return bool(code and {"shuffle", "permutation", "randperm"} & set(code.co_names))


def _is_index(key: object) -> bool:
    return hasattr(key, "__index__") and getattr(key, "ndim", 0) == 0


def _as_index(key: Any) -> int:
    """An integer for a Subset's key, which may be of any type."""
    return operator.index(key) if _is_index(key) else digest(repr(key).encode())


def _subsets(dataset: object) -> Iterator[Subset]:
    while isinstance(dataset, Subset):
        yield dataset
        dataset = dataset.dataset


def _distributed_sampler(holder: object, depth: int) -> DistributedSampler | None:
    """Finds a loader's DistributedSampler, also inside the samplers that libraries wrap it in."""
    if isinstance(holder, DistributedSampler):
        return holder if holder.num_replicas > 1 else None
    inner = (getattr(holder, name, None) for name in ("sampler", "batch_sampler") if depth)
    found = (_distributed_sampler(each, depth - 1) for each in inner if each is not None)
    return next((sampler for sampler in found if sampler is not None), None)
