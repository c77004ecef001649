"""Reads samples from a dataset, each under its own seed, and collates them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate

from ....failures import InputError
from ...config import Config
from ..randomness.generators import find_generators, reseed
from ..randomness.seeding import SeedKey, seed_all
from .order import Order


@dataclass
class Samples:
    """A dataset with its collate function."""

    dataset: Any
    collate_function: Callable[[list[Any]], Any] | None = None  # the config's `data.collate`
    limit: int | None = None  # use only this many samples, spread evenly over the dataset
    fixed_seed: SeedKey | None = None  # in place of each epoch's, so that no sample ever changes
    reseeds_own_generators: bool = True
    order: Order = field(default_factory=Order)
    as_one_input: bool = False  # a LightningModule gets the collated batch, whatever it holds
    batch_sizes: Sequence[int] = ()  # of a DataLoader: its one size, or each of its batches'
    owner: Any = None  # the LightningDataModule or LightningModule that gave that DataLoader

    def __post_init__(self) -> None:
        self.generators: list[Any] | None = None  # the dataset's and the collate function's own

    def __getstate__(self) -> dict[str, Any]:
        """For a worker, which has module-level generators of its own, and needs no owner."""
        return vars(self) | {"generators": None, "owner": None}

    def __len__(self) -> int:
        length = self.order.epoch_length(len(self.dataset))
        return min(length, self.limit or length)

    def whole_batches(self, config: Config) -> list[int]:
        """The sizes of the validation batches that a LightningModule gets."""
        if len(self.batch_sizes) > 1 and not (self.limit or config.val_batch_size):
            return list(self.batch_sizes)
        size = config.val_batch_size or max(self.batch_sizes, default=config.batch_size)
        return [min(size, len(self) - start) for start in range(0, len(self), size)]

    def examples(self, count: int, seed: int) -> list[int]:
        """The indices of up to `count` samples, for trial runs."""
        return self.order.examples(len(self), count, seed)

    def load(
        self, indices: Sequence[int], seed: SeedKey, draws: Sequence[int] | None = None
    ) -> tuple[Any, Any]:
        """Returns the samples at `indices` as one collated (input, target)."""
        try:
            return self.collate(self.read(indices, seed, draws))
        except StopIteration as error:  # a loop over batches would take it for their end
            raise RuntimeError("loading a sample raised StopIteration") from error

    def read(
        self, indices: Sequence[int], seed: SeedKey, draws: Sequence[int] | None = None
    ) -> list[Any]:
        """Reseeds before each sample, so its augmentation is the same in any batch or worker.

        A sample's seed follows its index, or else its number in `draws`.
        """
        if self.limit:
            indices = [index * len(self.dataset) // len(self) for index in indices]
        return [
            self._read_one(index, (*(self.fixed_seed or seed), number))
            for index, number in zip(indices, draws or indices, strict=True)
        ]

    def seed(self, key: SeedKey) -> None:
        seed_all(*key)
        reseed(self.generators or [], *key)

    def _read_one(self, index: int, key: SeedKey) -> Any:
        self.seed(key)
        sample = self.dataset[index]
        if self.generators is None and self.reseeds_own_generators:
            # Only now, since a dataset may make its generator when it is first read.
            self.generators = find_generators(self.dataset, self.collate_function)
            if self.generators:
                return self._read_one(index, key)
        return sample

    def collate(self, samples: list[Any]) -> tuple[Any, Any]:
        if self.as_one_input:
            return (self.collate_function or default_collate)(samples), None
        if self.collate_function is not None:
            batch = self.collate_function(samples)
            if not _is_pair(batch):
                raise InputError(f"data.collate must give (input, target), not {batch!r:.80}.")
            return batch[0], batch[1]
        name = type(self.dataset).__name__
        if not all(map(_is_pair, samples)):
            raise InputError(f"{name} must give (input, target) pairs, unless data.collate is set.")
        inputs, targets = (list(part) for part in zip(*samples, strict=True))
        try:
            no_target = all(target is None for target in targets)
            return default_collate(inputs), None if no_target else default_collate(targets)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"samples of {name} cannot share a batch ({error}). Crop them to one size, "
                "pad them in a data.collate, or validate with val_batch_size=1."
            ) from None


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2
