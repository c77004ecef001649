"""Shows what the datasets found, if they have a `summarize_files` method."""

from typing import Any

from ..config import Config
from ..training.global_state import restoring_global_state
from ..training.loading.samples import Samples
from .held_out import validation_set_warnings
from .parts import build_samples


def prepare_data(config: Config, rank: int) -> tuple[Config, Samples, Samples, list[str]]:
    """Builds the training and validation sets. Returns them, the config to store, and warnings."""
    train_set, val_set = build_samples(config, "train"), build_samples(config, "val")
    warnings = report_data(config, train_set.dataset, val_set.dataset) if rank == 0 else []
    return config, train_set, val_set, warnings


def report_data(config: Config, train_set: Any, val_set: Any) -> list[str]:
    """Prints a few lines on each dataset, and returns the warnings about the two."""
    datasets = {"train": train_set, "val": None if config.trainer.overfit_batches else val_set}
    printed: list[str] = []
    warnings, images = [], {}
    for split, dataset in datasets.items():
        if summary := _summary_of(dataset):
            lines = summary.lines[:1] + [line for line in summary.lines[1:] if line not in printed]
            print(f"data.{split}: " + "\n  ".join(lines), flush=True)
            printed += lines
            warnings += [f"data.{split}: {text}" for text in summary.warnings]
            images[split] = summary.images
    return warnings + validation_set_warnings(
        config, images.get("train", ()), images.get("val", ())
    )


def dataset_warnings(dataset: Any) -> list[str]:
    summary = _summary_of(dataset)
    return summary.warnings if summary else []


@restoring_global_state()
def _summary_of(dataset: Any) -> Any:
    if not hasattr(dataset, "summarize_files"):
        return None
    try:
        return dataset.summarize_files()
    except Exception:
        if "summarize_files" in vars(type(dataset)):
            raise
        return None  # a subclass may keep other files than the method that it inherits expects
