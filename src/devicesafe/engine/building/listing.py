"""Asks any dataset about its files: which it reads, and to leave some of them out."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from ...failures import InputError
from ...images import run_rules
from ...images.decoding.names import file_and_page
from ...images.splits import split_images
from ..training.loading.streams import is_stream


class Part(Subset):
    """Some samples of a dataset. An attribute with an item for each sample is cut to match."""

    def __init__(self, dataset: Any, indices: list[int], files: Sequence[str] = ()) -> None:
        super().__init__(dataset, indices)
        self.files = [files[index] for index in indices] if files else []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        value: Any = getattr(self.dataset, name)
        if callable(value) and name not in ("baseline", "preview"):
            raise AttributeError(name)
        is_array = isinstance(value, np.ndarray | Tensor) and value.ndim > 0
        if (is_array or isinstance(value, list | tuple)) and len(value) == len(self.dataset):  # type: ignore[arg-type]
            return value[self.indices] if is_array else [value[index] for index in self.indices]
        return value


def files_of(dataset: Any) -> list[str]:
    """The path of each image or other file that the dataset reads. Empty if that is not known."""
    if is_stream(dataset):
        return []
    return listed_images(dataset) or _file_of_each_sample(dataset)


def listed_images(dataset: Any) -> list[str]:
    return [os.fspath(image) for image in call_optional(dataset, "list_images") or []]


def read_samples(dataset: Any, most: int = 5000) -> Iterator[Any]:
    """Reads samples from all over the dataset, in the same order each time."""
    order = np.random.default_rng(0).choice(len(dataset), min(len(dataset), most), replace=False)
    return (dataset[int(index)] for index in order)


def without(dataset: Any, files: Collection[str]) -> Any:
    """The dataset without the samples that read those of its `files_of`."""
    if listed_images(dataset):
        dataset.leave_out(files)
        return dataset
    known = files_of(dataset)
    return Part(dataset, [n for n, file in enumerate(known) if file not in files], known)


def one_side(dataset: Any, root: Path, split: str, val_share: float) -> Any:
    """The "train" or the "val" part of a dataset."""
    if hasattr(dataset, "keep_split"):
        dataset.keep_split(split, val_share)
        return dataset
    if not (files := files_of(dataset)):
        raise InputError(
            f"holding out data.val_share needs a keep_split method on {type(dataset).__name__}: "
            "see data.md in the manual. Or give data.val a dataset of your own."
        )
    kept = split_images(files, root, split, val_share)
    return without(dataset, set(files).difference(kept))


def check_files(dataset: Any, is_training: bool) -> None:
    if not run_rules.has_first_rules():
        call_optional(dataset, "check_files", is_training)


def call_optional(dataset: Any, method: str, *arguments: Any) -> Any:
    """Calls one of a dataset's optional methods. None if it lacks that."""
    return getattr(dataset, method)(*arguments) if hasattr(dataset, method) else None


def _file_of_each_sample(dataset: Any) -> list[str]:
    """Looks for an attribute like ImageFolder's `samples`: paths, or tuples that start with one."""
    for items in getattr(dataset, "__dict__", {}).values():
        if isinstance(items, list | tuple) and len(items) == len(dataset):
            firsts = [
                each[0] if isinstance(each, list | tuple) and each else each for each in items
            ]
            paths = [os.fspath(each) for each in firsts if isinstance(each, str | os.PathLike)]
            if len(set(paths)) == len(items) > 0 and os.path.isfile(file_and_page(paths[0])[0]):
                return paths
    return []
