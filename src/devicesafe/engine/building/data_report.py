"""Builds and checks the training and validation sets, and shows what they found."""

import copy
from typing import Any

from ...images import run_rules
from ..config import Config
from ..config.datasets import is_split, named_root
from ..training.loading.samples import Samples
from ..training.loading.schedule import UNKNOWN_LENGTH
from ..training.loading.streams import Stream
from ..training.randomness.global_state import restoring_global_state
from .datasets import apply_weights, block_of, build_optional_samples, build_samples
from .folds import require_one_whole
from .held_out import check_test_set, without_validation_files
from .lightning_parts import trains_itself
from .listing import call_optional, check_files, files_of
from .loaders import Loaders
from .marks import mark_files


def prepare_data(
    config: Config, rank: int
) -> tuple[Config, Samples, dict[str, Samples], list[str]]:
    """Builds the training and validation sets. Returns them, the config to store, and warnings."""
    config = copy.deepcopy(config)
    if not config.data.train:
        loaders = Loaders(config, "fit")
        config = loaders.settings()
        train_set = build_samples(config, "train", loaders)
        _validate_by_epoch(config, train_set)
        return config, train_set, build_validation_sets(config, rank, "val", loaders), []

    data, is_overfitting = config.data, config.trainer.overfit_batches
    train_set = build_samples(config, "train")
    _validate_by_epoch(config, train_set)
    val_sets, left_out = build_validation_sets(config, rank, "val"), 0
    if data.folds and not is_overfitting:
        require_one_whole(train_set.dataset, val_sets["val"].dataset)
    for name, val_set in () if is_overfitting else val_sets.items():
        train_set.dataset, count = without_validation_files(
            config, train_set.dataset, val_set.dataset, name
        )
        left_out += count
    apply_weights(config, train_set)
    if data.inferred is None and not config.has_first_rules:
        marks = mark_files(files_of(train_set.dataset), named_root(data.train))
        if marks or run_rules.bits():
            data.inferred = {"bits": run_rules.bits(), "trained_on": marks}

    with restoring_global_state():
        check_test_set(config, train_set.dataset)
        check_files(train_set.dataset, is_training=True)
        datasets = {} if is_overfitting else {n: each.dataset for n, each in val_sets.items()}
        for name, dataset in datasets.items():
            if not is_split(data, name):
                check_files(dataset, is_training=False)
    if rank != 0:
        return config, train_set, val_sets, []
    datasets = {"train": train_set.dataset} | datasets
    warnings = _report({block_of(config, name)[1]: datasets[name] for name in datasets})
    if left_out:
        images = "1 image" if left_out == 1 else f"{left_out:,} images"
        print(f"Left out of training: {images} that validation has too")
    return config, train_set, val_sets, warnings


def build_validation_sets(
    config: Config, rank: int, split: str, loaders: Loaders | None = None
) -> dict[str, Samples]:
    """The set of `split` under the name "val", and for validation the further ones."""
    main = build_optional_samples(config, split, loaders)
    sets = {} if main is None else {"val": main}
    if split == "val" and not config.trainer.overfit_batches:
        sets |= {name: build_samples(config, name) for name in config.data.other_val or ()}
    for name, samples in sets.items():
        if isinstance(samples, Stream) and rank == 0:
            key = block_of(config, split if name == "val" else name)[1]
            samples.length = samples.count(key, (config.seed, "val"))
    return sets


def _validate_by_epoch(config: Config, train: Samples) -> None:
    """A LightningModule's schedulers and hooks expect a validation after each epoch."""
    trainer = config.trainer
    is_unset = config.leaves_unset("trainer.val_check_interval")
    if trainer.check_val_every_n_epoch is None and trains_itself(config):
        trainer.check_val_every_n_epoch = 1
    may_be_endless = len(train) == UNKNOWN_LENGTH and not trainer.max_epochs
    if trainer.check_val_every_n_epoch and is_unset and not may_be_endless:
        trainer.val_check_interval = None


@restoring_global_state()
def _report(datasets: dict[str, Any]) -> list[str]:
    """Prints a few lines on each dataset, and returns their warnings."""
    printed: list[str] = []
    warnings = []
    for key, dataset in datasets.items():
        if summary := call_optional(dataset, "summarize_files"):
            lines = summary.lines[:1] + [line for line in summary.lines[1:] if line not in printed]
            print(f"{key}: " + "\n  ".join(lines), flush=True)
            printed += lines
            warnings += [f"{key}: {text}" for text in summary.warnings]
    return warnings
