"""Builds what a config names. Each part is seeded, so every rank builds the same one."""

import inspect
from functools import partial
from typing import Any

from torch import nn

from ...failures import InputError
from ...images import run_rules
from ...images.depth import infer_bits
from ..config import Config, build
from ..config.datasets import is_split, named_root
from ..config.saved import metrics_by_name
from ..training.loading.samples import Samples
from ..training.randomness.seeding import seed_all
from ..training.step.objective import Objective
from .listing import listed_images, one_side, read_samples


def build_dataset(config: Config, split: str) -> Any:
    key = f"data.{split}"
    if (block := getattr(config.data, split)) is None:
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
    if (val_share := config.data.val_share) and is_split(config.data, split):
        dataset = one_side(dataset, named_root(block), split, val_share)
    if len(dataset) == 0:
        folder = f" Check {key}.root={block['root']}." if "root" in block else ""
        raise InputError(f"{key} is empty.{folder}")
    return dataset


def apply_run_rules(config: Config) -> None:
    """From now on, images and masks are read as in the run that has this config."""
    run_rules.limit_pixels(config.data.max_pixels)
    run_rules.apply((config.data.inferred or {}).get("bits"), config.has_first_rules)


def _build_and_infer_depth(config: Config) -> Any:
    build_whole = partial(_build_whole, config, config.data.train, "data.train")
    with run_rules.noting_images() as noted:
        run_rules.apply(bits=16)  # so that no image is refused while the depth is being found
        dataset, bits = build_whole(), None
        next(read_samples(dataset), None)  # which shows whether it uses the image readers
        if not all(image.has_given_range for image in noted):
            bits = infer_bits(listed_images(dataset), read_samples(dataset), noted)
    run_rules.apply(bits)
    return dataset if bits in (None, 16) else build_whole()  # again, as it may keep what it read


def _build_whole(config: Config, block: Any, key: str) -> Any:
    seed_all(config.seed, key)
    dataset = _build_now(block, key)
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise InputError(f"{key} must be a map-style dataset, with __len__ and __getitem__.")
    return dataset


def build_samples(config: Config, split: str) -> Samples:
    trainer = config.trainer
    dataset = build_dataset(config, "train" if trainer.overfit_batches else split)
    samples = Samples(dataset, _collate(config), reseeds_own_generators=not config.has_first_rules)
    if trainer.overfit_batches:
        samples.limit = trainer.overfit_batches * config.batch_size
        samples.fixed_seed = (config.seed, 0)
    elif trainer.limit_val_batches and split != "train":  # the same samples on any devices
        samples.limit = trainer.limit_val_batches * (config.val_batch_size or config.batch_size)
    return samples


def _collate(config: Config) -> Any:
    if config.data.collate is None:
        return None
    seed_all(config.seed, "data.collate")
    collate = _build_now(config.data.collate, "data.collate")
    if not callable(collate):
        raise InputError("data.collate must build a callable, such as a class with __call__.")
    return collate


def build_module(config: Config, key: str) -> nn.Module:
    seed_all(config.seed, key)
    module = _build_now(getattr(config, key), key)
    if not isinstance(module, nn.Module):
        raise InputError(f"{key} must be a torch.nn.Module, not {type(module).__name__}.")
    return module


def build_objective(config: Config) -> Objective:
    model = build_module(config, "model")
    loss = None if config.loss is None else build_module(config, "loss")
    seed_all(config.seed, "objective")
    own_class = config.package.objective_class
    if config.objective is None:
        return own_class(model, loss)
    objective = build(config.objective, "objective", model, loss)
    if not isinstance(objective, own_class):
        raise InputError(f"objective must be a subclass of {config.package.objective}.")
    try:
        inspect.signature(objective.forward).bind("input", "target", "phase")
    except TypeError:
        name = type(objective).__name__
        raise InputError(f'{name}.forward must take (input, target, phase="main").') from None
    return objective


def build_metrics(config: Config) -> dict[str, Any]:
    blocks = metrics_by_name(config.metrics)
    if taken := {"loss", "samples"} & blocks.keys():
        raise InputError(f"a metric cannot be called {taken.pop()}.")
    if "_target_" in (config.metrics or {}):
        return {name: _build_now(block, "metrics") for name, block in blocks.items()}
    return {name: _build_now(block, f"metrics.{name}") for name, block in blocks.items()}


def _build_now(block: Any, key: str) -> Any:
    """A function may be `_partial_`. A class would never be instantiated."""
    built = build(block, key)
    if isinstance(built, partial) and inspect.isclass(built.func):
        raise InputError(f"remove {key}._partial_: nothing gives it further arguments.")
    return built
