"""Gives the run on one GPU the batches of all ranks, in place of those of its own loaders."""

import contextlib
import hashlib
import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler
from torch.utils.weak import WeakIdKeyDictionary

from ..blame import pass_on
from ..watching.hooks import around
from ..watching.setup import Setup
from .follower import Follower
from .joining import CannotJoin, Packed, join, reproduces
from .loaders import Loaders, length_of
from .neutral import Noise
from .recorder import Recorder
from .records import Batch, DatasetKey, Loader, Pass, Step


class _BatchFile:
    """A step's batches. The file is removed once none of them is waiting to be served."""

    def __init__(self, path: str) -> None:
        self.path = path
        weakref.finalize(self, _remove, path, os.getpid())

    def read(self, batch: Batch) -> Packed:
        with open(self.path, "rb") as file:
            file.seek(batch.start)
            return pickle.loads(file.read(batch.size))


def _remove(path: str, pid: int) -> None:
    if pid == os.getpid():  # and not in a data worker
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


@dataclass(eq=False)
class _Queue:
    """The recorded batches of one rank's pass."""

    source: Pass
    step: int  # in which it began
    batches: deque[tuple[Batch, _BatchFile]] = field(default_factory=deque)
    is_claimed: bool = False


class Serving(Loaders):
    def __init__(self, setup: Setup, recorder: Recorder, noise: Noise, follower: Follower) -> None:
        super().__init__(setup, recorder, noise)
        self.follower = follower
        follower.listeners.append(self._take_in)
        self.known: deque[Loader] = deque(maxlen=64)
        self.enlarged: set[DatasetKey] = set()
        self.queues: dict[tuple[int, int], _Queue] = {}  # by rank and pass
        self.served: WeakIdKeyDictionary = WeakIdKeyDictionary()  # each pass's joint batches
        self.claimed: WeakIdKeyDictionary = WeakIdKeyDictionary()  # and the queues behind them

    def note_loader(self, loader: DataLoader) -> None:
        """Raises its batch size, as a user would have to. Libraries derive numbers from that."""
        length, sampler = self._joint_length(loader), loader.batch_sampler
        if length and length < length_of(loader) and not self.setup.is_second_try:
            self.enlarged.add(self.key_of(loader))
            if isinstance(sampler, BatchSampler):
                sampler.batch_size *= self.follower.ranks
                if loader.batch_size:
                    vars(loader)["batch_size"] = sampler.batch_size

    @around("torch.utils.data:DataLoader.__len__")
    def length(self, original: Callable, loader: DataLoader) -> int:
        own, joint = original(loader), self._joint_length(loader)
        if self.setup.is_second_try:
            return joint * self.follower.ranks if 0 < joint < own else own
        return joint or own

    def draw(self, original: Callable, iterator: Any, source: Pass) -> Any:
        if source not in self.served:
            queues, loader = self._claim(source), self.loaders[iterator]
            if queues and self._evaluates_by_itself(queues, loader):
                del self.claimed[source]
                queues = []
            self.served[source] = queues and self._joint_batches(queues, loader)
        if not self.served[source]:
            return super().draw(original, iterator, source)
        self.drawn.append((source, None))
        try:
            return pass_on(next, self.served[source])
        except CannotJoin:
            self.follower.refuse(
                f"the ranks' batches at {source.loop} cannot be joined into one: their tensors "
                "have no common dimension of samples"
            )

    def _take_in(self, rank: int, step: Step) -> None:
        """Queues a record's batches, and forgets the passes that this run has not made."""
        self.known += step.loaders if rank == 0 else []
        file = _BatchFile(step.batch_file) if step.batches else None
        for batch in step.batches:
            new = _Queue(batch.source, step.number)
            queue = self.queues.setdefault((rank, batch.source.number), new)
            queue.source = batch.source
            queue.batches.append((batch, file))  # type: ignore[arg-type]
        live = {queue for served in self.claimed.values() for queue in served}
        for key, queue in list(self.queues.items()):
            if queue.step < self.recorder.step.number and queue not in live:
                del self.queues[key]

    def _joint_length(self, loader: DataLoader) -> int:
        """The number of batches of the reference's loader, once a library has split it."""
        if not (length_of(loader) and self.follower.load()):
            return 0
        same = [known for known in self.known if known.dataset == self.key_of(loader)]
        own = [k for k in same if k.by_library or k.place == self.made.get(loader)]
        return min((known.length for known in own), default=0)

    def _claim(self, source: Pass) -> list[_Queue]:
        """The same pass on each rank that has made it."""
        for ahead in (0, 1) if self.follower.load() else ():
            self.follower.load(ahead)
            found: dict[int, _Queue] = {}
            for (rank, _), queue in self.queues.items():
                is_same = (queue.source.dataset, queue.source.loop) == (source.dataset, source.loop)
                if is_same and not queue.is_claimed:
                    found.setdefault(rank, queue)
            if 0 in found:
                for queue in found.values():
                    queue.is_claimed = True
                if not all(batch.size for batch, _ in found[0].batches):
                    return []  # only the script knows what is in them
                self.claimed[source] = [found[rank] for rank in sorted(found)]
                return self.claimed[source]
        return []

    def _evaluates_by_itself(self, queues: list[_Queue], loader: Any) -> bool:
        """Whether the loader's own pass is the better one: whole, in order, and without padding.

        That takes a dataset and a collate function that give what they gave the ranks.
        """
        is_alike = 0 < length_of(loader) == self._joint_length(loader) and loader.batch_sampler
        if any(queue.source.is_training for queue in queues) or not is_alike:
            return False
        if isinstance(getattr(loader.batch_sampler, "sampler", None), RandomSampler):
            return False
        for batch, file in (queue.batches[0] for queue in queues):
            part, indices = file.read(batch), pickle.loads(batch.indices)
            if not reproduces(part, indices, loader.dataset, loader.collate_fn):
                return False
        drawn = [[i for batch, _ in q.batches for i in pickle.loads(batch.indices)] for q in queues]
        scores, together = (
            self.follower.comparison.scores,
            [repr(i) for each in drawn for i in each],
        )
        scores.is_padded |= (
            0 < len(together) - len(set(together)) < len(drawn[0]) * (len(drawn) - 1)
        )
        scores.is_enlarged |= queues[0].source.dataset in self.enlarged
        return True

    def _joint_batches(self, queues: list[_Queue], loader: Any) -> Iterator[Any]:
        seen: set[bytes] = set()
        ranks, comparison = self.follower.ranks, self.follower.comparison
        while True:
            is_training = any(queue.source.is_training for queue in queues)
            # One rank may read for all of them, as under accelerate.
            sources = queues * ranks if is_training and len(queues) == 1 else queues
            taken = list(filter(None, map(self._next_of, sources)))
            if not taken:
                return
            parts = [file.read(batch) for batch, file in taken]
            are_alike = len(parts) > 1 and all(part == parts[0] for part in parts)
            rows = sum(len(part.samples or ()) for part in parts)
            is_enlarged = queues[0].source.dataset in self.enlarged or rows > (
                loader.batch_size or rows
            )
            is_enlarged &= not self.setup.is_second_try
            comparison.scores.is_enlarged |= is_enlarged
            if is_training:
                comparison.is_served, comparison.ranks_share_batches = True, are_alike
                if are_alike and self.follower.rows_trained_on() in (0, rows // len(parts)):
                    parts = parts[:1]  # each rank takes its own slice of one global batch
                comparison.runs.is_enlarged |= is_enlarged
            elif are_alike:
                parts = parts[:1]
            else:
                parts = self._without_padding(parts, [batch for batch, _ in taken], seen)
            for together in [[part] for part in parts] if self.setup.is_second_try else [parts]:
                if together:
                    yield join(together, loader.collate_fn)

    def _next_of(self, queue: _Queue) -> tuple[Batch, _BatchFile] | None:
        if not queue.batches:
            self.follower.load()
        if not queue.batches:  # this run may fetch further ahead than the reference
            self.follower.load(1)
        return queue.batches.popleft() if queue.batches else None

    def _without_padding(
        self, parts: list[Packed], batches: list[Batch], seen: set[bytes]
    ) -> list[Packed]:
        """Leaves out the samples that a sampler has repeated, to give each rank equally many."""
        kept = []
        for part, batch in zip(parts, batches, strict=True):
            indices = pickle.loads(batch.indices)
            if not (
                part.samples and isinstance(indices, list) and len(indices) == len(part.samples)
            ):
                kept.append(part)
                continue
            new = []
            for index, sample in zip(indices, part.samples, strict=True):
                key = hashlib.blake2b(repr(index).encode() + sample, digest_size=12).digest()
                new += [] if key in seen else [sample]
                seen.add(key)
            if len(new) < len(part.samples):
                self.follower.comparison.scores.is_padded = True
                part = Packed(new, None)
            kept += [part] if new else []
        return kept
