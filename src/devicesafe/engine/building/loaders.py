"""Takes the dataset, the collate function and the sampler's meaning from Lightning's loaders."""

import copy
from functools import partial
from typing import Any

from torch.utils import data

from ...failures import InputError
from ..config import Config
from ..training.lightning_module.overrides import overrides
from ..training.loading.order import InOrder, Order, Sampled
from ..training.loading.samples import Samples
from ..training.loading.streams import Stream, as_the_only_process, is_stream, refuse_a_fixed_split
from ..training.randomness.seeding import seed_all
from .lightning_parts import build_data_module, build_lightning_module, trains_itself


class Loaders:
    """Those of `data`, or of the model if the config has no data."""

    def __init__(self, config: Config, stage: str, prepare: bool = True) -> None:
        self.config, self.stage = config, stage
        if config.data.module:
            self.built = self.owner = build_data_module(config, stage, prepare)
        elif trains_itself(config):
            self.built = build_lightning_module(config, stage)
            self.owner = self.built.model
        else:
            raise InputError("the config lacks data.train.")

    def get(self, split: str) -> Any:
        """None if there is no validation set."""
        hook = f"{split}_dataloader"
        name, loader = f"{type(self.owner).__name__}.{hook}", None
        if overrides(self.owner, hook):
            seed_all(self.config.seed, "data", split)
            with as_the_only_process():
                loader = getattr(self.owner, hook)()
        if isinstance(loader, list | tuple) and len(loader) < 2:
            loader = next(iter(loader), None)
        if loader is None and split != "val":
            raise InputError(f"there is no {name}, and the config has no data.{split}.")
        if loader is not None and not isinstance(loader, data.DataLoader):
            raise InputError(f"{name} must give one DataLoader, not a {type(loader).__name__}.")
        if loader is not None and loader.batch_sampler is None:
            raise InputError(f"{name} has batch_size=None, but the engine must form the batches.")
        return loader

    def samples(self, split: str) -> Samples | None:
        if (loader := self.get(split)) is None:
            return None
        shared = {"as_one_input": trains_itself(self.config), "owner": self.built}
        shared["batch_sizes"] = [size] if (size := _batch_size(loader)) else []
        if is_stream(loader.dataset):
            block = self.config.data.module or self.config.model
            refuse_a_fixed_split(loader.dataset, block, f"the dataset of {split}_dataloader")
            rebuild = partial(_rebuild_stream, self.config, self.stage, split)
            return Stream(loader.dataset, loader.collate_fn, build=rebuild, **shared)
        samples = Samples(loader.dataset, loader.collate_fn, **shared)
        if split == "train":
            samples.order = _order(loader, self.config.batch_size)
        else:
            _keep_sampled(samples, loader)
        if len(samples) == 0:
            raise InputError(f"the dataset of {split}_dataloader is empty.")
        return samples

    def settings(self) -> Config:
        """The config with the loader's `drop_last`, and with its batch size unless one is set."""
        config, loader = copy.copy(self.config), self.get("train")
        if size := _batch_size(loader):
            config.drop_last |= loader.batch_sampler.drop_last
        elif not config.leaves_unset("batch_size") and not config.unresolved.get("rules_version"):
            name = type(loader.batch_sampler).__name__
            raise InputError(
                f"{name} forms the batches, so batch_size would be ignored: remove it."
            )
        if config.leaves_unset("batch_size"):
            config.batch_size = size or max(map(len, Sampled(loader.batch_sampler, 1).draw(0, 0)))
        self.config = config
        return config


def _batch_size(loader: data.DataLoader) -> int | None:
    """None if a batch sampler of the user's forms the batches."""
    sampler = loader.batch_sampler
    return sampler.batch_size if type(sampler) is data.BatchSampler else None


def _order(loader: Any, batch_size: int) -> Order:
    if not _batch_size(loader):
        return Sampled(loader.batch_sampler, batch_size)
    sampler = loader.batch_sampler.sampler
    if isinstance(sampler, data.DistributedSampler):  # the engine shares out each batch itself
        return Order() if sampler.shuffle else InOrder()
    is_whole = hasattr(sampler, "__len__") and len(sampler) == len(loader.dataset)
    if is_whole and type(sampler) is data.SequentialSampler:
        return InOrder()
    if is_whole and type(sampler) is data.RandomSampler and not sampler.replacement:
        return Order()
    return Sampled(sampler)


def _keep_sampled(samples: Samples, loader: Any) -> None:
    """Validates on what the sampler picks. Shuffling changes no score, and is left out."""
    order, size = _order(loader, 1), _batch_size(loader)
    indices: Any = order.draw(0, 0) if isinstance(order, Sampled) else range(len(loader.dataset))
    if size is None:
        samples.batch_sizes, indices = list(map(len, indices)), [i for b in indices for i in b]
    elif loader.batch_sampler.drop_last:
        indices = indices[: len(indices) - len(indices) % size]
    if indices != range(len(loader.dataset)):
        samples.dataset = data.Subset(loader.dataset, indices)


def _rebuild_stream(config: Config, stage: str, split: str) -> Any:
    return Loaders(config, stage, prepare=False).get(split).dataset
