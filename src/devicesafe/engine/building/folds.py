"""Cuts a dataset into folds, so that each sample is validated in exactly one.

The cut follows neither the seed nor the order of the files, so that runs can be compared.
"""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from ...failures import InputError
from ...images.splits import fold_images, group_images
from ..config.datasets import named_root
from ..config.schema import Block, DataConfig
from .listing import Part, call_optional, files_of, without


def one_side_of_fold(dataset: Any, block: Block, split: str, data: DataConfig) -> Any:
    """The fold for "val", and all others for "train". Clips, stacks and copies stay together."""
    assert data.folds and data.fold is not None
    if files := files_of(dataset):
        groups = call_optional(dataset, "list_groups") or group_images(files, named_root(block))
        held_out = set(fold_images(groups, data.folds, data.fold))
        return without(dataset, held_out if split == "train" else set(files) - held_out)
    if hasattr(dataset, "keep_split"):
        raise InputError(f"data.folds needs {type(dataset).__name__} to list its files.")
    if len(dataset) < data.folds:
        raise InputError(f"data.folds={data.folds} needs as many samples, not {len(dataset)}.")
    is_held_out = np.random.default_rng(0).permutation(len(dataset)) % data.folds == data.fold
    return Part(dataset, np.flatnonzero(is_held_out == (split != "train")).tolist())


def require_one_whole(train: Any, val: Any) -> None:
    """Folds that are cut by index are apart only if both sets have the same samples."""
    if isinstance(train, Subset) and isinstance(val, Subset) and not files_of(train):
        lengths = len(train.dataset), len(val.dataset)  # type: ignore[arg-type]
        if lengths[0] != lengths[1]:
            raise InputError(
                "data.folds cuts one set, but data.train has {} samples and data.val {}. "
                "Set data.val=null.".format(*lengths)
            )
