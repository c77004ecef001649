"""Keeps a run's split when `evaluate` is given its data in another place."""

import copy
from pathlib import Path
from typing import Any

from ..config import Config
from ..config.datasets import is_split, named_root, root_of
from ..data import run_rules
from ..data.listing import files_of
from ..data.marks import is_marked_folder, mark_files
from .held_out import find_trained_files, stored_marks
from .parts import build_dataset


def follow_moved_data(config: Config, stored: dict[str, Any]) -> None:
    """Given one new root, sets the other. `stored` is the `data` section of the run's config."""
    data, old_train, old_val = config.data, root_of(stored["train"]), root_of(stored["val"])
    has_moved = root_of(data.train) != old_train, root_of(data.val) != old_val
    if has_moved == (True, False) and old_val.is_relative_to(old_train):
        data.val["root"] = str(Path(data.train["root"], old_val.relative_to(old_train)))
    if not data.val_share or not any(has_moved):
        return
    if not all(has_moved):
        data.train["root"] = stored["train"].get("root")
    if is_split(data, "val"):
        return

    files, as_trained = files_of(build_dataset(config, "val")), copy.deepcopy(config)
    as_trained.data.val["root"] = data.train["root"]
    if _is_the_training_folder(as_trained, files, named_root(data.val)):
        data.train["root"] = data.val["root"]
    elif not files or find_trained_files(as_trained, files):
        run_rules.refuse(
            "moved data",
            f"{data.val['root']} {'holds' if files else 'may hold'} files that the run has trained "
            "on. To score all of it, set data.val_share=null. If it is the training folder, set "
            "both data.train.root and data.val.root to it.",
        )


def _is_the_training_folder(config: Config, files: list[str], root: Path) -> bool:
    marks = stored_marks(config)
    if not marks:  # a run of an earlier release, or a dataset that does not list its files
        if not root_of(config.data.train).exists():
            return True
        marks = mark_files(files_of(build_dataset(config, "train")), named_root(config.data.train))
    return is_marked_folder(marks, files, root)
