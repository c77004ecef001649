"""Relates the dataset blocks to each other: which of them read the same files."""

from pathlib import Path
from typing import Any

from ..errors import InputError
from .schema import Block, DataConfig

# Arguments in which two datasets can differ, and still read the same files.
AUGMENTATION = {"augment", "crop", "min_samples", "noise", "transform"}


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
    folders = root_of(block).parents
    in_samples = any(f.name == "samples" and (f / "SOURCES.md").exists() for f in folders)
    return in_samples or block.get("root") == "samples/val"  # the default, even if it is deleted


def root_of(block: Block) -> Path:
    return Path(str(block.get("root"))).expanduser().resolve()
