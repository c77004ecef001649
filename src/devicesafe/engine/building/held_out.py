"""Keeps validation files out of training, and training files out of the scores."""

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import Any

from ...failures import InputError
from ...images import run_rules
from ...images.copies import shared_images
from ..config import Config
from ..config.datasets import is_part_of, root_of
from .datasets import block_of, build_dataset
from .listing import files_of, without
from .marks import find_marked


def without_validation_files(
    config: Config, train_set: Any, val_set: Any, split: str = "val"
) -> tuple[Any, int]:
    """The training set without the files that validation has too, and the number of those."""
    train, (val, key) = config.data.train, block_of(config, split)
    train_files, val_files = files_of(train_set), files_of(val_set)
    if not (train_files and val_files):
        if is_part_of(val, train) and root_of(val) != root_of(train):
            run_rules.refuse(
                "validation inside training",
                f"{key}.root={val['root']} lies inside data.train.root, and "
                f"{type(train_set).__name__} does not list its files, so they would be trained on. "
                "Move that folder out, or see list_images in the manual's data.md.",
            )
        return train_set, 0
    if config.has_first_rules or _are_the_same_folder(train_files, val_files):
        return train_set, 0
    if not (shared := shared_images(train_files, val_files)):
        return train_set, 0
    if len(train_set := without(train_set, shared.keys())) == 0:
        example, original = next(iter(shared.items()))
        raise InputError(
            f"nothing is left to train on without the validation files: {example} is the same as "
            f"{original}, for example. Set data.val.root to other files, or to the training folder "
            "itself if you mean to validate on that."
        )
    return train_set, len(shared)


def check_test_set(config: Config, train_set: Any = None) -> None:
    """Refuses a test set that holds training files. One that cannot be read yet is let through."""
    test, train = config.data.test, config.data.train
    if test is None:
        return
    files: list[str] = []
    if train_set is None or files_of(train_set):
        with contextlib.suppress(InputError, OSError):
            files = files_of(build_dataset(config, "test"))
    if files:
        found = find_trained_files(config, files, train_set)
    else:
        paths = [v for v in test.values() if isinstance(v, str) and os.path.exists(v)]
        found = paths if is_part_of(test, train) else []
    if found:
        run_rules.refuse(
            "test set",
            f"the test set is not held out: {found[0]} is in the training set too. Remove such "
            "files from it, or set data.test.root to another folder.",
        )


def find_trained_files(config: Config, files: Sequence[str], train_set: Any = None) -> list[str]:
    """Those of `files` that the run trains on. With its data gone, only those that it marked."""
    if train_set is None:
        if marked := list(find_marked(stored_marks(config), files)):
            return marked
        with contextlib.suppress(InputError, OSError):
            train_set = build_dataset(config, "train")
            train_set, _ = without_validation_files(config, train_set, build_dataset(config, "val"))
    return list(shared_images(files, files_of(train_set)))


def stored_marks(config: Config) -> list[str]:
    return (config.data.inferred or {}).get("trained_on", [])


def _are_the_same_folder(files: Sequence[str], others: Sequence[str]) -> bool:
    """Whether both lists name the very same files, and not copies of them or links to them."""
    real_folder = functools.cache(os.path.realpath)

    def places(paths: Sequence[str]) -> set[tuple[str, str]]:
        return {(real_folder(folder), name) for folder, name in map(os.path.split, paths)}

    return len(files) == len(others) and places(files) == places(others)
