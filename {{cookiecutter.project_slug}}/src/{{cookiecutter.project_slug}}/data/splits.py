"""Chooses the files for a dataset's `keep_split`."""

from ..sample_files.splits import split_groups, split_images

__all__ = ["split_groups", "split_images"]
