"""Relates the dataset blocks to each other: which of them read the same files."""

import inspect
import re
from pathlib import Path
from typing import Any

from ...failures import InputError
from .schema import Block, Config, DataConfig
from .targets import locate

DEFAULT_VAL_SHARE = 0.1

# Arguments in which two datasets can differ, and still read the same files. The manual's data.md
# gives these names to any dataset. Asking the class would import torch to read a config.
AUGMENTATION = {"augment", "crop", "min_samples", "noise", "transform"}


def complete_datasets(data: DataConfig) -> None:
    """Fills in the blocks that follow `data.val`, and refuses keys that contradict each other."""
    data.test = like_validation(data.val, data.test)
    others = {name: block for name, block in (data.other_val or {}).items() if block is not None}
    for name, block in others.items():
        is_free = re.fullmatch(r"[^\W_][\w-]*", str(name)) and name not in ("train", "val", "lr")
        if not (is_free and isinstance(block, dict)):
            raise InputError(
                f"data.other_val.{name}: give each set a block, under a plain name other than "
                "train, val and lr, as in other_val: {night: {root: FOLDER}}."
            )
    data.other_val = {str(n): like_validation(data.val, b) for n, b in others.items()} or None
    if data.folds and data.val_share:
        raise InputError("data.folds replaces data.val_share: set only one of them.")
    if data.fold is not None and data.fold >= (data.folds or 0):
        folds = f"data.folds={data.folds} has 0 to {data.folds - 1}" if data.folds else ""
        raise InputError(f"there is no data.fold={data.fold}: {folds or 'set data.folds'}.")
    if data.folds:
        data.fold = data.fold or 0
    keys = ("test", "collate", "val_share", "folds", "weights", "other_val", "val")
    if not data.train and (given := [key for key in keys if getattr(data, key)]):
        raise InputError(f"data.{given[0]} needs data.train. Lightning's loaders bring their own.")


def like_validation(val: Any, block: Any) -> Any:
    """A block without a `_target_` is `data.val`, with its arguments replaced."""
    return val | block if isinstance(block, dict) and block and "_target_" not in block else block


def hold_out_by_default(config: Config) -> None:
    """Validates on a share of the user's data, if only `data.val` reads the shipped samples."""
    data = config.data
    if data.holds_out and not data.val:
        data.val = {name: data.train[name] for name in data.train if name != "min_samples"}
        if "augment" in inspect.signature(locate(data.train, "data.train")).parameters:
            data.val["augment"] = False
    if config.has_first_rules or config.trainer.overfit_batches or data.holds_out:
        return
    if not reads_shipped_samples(data.val) or reads_shipped_samples(data.train):
        return
    if data.val.get("_target_") != data.train.get("_target_"):  # the user's own class
        known = inspect.signature(locate(data.train, "data.train")).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
        taken = AUGMENTATION if takes_any else AUGMENTATION & known.keys()
        kept = {name: data.val[name] for name in data.val if name in taken}
        data.val = {name: data.train[name] for name in data.train if name != "min_samples"} | kept
    data.val_share = DEFAULT_VAL_SHARE
    data.val |= shared_arguments(data)


def shared_arguments(data: DataConfig) -> dict[str, Any]:
    """Returns what `data.val` takes from `data.train`, so that both are parts of one set."""
    train, val, key = data.train, data.val, "data.folds" if data.folds else "data.val_share"
    if "root" in val and root_of(val) != root_of(train) and not reads_shipped_samples(val):
        raise InputError(
            f"{key} validates on a part of data.train.root, but data.val.root is "
            f"{val['root']}. Remove one of the two."
        )
    if val.get("_target_") != train.get("_target_"):
        raise InputError(f"with {key}, data.train and data.val need the same _target_.")
    shared = [name for name in train if name == "root" or name not in {*AUGMENTATION, *val}]
    return {name: train[name] for name in shared}


def is_split(data: DataConfig, split: str) -> bool:
    """Whether the dataset of `split` is only one side of a share or a fold."""
    if not data.holds_out:
        return False
    return split == "train" or (split == "val" and root_of(data.val) == root_of(data.train))


def is_part_of(part: Block, whole: Block) -> bool:
    differing = {name for name in part | whole if part.get(name) != whole.get(name)}
    return differing - {"root"} <= AUGMENTATION and root_of(part).is_relative_to(root_of(whole))


def reads_shipped_samples(block: Block) -> bool:
    folders = [root_of(block), *root_of(block).parents]
    shipped = [f for f in folders if f.match("samples/train") or f.match("samples/val")]
    is_default = block.get("root") in ("samples/train", "samples/val")  # even if it is deleted
    return is_default or any(f.with_name("SOURCES.md").exists() for f in shipped)


def root_of(block: Block) -> Path:
    return named_root(block).resolve()


def named_root(block: Block) -> Path:
    """The folder as a dataset's paths begin with it."""
    return Path(str(block.get("root"))).expanduser()
