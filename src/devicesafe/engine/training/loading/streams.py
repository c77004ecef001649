"""A stream: a dataset that can only be iterated. One process reads it, as a plain loop would."""

import contextlib
import io
import itertools
import os
import pickle
import random
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only
from torch.utils.data import IterableDataset
from torch.utils.data._utils import worker

from ....failures import InputError
from ..randomness.generators import find_generators
from ..randomness.seeding import SeedKey, seed_all
from .samples import Samples
from .schedule import UNKNOWN_LENGTH

MAX_VALIDATION_SAMPLES = 1_000_000  # unless the stream has a length: more suggests it is endless
ALONE = {"RANK": "0", "LOCAL_RANK": "0", "SLURM_PROCID": "0"}
ALONE |= {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "SLURM_NTASKS": "1"}


def is_stream(dataset: Any) -> bool:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not is_indexed)


@contextlib.contextmanager
def as_the_only_process() -> Iterator[None]:
    """Hides the other ranks and the workers, so that a stream that splits itself stays whole."""
    variables = {name: os.environ[name] for name in ALONE if name in os.environ}
    group, info = dist.GroupMember.WORLD, worker._worker_info
    os.environ.update({name: ALONE[name] for name in variables})
    dist.GroupMember.WORLD, worker._worker_info = None, None
    try:
        yield
    finally:
        dist.GroupMember.WORLD, worker._worker_info = group, info
        os.environ.update(variables)


def refuse_a_fixed_split(dataset: Any, arguments: dict[str, Any], key: str) -> None:
    """Refuses a stream that has learnt the world size where that cannot be hidden from it."""
    if (size := int(os.environ.get("WORLD_SIZE", 1))) == 1:
        return
    module = sys.modules.get(str(arguments.get("_target_")).rpartition(".")[0])
    functions = [*vars(type(dataset)).values(), *getattr(module, "__dict__", {}).values()]
    used = {
        name: function.__globals__.get(name)
        for function in functions
        if hasattr(function, "__code__") and hasattr(function, "__globals__")
        for name in function.__code__.co_names
    }
    for name, value in (used | arguments).items():
        is_count = re.search("world|replicas|num_(proc|rank|gpu)", name, re.IGNORECASE)
        if is_count and isinstance(value, int | str) and str(value) == str(size):
            raise InputError(
                f"{key} is a stream that seems to split itself by `{name}`. The engine splits "
                "each batch, so samples would be lost. Give the whole stream."
            )


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would write a small archive for each tensor, which takes ten times as long."""
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # such as bfloat16
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def pickled(sample: Any) -> bytes:
    _Pickler(file := io.BytesIO(), protocol=4).dump(sample)
    return file.getvalue()


class Reading:
    """One pass over a stream. It has global random generators of its own, as a worker would."""

    def __init__(self, dataset: Any, epoch: int, seed: SeedKey) -> None:
        self.dataset, self.epoch = dataset, epoch
        self.iterator: Iterator[Any] | None = None
        self.random_state = _get_random_state()
        with self._entered():
            seed_all(*seed, "stream", epoch)
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)

    def take(self, count: int) -> list[Any]:
        """Copies of the next samples, or of fewer at the end. A stream may reuse a tensor."""
        with self._entered():
            if self.iterator is None:
                self.iterator = iter(self.dataset)
            samples = itertools.islice(self.iterator, count)
            return [tree_map_only(torch.Tensor, torch.clone, sample) for sample in samples]

    def state(self) -> bytes:
        """From which `restore` continues. Only for a stream with a `state_dict`."""
        with as_the_only_process():
            return pickle.dumps((self.dataset.state_dict(), self.random_state))

    def restore(self, state: Any) -> None:
        own, self.random_state = state
        with as_the_only_process():
            self.dataset.load_state_dict(own)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        outside = _get_random_state()
        _set_random_state(self.random_state)
        try:
            with as_the_only_process():
                yield
        finally:
            self.random_state = _get_random_state()
            _set_random_state(outside)


@dataclass
class Stream(Samples):
    """`dataset` only describes it. Each reader builds its own, since reading may use one up."""

    build: Callable[[], Any] = list
    length: int | None = None  # of a validation set, once it has been counted

    def __post_init__(self) -> None:
        super().__post_init__()
        self.generators = find_generators(self.collate_function)  # the stream's set its order
        self.head: list[Any] = []
        self.head_reading: Reading | None = None
        self.name = type(self.dataset).__name__
        self.declared_length = _declared_length(self.dataset)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"dataset": None, "head": [], "head_reading": None}

    def __len__(self) -> int:
        return self.length or self.declared_length or UNKNOWN_LENGTH

    def start(self, seed: SeedKey, epoch: int = 0) -> Reading:
        with as_the_only_process():
            return Reading(self.build(), epoch, seed)

    def count(self, key: str, seed: SeedKey) -> int:
        """Reads a validation set once, for its length."""
        most = self.limit or max(self.declared_length or 0, MAX_VALIDATION_SAMPLES) + 1
        reading, length, explain_at = self.start(seed), 0, time.monotonic() + 5
        while length < most and (samples := reading.take(min(most - length, 64))):
            length += len(samples)
            if time.monotonic() > explain_at:
                print(f"Counting {key}. To use only its start: trainer.limit_val_batches=100")
                explain_at = float("inf")
        if length == 0:
            raise InputError(f"{key} is empty.")
        if length == most and not self.limit:
            raise InputError(
                f"{key} is a stream of over {most - 1:,} samples, and may be endless. Let it end, "
                "give it a __len__, or set trainer.limit_val_batches."
            )
        return length

    def examples(self, count: int, seed: int) -> list[int]:
        return list(range(len(self._head(count))))

    def read(
        self, indices: Sequence[int], seed: SeedKey, draws: Sequence[int] | None = None
    ) -> list[Any]:
        """For trial runs: copies of samples from the start of the stream."""
        head = self._head(max(indices) + 1)
        return pickle.loads(pickle.dumps([head[index % len(head)] for index in indices]))

    def _head(self, count: int) -> list[Any]:
        self.head_reading = self.head_reading or self.start((0,))
        self.head += self.head_reading.take(max(count - len(self.head), 0))
        if not self.head:
            raise InputError(f"the stream {self.name} is empty.")
        return self.head[:count]


def _declared_length(dataset: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError), as_the_only_process():
        return len(dataset)
    return None


def _get_random_state() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()


def _set_random_state(state: Sequence[Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(torch.from_numpy(state[2]))
