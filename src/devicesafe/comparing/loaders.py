"""Follows the passes over a script's DataLoaders, and records the reference's batches."""

import contextlib
import itertools
import os
import pickle
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torch.utils.weak import WeakIdKeyDictionary

from ..detectors.fingerprints import batched
from ..detectors.training import BackwardPass
from ..places import Place, calling_library, user_line
from ..simulator.functions.gradients import in_backward
from ..simulator.simulation import temporarily
from ..watching.hooks import around
from ..watching.setup import Setup
from .joining import Packed, is_tensors, pack
from .neutral import Noise, python_states, seed_python, seeded_by
from .recorder import Recorder
from .records import Batch, DatasetKey, Loader, Pass, Records

ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
FETCH = "torch.utils.data._utils.fetch:_{}DatasetFetcher.fetch"


class Fetched(NamedTuple):
    """What a data worker sends in place of a batch."""

    batch: Any
    indices: bytes
    packed: bytes


class Loaders:
    """`serving.py` extends it for the run on one GPU."""

    def __init__(self, setup: Setup, recorder: Recorder, noise: Noise) -> None:
        self.setup, self.recorder, self.noise = setup, recorder, noise
        self.datasets: dict[int, tuple[object, DatasetKey]] = {}  # lists allow no weak reference
        self.counts: Counter[Place] = Counter()
        self.made: WeakIdKeyDictionary = WeakIdKeyDictionary()  # each loader's line
        self.loaders: WeakIdKeyDictionary = WeakIdKeyDictionary()  # by their iterators
        self.passes: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.numbers = itertools.count()
        self.pending: list[Pass] = []  # those that have yielded since the last backward pass
        self.calls: set[bool] = set()  # whether the model calls since the last batch trained
        self.drawn: deque[tuple[Pass, Any]] = deque(maxlen=32)
        self.restorers: list[Callable[[], None]] = []

    @around("torch.utils.data:DataLoader.__init__")
    def make(self, original: Callable, loader: DataLoader, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self.made[loader] = user_line()
        self.key_of(loader)
        self.note_loader(loader)

    def note_loader(self, loader: DataLoader) -> None:
        if length := length_of(loader):
            known = Loader(self.key_of(loader), user_line(), bool(calling_library()), length)
            self.recorder.step.loaders.append(known)

    def key_of(self, loader: DataLoader) -> DatasetKey:
        dataset: Any = loader.dataset
        while isinstance(getattr(dataset, "dataset", None), IterableDataset):
            dataset = dataset.dataset  # a library has wrapped it, to split it over the ranks
        if id(dataset) not in self.datasets:
            self.counts[place := user_line()] += 1
            self.datasets[id(dataset)] = dataset, (place, self.counts[place])
            if len(self.datasets) > 16:
                del self.datasets[next(iter(self.datasets))]
        self.datasets[id(dataset)] = self.datasets.pop(id(dataset))  # the latest stay
        return self.datasets[id(dataset)][1]

    @around(f"{ITERATOR}.__init__", f"{ITERATOR}._reset")
    def start(
        self, original: Callable, iterator: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.loaders[iterator] = loader
        self.passes.pop(iterator, None)
        self.restore_generators()
        with temporarily(self.noise, "is_loading", True):
            original(iterator, loader, *args, **kwargs)

    @around("torch.utils.data:DataLoader._get_iterator")
    def start_workers(self, original: Callable, loader: DataLoader) -> Any:
        with temporarily(self.noise, "is_loading", True):  # which forked workers inherit
            return original(loader)

    @around(FETCH.format("Map"), FETCH.format("Iterable"))
    def fetch(self, original: Callable, fetcher: Any, indices: Any) -> Any:
        collate, samples = fetcher.collate_fn, []
        is_stream = isinstance(fetcher.dataset, IterableDataset)
        key = pack(None if is_stream else indices)
        if self.setup.resumes:
            with contextlib.nullcontext() if is_stream else seeded_by(key):
                return Fetched(original(fetcher, indices), key, b"")

        def collate_and_keep(data: Any) -> Any:
            if fetcher.auto_collation and isinstance(data, list):
                with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                    samples.append(list(map(pack, data)))
            return collate(data)

        with temporarily(fetcher, "collate_fn", collate_and_keep):
            batch = original(fetcher, indices)
        packed = None
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            if samples:
                packed = Packed(samples[0], None if collate is default_collate else pack(batch))
            elif is_tensors(batch):
                packed = Packed(None, pack(batch))
        return Fetched(batch, key, pickle.dumps(packed) if packed else b"")

    @around(f"{ITERATOR}.__next__")
    def next_batch(self, original: Callable, iterator: Any) -> Any:
        if (source := self.passes.get(iterator)) is None:
            loader, loop = self.loaders[iterator], user_line()
            source = Pass(
                next(self.numbers), self.key_of(loader), self.made.get(loader, loop), loop
            )
            self.passes[iterator] = source
            if calling_library():
                self.recorder.drivers.add(loop)
        self._settle_pending()
        self.restore_generators()
        try:
            with temporarily(self.noise, "is_loading", True):
                batch = self.draw(original, iterator, source)
        finally:
            if not self.setup.resumes:  # a loop's own draws, as for mixup, are the same everywhere
                self.restorers.append(python_states())
                seed_python(self.recorder.step.number)
        source.drawn += 1
        self.pending = [*(each for each in self.pending if each is not source), source]
        with torch._C.DisableTorchFunction():
            self.noise.rows = next(map(len, batched(batch)), 1)
        return batch

    def draw(self, original: Callable, iterator: Any, source: Pass) -> Any:
        fetched = original(iterator)
        if not isinstance(fetched, Fetched):
            return fetched
        self.drawn.append((source, indices := fetched.indices))
        if self.setup.role == "reference" and not self.setup.resumes:
            step = self.recorder.step
            step.batch_file = str(Records(self.setup).folder / f"data-{os.getpid()}-{step.number}")
            with Path(step.batch_file).open("ab") as file:
                step.batches.append(Batch(source, indices, file.tell(), file.write(fetched.packed)))
        return fetched.batch

    @around("torch.nn:Module._call_impl")
    def call(
        self, original: Callable, module: torch.nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if module._parameters and not in_backward():
            self.calls.add(torch.is_grad_enabled() and module.training)
        return original(module, *args, **kwargs)

    def on_backward(self, event: BackwardPass) -> None:
        step = self.recorder.step
        for source in self.pending:
            source.is_training = source.is_training is not False
        step.data = next((each for each in reversed(self.pending) if each.is_training), step.data)
        if step.data is None:  # the batch was fetched ahead of an earlier backward pass
            step.data = next((each for each, _ in reversed(self.drawn) if each.is_training), None)
        step.drawn = [indices for each, indices in self.drawn if each is step.data]
        self.pending, self.calls = [], set()

    def restore_generators(self) -> None:
        while self.restorers:
            self.restorers.pop()()

    def _settle_pending(self) -> None:
        """A pass is an evaluation if its batch has reached the model, and that did not train."""
        if self.calls == {False}:
            for source in self.pending[-1:]:
                source.is_training = bool(source.is_training)
        self.calls = set()


def length_of(loader: DataLoader) -> int:
    """Its number of batches, or 0. It leaves out a DataLoader's own bookkeeping for streams."""
    if not isinstance(loader.dataset, IterableDataset):
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(loader._index_sampler)  # type: ignore[arg-type]
    return 0
