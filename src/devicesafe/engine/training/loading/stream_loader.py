"""Loads a stream's batches. Rank 0 alone reads it, and each rank collates its own samples."""

import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .batches import Batch, BatchPlan, MicroBatch, TrainingPlans
from .loader import Loader
from .stream_position import Bookmark, Chunk, training_chunks, validation_chunks
from .streams import Stream


@dataclass
class _Chunks(IterableDataset):
    read: Callable[[], Iterator[Chunk]]

    def __iter__(self) -> Iterator[Chunk]:
        return self.read()


class StreamLoader(Loader):
    """With any number of `workers`, one process reads ahead: the order allows no second."""

    samples: Stream
    bookmark: Bookmark | None = None  # on rank 0, of the latest training batch

    def _data_loader(self, **options: Any) -> DataLoader:
        workers = min(self.config.workers, 1)
        return DataLoader(_Chunks(self._reader()), num_workers=workers, **options)

    def continue_after(self, bookmark: Bookmark) -> None:
        self.bookmark = bookmark
        self.data_loader.dataset.read = self._reader()  # type: ignore[attr-defined]

    def _reader(self) -> Callable[[], Iterator[Chunk]]:
        if isinstance(self.plans, TrainingPlans):
            return partial(training_chunks, self.samples, self.config, self.bookmark)
        sizes = [len(plan.indices) for plan in self.plans]
        return partial(validation_chunks, self.samples, self.config, sizes)

    def _load_here(self, loaded: int) -> Iterator[Any]:
        is_training = isinstance(self.plans, TrainingPlans)
        return itertools.islice(self._reader()(), 0 if is_training else loaded, None)

    def _batches(self) -> Iterator[Any]:
        chunks = self._load()
        for number in range(len(self)):
            chunk = None
            try:
                if self.layout.rank == 0:
                    chunk = next(chunks)
            finally:  # after a failure, None tells the other ranks to wait for its message
                shared = self.group.broadcast(chunk and chunk._replace(bookmark=None))
            batch = shared and self._collate(self._plan(number, shared), shared.samples)
            yield batch, chunk and chunk.bookmark

    def _accept(self, loaded: Any) -> Batch:
        batch, self.bookmark = loaded
        return batch

    def _plan(self, number: int, chunk: Chunk) -> BatchPlan:
        if not isinstance(self.plans, TrainingPlans):
            return self.plans[number]
        indices = list(range(len(chunk.samples)))
        return self.plans.plan(self.plans.steps[number], indices, chunk.place)

    def _collate(self, plan: BatchPlan, samples: list[bytes]) -> Batch:
        def collate(part: MicroBatch) -> MicroBatch:
            own = [pickle.loads(samples[position]) for position in part.positions]
            self.samples.seed((*part.seed, "collate"))
            return part.holding(*self.samples.collate(own))

        passes = [[collate(part) for part in one_pass] for one_pass in plan.passes]
        batch = Batch(passes, len(samples), plan.seed, plan.place)
        return batch.pin_memory() if self.layout.accelerator == "cuda" else batch


def make_loader(samples: Any, *arguments: Any, **options: Any) -> Loader:
    return (StreamLoader if isinstance(samples, Stream) else Loader)(samples, *arguments, **options)
