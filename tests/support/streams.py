"""Streams as users write them. With `cache`, that file lists each sample read, and by whom.

Under any other name, the file would count as a part of the data.
"""

import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from mine import Points


class Plain(IterableDataset):
    """Yields views of one tensor, in an order that it seeds itself, from the global generator."""

    def __init__(self, count=45, cache=None):
        self.points, self.cache = Points(count), cache

    def __iter__(self):
        random.seed(7)
        for index in range(len(self.points)):
            yield self.read(index if random.random() < 0.7 else 0)

    def read(self, index):
        if self.cache:
            with Path(self.cache).open("a") as file:
                print(os.getpid(), index, file=file)
        return self.points[index]


class Resumable(Plain):
    position = 0

    def __iter__(self):
        while self.position < len(self.points):
            self.position += 1
            yield self.read(self.position - 1)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Augmenting(Resumable):
    def read(self, index):
        x, y = super().read(index)
        return x + 0.1 * torch.randn(4) + random.random(), y


class Buffered(Resumable):
    """Its state leaves out its shuffle buffer, as that of Hugging Face's `shuffle` does."""

    def __iter__(self):
        generator, buffer = random.Random(0), []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) > 10:
                yield buffer.pop(generator.randrange(10))
        yield from buffer


class Sticky(Resumable):
    """Every pass starts from the state that was loaded."""

    start = 0

    def __iter__(self):
        self.position = self.start
        return super().__iter__()

    def load_state_dict(self, state):
        self.start = state["position"]


class Carrying(Plain):
    """Its generator goes on from one pass to the next."""

    def __init__(self):
        super().__init__()
        self.generator = random.Random(0)

    def __iter__(self):
        return map(self.read, self.generator.sample(range(45), 45))


class SelfSplitting(Plain):
    """By worker, by the process group, and by the environment at its construction."""

    def __init__(self, cache=None):
        super().__init__(cache=cache)
        self.share = slice(int(os.getenv("RANK", 0)), None, int(os.getenv("WORLD_SIZE", 1)))

    def __iter__(self):
        indices = range(45)[self.share]
        if dist.is_initialized():
            indices = indices[dist.get_rank() :: dist.get_world_size()]
        if worker := get_worker_info():
            indices = indices[worker.id :: worker.num_workers]
        return map(self.read, indices)


def generated():
    yield from Plain()


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.ones(4), torch.ones(1)


class Breaking(Plain):
    def read(self, index):
        if index > 34 and Path("broken").exists():
            raise OSError("a shard is damaged")
        return super().read(index)


class Billion:
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return torch.full((4,), index / 1e9), torch.ones(1)
