"""Keeps a run's split when `evaluate` is given its data in another place."""

import copy
from pathlib import Path
from typing import Any

from ...images import run_rules
from ..config import Config
from ..config.datasets import is_split, named_root, root_of
from ..training.records.fingerprints import hash_sample
from .datasets import build_dataset
from .held_out import find_trained_files, stored_marks
from .listing import files_of
from .marks import is_marked_folder


def follow_moved_data(config: Config, checkpoint: dict[str, Any]) -> None:
    """Given one root that differs from the checkpoint's, sets the other."""
    data, stored = config.data, checkpoint["config"]["data"]
    old_train, old_val = root_of(stored["train"]), root_of(stored["val"])
    has_moved = root_of(data.train) != old_train, root_of(data.val) != old_val
    if has_moved == (True, False) and old_val.is_relative_to(old_train):
        data.val["root"] = str(Path(data.train["root"], old_val.relative_to(old_train)))
    if not data.holds_out or not any(has_moved):
        return
    if not all(has_moved):
        data.train["root"] = stored["train"].get("root")
    if is_split(data, "val"):
        return

    files, root = files_of(build_dataset(config, "val")), named_root(data.val)
    if marks := stored_marks(config):
        is_the_training_folder = is_marked_folder(marks, files, root)
    else:  # a run of an earlier release, or a dataset that does not list its files
        known = checkpoint.get("fingerprints", {}).get(stored["train"].get("root"))
        is_the_training_folder = hash_sample(str(root)) == known
    if is_the_training_folder:
        data.train["root"] = data.val["root"]
        return

    as_trained = copy.deepcopy(config)
    as_trained.data.val["root"] = data.train["root"]
    can_tell = files and (marks or root_of(data.train).exists())
    if not can_tell or find_trained_files(as_trained, files):
        remedy = "data.folds=null data.fold=null" if data.folds else "data.val_share=null"
        run_rules.refuse(
            "moved data",
            f"{root} {'holds' if can_tell else 'may hold'} files that the run has trained on. To "
            f"score all of it, set {remedy}. If it is the training folder, set both "
            "data.train.root and data.val.root to it.",
        )
