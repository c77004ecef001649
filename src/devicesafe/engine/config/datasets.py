"""Relates the dataset blocks to each other: which of them read the same files."""

import inspect
from pathlib import Path
from typing import Any

from ...failures import InputError
from .schema import Block, Config, DataConfig
from .targets import locate

DEFAULT_VAL_SHARE = 0.1

# Arguments in which two datasets can differ, and still read the same files. The manual's data.md
# gives these names to any dataset. Asking the class would import torch to read a config.
AUGMENTATION = {"augment", "crop", "min_samples", "noise", "transform"}


def hold_out_by_default(config: Config) -> None:
    """Validates on a share of the user's data, if only `data.val` reads the shipped samples."""
    data = config.data
    if config.has_first_rules or config.trainer.overfit_batches or data.val_share is not None:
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
    """Returns what `data.val` takes from `data.train`, so that `data.val_share` splits one set."""
    train, val = data.train, data.val
    if "root" in val and root_of(val) != root_of(train) and not reads_shipped_samples(val):
        raise InputError(
            f"data.val_share validates on a part of data.train.root, but data.val.root is "
            f"{val['root']}. Remove one of the two."
        )
    if val.get("_target_") != train.get("_target_"):
        raise InputError("with data.val_share, data.train and data.val need the same _target_.")
    shared = [name for name in train if name == "root" or name not in {*AUGMENTATION, *val}]
    return {name: train[name] for name in shared}


def is_split(data: DataConfig, split: str) -> bool:
    """Whether the dataset of `split` is only one side of a `data.val_share` split."""
    if not data.val_share:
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
