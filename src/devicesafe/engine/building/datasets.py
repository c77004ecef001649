"""Builds the datasets that a config names. Each is seeded, so every rank builds the same one."""

from functools import partial
from typing import Any

from ...failures import InputError
from ...images import run_rules
from ...images.depth import infer_bits
from ..config import Config, build
from ..config.datasets import is_split, named_root
from ..training.loading.order import Order, Weighted
from ..training.loading.samples import Samples
from ..training.loading.streams import Stream, is_stream, refuse_a_fixed_split
from ..training.randomness.seeding import seed_all
from .folds import one_side_of_fold
from .lightning_parts import trains_itself
from .listing import listed_images, one_side, read_samples
from .loaders import Loaders
from .parts import build_now


def block_of(config: Config, split: str) -> tuple[Any, str]:
    """The block of "train", "val", "test" or a further validation set, and its key."""
    if split in (others := config.data.other_val or {}):
        return others[split], f"data.other_val.{split}"
    return getattr(config.data, split), f"data.{split}"


def build_dataset(config: Config, split: str) -> Any:
    block, key = block_of(config, split)
    if not block:
        raise InputError(
            f"the config has no {key}. Give {key}.root=FOLDER to read it as data.val is read, "
            f"or a block: {key}={{_target_: ...}}."
        )
    run_rules.limit_pixels(config.data.max_pixels)
    if config.data.inferred is not None or config.has_first_rules:
        apply_run_rules(config)
        dataset = _build_whole(config, block, key)
    elif split == "train":
        dataset = _build_and_infer_depth(config)
    else:  # it is read with the depth of the training set, which was built before
        dataset = _build_whole(config, block, key)
    if is_stream(dataset):
        _refuse_what_needs_indices(config, split)
        refuse_a_fixed_split(dataset, block, key)
        return dataset
    if config.data.folds and is_split(config.data, split):
        dataset = one_side_of_fold(dataset, block, split, config.data)
    elif (val_share := config.data.val_share) and is_split(config.data, split):
        dataset = one_side(dataset, named_root(block), split, val_share)
    if len(dataset) == 0:
        folder = f" Check {key}.root={block['root']}." if "root" in block else ""
        raise InputError(f"{key} is empty.{folder}")
    return dataset


def _refuse_what_needs_indices(config: Config, split: str) -> None:
    data = config.data
    keys = {
        "data.folds": data.folds,
        "data.val_share": data.val_share,
        "data.weights": data.weights,
    }
    keys["trainer.overfit_batches"] = config.trainer.overfit_batches
    if split == "train" and (given := [key for key, value in keys.items() if value]):
        raise InputError(
            f"{given[0]} needs a map-style dataset, but data.train is a stream. To validate, give "
            "data.val a dataset of its own."
        )


def apply_run_rules(config: Config) -> None:
    """From now on, images and masks are read as in the run that has this config."""
    run_rules.limit_pixels(config.data.max_pixels)
    run_rules.apply((config.data.inferred or {}).get("bits"), config.has_first_rules)


def _build_and_infer_depth(config: Config) -> Any:
    build_whole = partial(_build_whole, config, config.data.train, "data.train")
    with run_rules.noting_images() as noted:
        run_rules.apply(bits=16)  # so that no image is refused while the depth is being found
        dataset, bits = build_whole(), None
        if not is_stream(dataset):  # which only one rank may read
            next(read_samples(dataset), None)  # it shows whether it uses the image readers
            if not all(image.has_given_range for image in noted):
                bits = infer_bits(listed_images(dataset), read_samples(dataset), noted)
    run_rules.apply(bits)
    return dataset if bits in (None, 16) else build_whole()  # again, as it may keep what it read


def _build_whole(config: Config, block: Any, key: str) -> Any:
    # The folds of a dataset that draws its samples as it is built must be those of one set.
    seed_all(*("data.folds",) if config.data.folds else (config.seed, key))
    dataset = build_now(block, key)
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not (is_indexed or is_stream(dataset)):
        raise InputError(
            f"{key} must be a map-style dataset, with __len__ and __getitem__, or a stream."
        )
    return dataset


def build_samples(config: Config, split: str, loaders: Loaders | None = None) -> Samples:
    if (samples := build_optional_samples(config, split, loaders)) is None:
        raise InputError("there is no validation set: set data.val, or define val_dataloader.")
    return samples


def build_optional_samples(config: Config, split: str, loaders: Loaders | None) -> Samples | None:
    """None for the validation set of a LightningModule that has none."""
    trainer, source = config.trainer, "train" if config.trainer.overfit_batches else split
    if not config.data.train:
        samples = (loaders or Loaders(config, "test" if split == "test" else "fit")).samples(source)
    elif source == "val" and not config.data.val and trains_itself(config):
        samples = None
    else:
        samples = _from_block(config, source)
    if samples is not None and trainer.overfit_batches:
        if isinstance(samples, Stream):
            _refuse_what_needs_indices(config, "train")
        samples.limit, samples.order = trainer.overfit_batches * config.batch_size, Order()
        samples.fixed_seed = (config.seed, 0)
    elif samples is not None and trainer.limit_val_batches and split != "train":
        size = config.val_batch_size or max(samples.batch_sizes, default=config.batch_size)
        samples.limit = trainer.limit_val_batches * size  # the same samples on any devices
    return samples


def _from_block(config: Config, split: str) -> Samples:
    dataset, is_old = build_dataset(config, split), config.has_first_rules
    options = {"collate_function": _collate(config), "as_one_input": trains_itself(config)}
    if is_stream(dataset):
        return Stream(
            dataset, build=partial(_build_whole, config, *block_of(config, split)), **options
        )
    return Samples(dataset, reseeds_own_generators=not is_old, order=Order(is_old), **options)


def apply_weights(config: Config, train: Samples) -> None:
    """Call it once the training set has its final samples."""
    if config.data.weights and not config.trainer.overfit_batches:
        seed_all(config.seed, "data.weights")
        weights = build(config.data.weights, "data.weights", train.dataset)
        train.order = Weighted(weights, len(train.dataset))


def _collate(config: Config) -> Any:
    if config.data.collate is None:
        return None
    seed_all(config.seed, "data.collate")
    collate = build_now(config.data.collate, "data.collate")
    if not callable(collate):
        raise InputError("data.collate must build a callable, such as a class with __call__.")
    return collate
