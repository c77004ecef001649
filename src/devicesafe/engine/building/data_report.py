"""Builds and checks the training and validation sets, and shows what they found."""

import copy
from typing import Any

from ...images import run_rules
from ..config import Config
from ..config.datasets import is_split, named_root
from ..training.loading.samples import Samples
from ..training.randomness.global_state import restoring_global_state
from .held_out import check_test_set, without_validation_files
from .listing import call_optional, check_files, files_of
from .marks import mark_files
from .parts import build_samples


def prepare_data(config: Config, rank: int) -> tuple[Config, Samples, Samples, list[str]]:
    """Builds the training and validation sets. Returns them, the config to store, and warnings."""
    config = copy.deepcopy(config)
    data, is_overfitting = config.data, config.trainer.overfit_batches
    train_set = build_samples(config, "train")
    val_set, left_out = build_samples(config, "val"), 0
    if not is_overfitting:
        train_set.dataset, left_out = without_validation_files(
            config, train_set.dataset, val_set.dataset
        )
    if data.inferred is None and not config.has_first_rules:
        marks = mark_files(files_of(train_set.dataset), named_root(data.train))
        if marks or run_rules.bits():
            data.inferred = {"bits": run_rules.bits(), "trained_on": marks}

    with restoring_global_state():
        check_test_set(config, train_set.dataset)
        check_files(train_set.dataset, is_training=True)
        if not is_overfitting and not is_split(data, "val"):
            check_files(val_set.dataset, is_training=False)
    if rank != 0:
        return config, train_set, val_set, []
    datasets = {"train": train_set.dataset} | ({} if is_overfitting else {"val": val_set.dataset})
    warnings = _report(datasets)
    if left_out:
        images = "1 image" if left_out == 1 else f"{left_out:,} images"
        print(f"Left out of training: {images} that validation has too")
    return config, train_set, val_set, warnings


@restoring_global_state()
def _report(datasets: dict[str, Any]) -> list[str]:
    """Prints a few lines on each dataset, and returns their warnings."""
    printed: list[str] = []
    warnings = []
    for split, dataset in datasets.items():
        if summary := call_optional(dataset, "summarize_files"):
            lines = summary.lines[:1] + [line for line in summary.lines[1:] if line not in printed]
            print(f"data.{split}: " + "\n  ".join(lines), flush=True)
            printed += lines
            warnings += [f"data.{split}: {text}" for text in summary.warnings]
    return warnings
