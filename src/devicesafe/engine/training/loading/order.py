"""The order of a map-style dataset's samples in each epoch. It follows from the seed alone."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....failures import InputError
from ..randomness.generators import find_generators, reseed
from ..randomness.global_state import restoring_global_state
from ..randomness.seeding import seed_all, seeds

Batches = Callable[[int], list[int]]  # from a batch's number in its epoch to its sample indices
LARGEST_STORED_ORDER = 10_000_000  # which takes 80 MB


@dataclass
class Order:
    """Every sample once, shuffled. A run of the first rules stores an order of any size."""

    always_stored: bool = False
    may_repeat = False  # whether an epoch can have a sample twice
    forms_batches = False  # of its own sizes

    def epoch_length(self, dataset_length: int) -> int:
        return dataset_length

    def batches(self, samples: int, size: int, seed: int, epoch: int) -> Batches:
        if self.always_stored or samples <= LARGEST_STORED_ORDER:
            order = np.random.default_rng(seeds(seed, epoch)).permutation(samples)
            return lambda number: order[number * size : (number + 1) * size].tolist()
        key = repr(seeds(seed, epoch)).encode()
        return lambda number: [_permute(n, samples, key) for n in _span(number, size, samples)]

    def examples(self, samples: int, count: int, seed: int) -> list[int]:
        """Some samples from all over the first epoch, for trial runs."""
        return self.batches(samples, count, seed, 0)(0)


class InOrder(Order):
    def batches(self, samples: int, size: int, seed: int, epoch: int) -> Batches:
        return lambda number: list(_span(number, size, samples))

    def examples(self, samples: int, count: int, seed: int) -> list[int]:
        return Order().examples(samples, count, seed)


class Weighted(Order):
    """Draws with replacement. An epoch has as many draws as there are samples."""

    may_repeat = True

    def __init__(self, weights: Any, samples: int) -> None:
        try:
            weights = np.asarray(weights, dtype=np.float64)
        except (TypeError, ValueError):
            raise InputError(f"data.weights must give numbers, not {weights!r:.80}.") from None
        if weights.shape != (samples,):
            raise InputError(
                f"data.weights must give one number for each of the {samples} training samples, "
                f"and not the shape {list(weights.shape)}."
            )
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
            raise InputError("data.weights must give finite numbers of 0 or more, and not only 0.")
        self.bounds = np.cumsum(weights / weights.max())

    def batches(self, samples: int, size: int, seed: int, epoch: int) -> Batches:
        def draw(number: int) -> list[int]:
            generator = np.random.default_rng(seeds(seed, epoch, "weighted", number))
            points = generator.random(len(_span(number, size, samples))) * self.bounds[-1]
            return self.bounds.searchsorted(points, side="right").tolist()

        return draw


class Sampled(Order):
    """What a DataLoader's sampler gives, once it has been seeded for the epoch.

    With `batch_size`, it is a batch sampler. Its batches count as that size in an epoch's length.
    """

    may_repeat = True

    def __init__(self, sampler: Any, batch_size: int | None = None) -> None:
        self.sampler, self.batch_size, self.name = sampler, batch_size, type(sampler).__name__
        self.forms_batches = batch_size is not None
        if not hasattr(sampler, "__len__"):
            raise InputError(f"{self.name} needs a __len__, from which the epochs follow.")
        self.length = len(sampler)
        if self.draw(0, 0) != self.draw(0, 0):
            raise InputError(
                f"{self.name} gives another order under the same seed, so a resumed run could "
                "not repeat it. Let it follow set_epoch(), or a random generator."
            )

    def epoch_length(self, dataset_length: int) -> int:
        return self.length * (self.batch_size or 1)

    def batches(self, samples: int, size: int, seed: int, epoch: int) -> Batches:
        drawn = self.draw(seed, epoch)
        if len(drawn) != self.length:
            raise InputError(f"{self.name} gave {len(drawn)} items, but had the len {self.length}.")
        if self.batch_size:
            return drawn.__getitem__
        return lambda number: drawn[number * size : (number + 1) * size]

    def examples(self, samples: int, count: int, seed: int) -> list[int]:
        drawn = self.draw(seed, 0)[:count]
        return [index for batch in drawn for index in batch][:count] if self.batch_size else drawn

    @restoring_global_state()
    def draw(self, seed: int, epoch: int) -> list[Any]:
        seed_all(seed, epoch, "sampler")
        reseed(find_generators(self.sampler), seed, epoch, "sampler")
        for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]
        return [_indices(item) if self.batch_size else int(item) for item in self.sampler]


def _indices(batch: Iterable[Any]) -> list[int]:
    return [int(index) for index in batch]


def _span(number: int, size: int, samples: int) -> range:
    return range(samples)[number * size : (number + 1) * size]


def _permute(position: int, samples: int, key: bytes) -> int:
    """One entry of a random permutation that is never stored.

    A Feistel network permutes all numbers of some bits. It is applied until one is below `samples`.
    """
    half = (samples.bit_length() + 1) // 2
    while True:
        left, right = divmod(position, 2**half)
        for turn in range(4):
            mixed = hashlib.blake2b(f"{turn} {right}".encode(), digest_size=8, key=key).digest()
            left, right = right, left ^ int.from_bytes(mixed) % 2**half
        if (position := left * 2**half + right) < samples:
            return position
